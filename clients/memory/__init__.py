"""A client's shared memory: its segments, the pool of blocks, and where tensors lie in them.

It sends nothing to the daemon, and imports no other part of ``clients``.
"""
