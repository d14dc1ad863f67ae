"""Builds a table on a device: it decides what to measure next, and what the timings add up to."""
