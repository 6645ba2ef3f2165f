"""The load generator: what load to make, sending it, and the figures that come of it.

It may import ``sync`` and ``requests``. Its processes and its output belong to the command line.
"""
