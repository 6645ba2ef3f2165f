"""The models that the daemon holds, their compilations, and reloading the installed ones.

It may import ``processes``, ``state``, ``errors``, ``host``, and the events of the policy and
the pool.
"""
