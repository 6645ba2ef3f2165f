"""Operators that move, pick or reshape elements, and those that choose between branches.

They may import ``ops.base``, ``ops.arithmetic`` and ``ops.layers``.
"""
