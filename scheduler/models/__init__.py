"""The models that the daemon holds, and the queue of those that wait for a compiler.

It may import ``processes``, ``state``, ``errors``, and the events of the policy and the pool.
"""
