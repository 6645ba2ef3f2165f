"""The layers of a network: matrix products, convolutions, pools, resizing and recurrences.

They may import ``ops.base`` and ``ops.arithmetic``.
"""
