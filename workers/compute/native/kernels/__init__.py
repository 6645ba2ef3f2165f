"""The kernels, each written once on the vector layer.

A kernel does one block of work, on the addresses and sizes in its arguments. Cutting tensors into
such blocks is left to ``steps``. The parameters of a kernel's Python function are constants of its
code, so kernels with equal parameters are compiled once.

This package may import ``ops``, and all of ``native`` except ``lowering`` and ``assembler``.
"""
