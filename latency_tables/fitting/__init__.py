"""Fits each row's milliseconds to timings of whole nets, and estimates the table's error."""
