"""HTTP routes. They translate; the work is done in the modules they call."""
