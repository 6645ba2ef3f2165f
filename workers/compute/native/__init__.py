"""Machine code for the core's operators, generated when a model is compiled.

The compiler process uses ``lowering``, which picks ``kernels`` for a graph's nodes, and
``assembler``, which turns those into code. Kernels are written on the ``vector`` layer. A worker
uses only ``loader``, which makes the code executable, ``steps``, which schedule the kernels for
given shapes, ``table``, which records that schedule, and ``library``, which runs it, with a
``team`` of helper threads if there are CPUs for them.

This package may import ``passes``, ``ir`` and ``ops``. Here a lane is one element of a SIMD vector.
"""
