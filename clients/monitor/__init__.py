"""Watching a daemon through its stats socket alone, for ``top``, ``stats`` and ``trace``.

Of the rest of ``clients``, it may import only ``transport``.
"""
