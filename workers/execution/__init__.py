"""The worker process: it loads compiled models and runs requests on clients' shared memory.

It may import the backends, ``conversion`` and ``runtime``, but not ``compilation``.
"""
