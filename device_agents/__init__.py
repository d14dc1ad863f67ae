"""Agents: they lease work from a server and measure it on one target."""
