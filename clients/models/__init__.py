"""Registering models with the daemon, and asking it about models and devices.

It may import ``transport``, ``memory`` and ``tensor_info``.
"""
