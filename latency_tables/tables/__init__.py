"""Latency tables of blocks and of kernels: their one interface, and their file."""
