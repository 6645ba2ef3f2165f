"""Runs a compiled ``Program`` in a worker.

``runner`` is the entry point. ``stages`` cuts the program where a shape depends on computed data,
``plan`` and ``placement`` lay a stage out in memory for given input shapes, and ``schedule`` turns
a plan's steps into the calls of a run. ``revision`` adapts a plan to a cache that has grown, and
``outside`` lets it work on a session's state in place. This package may import ``ir``, ``ops`` and
the parts of ``native`` that run code, but none that generate it.
"""
