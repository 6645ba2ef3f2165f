"""The clients: one protocol core, and the ways to wait on it."""
