"""Machine code for the core's operators, generated when a model is compiled.

The compiler process uses ``lowering``, which picks ``kernels`` for a graph's nodes, and
``assembler``, which turns those into code. Kernels are written on the ``vector`` layer. A worker
uses only ``loader``, ``steps``, which schedule the kernels for given shapes, and ``table``, which
records and runs that schedule.
"""
