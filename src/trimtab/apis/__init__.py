"""One module for each API: its names, ranges, defaults and reply shapes."""
