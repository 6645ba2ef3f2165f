"""The compiler process: it chooses a backend, and compiles a model or finds it in the cache.

It may import the backends, ``conversion``, the compute core and ``runtime``, but not ``execution``.
"""
