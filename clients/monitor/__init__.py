"""Watching a daemon, through its stats socket alone."""
