"""The policy: a state machine that decides which requests have a core or a slot, and how each ends.

It knows nothing of workers, and does no I/O. It may import ``cores``, ``slots``, ``heap`` and
``runtime``.
"""
