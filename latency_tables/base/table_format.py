"""What marks a table file. Spaces are read from such files too, and they lie below tables."""

FORMAT = "latlab-table"
VERSION = 2
MAX_TABLE_BYTES = 32 * 2**20
