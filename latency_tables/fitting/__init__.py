"""From timings of whole nets to milliseconds per row, with an honest error."""
