"""Operators that compute element by element or along an axis, such as sums and softmax.

Of the other operators' modules, they may import only ``ops.base``.
"""
