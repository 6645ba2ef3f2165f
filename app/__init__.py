"""Trilane."""
