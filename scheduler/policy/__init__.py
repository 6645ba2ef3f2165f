"""The policy: a state machine that decides which requests have a core, and how each one ends.

It knows nothing of workers. It may import ``cores``, ``heap`` and ``runtime``, and does no I/O.
"""
