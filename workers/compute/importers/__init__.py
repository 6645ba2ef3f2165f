"""Translators from model files into the core's graph."""
