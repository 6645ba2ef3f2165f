"""The worker pool: a state machine that decides which worker runs each request, and warms them.

It may import the policy's events, ``cores``, ``slots``, ``backoff`` and ``runtime``, and does no
I/O. ``processes`` carries out its actions.
"""
