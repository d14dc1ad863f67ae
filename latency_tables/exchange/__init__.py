"""Users' files of measurements coming in, and tables going out to other tools."""
