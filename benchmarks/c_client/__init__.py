"""A tiny request from C, against the same from Python."""
