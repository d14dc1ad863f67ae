"""Search spaces as data, their archs, and every spelling of an arch."""
