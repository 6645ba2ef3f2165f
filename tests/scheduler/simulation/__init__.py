"""The dispatcher among simulated workers, with two judges of what it does.

``contract`` holds the policy to docs/scheduling.md. ``world`` plays the processes, and its
``actions`` and ``invariants`` hold the pool to what real ones would put up with. Each judge keeps
its own picture, from events and actions. ``machine`` makes the random histories.
"""
