"""The daemon's settings, their sources and its address, and the checking of what people write.

It may import ``runtime.errors``, and the limits in ``runtime.protocol``.
"""
