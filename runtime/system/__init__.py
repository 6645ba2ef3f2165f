"""Thin wrappers over Linux: system calls and shared memory. It imports only ``runtime.errors``."""
