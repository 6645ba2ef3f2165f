"""The bytes of compiled models: the image, the file that holds one, and older versions of it.

This package may import ``ir``, ``ops`` and ``native.steps``, but nothing that generates code.
"""
