"""What the families that multiply matrices share: tiles of sums, and panels of weights.

Of ``lowering``, this package may import only ``registry``.
"""
