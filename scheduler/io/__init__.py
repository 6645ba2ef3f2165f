"""The event loop and the sockets, on which the broker never blocks.

It knows nothing of requests or workers, and may import only ``heap`` and ``runtime``.
"""
