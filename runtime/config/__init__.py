"""The daemon's settings and its address, and the checking of options that people write.

It may import ``runtime.errors``, and the limits in ``runtime.protocol``.
"""
