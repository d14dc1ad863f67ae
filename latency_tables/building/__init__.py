"""Building a table on a device: what to measure next, and what the timings add up to."""
