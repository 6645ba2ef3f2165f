"""Thin wrappers over Linux: system calls and memory. It imports only ``runtime.errors``."""
