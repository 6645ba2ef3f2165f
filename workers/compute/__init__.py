"""The compute core: Trilane's own engine, which compiles models and runs them.

The compiler process takes a model from its file to an image:

1. ``importers`` translate the file into an ``IrGraph`` of the operators in ``ops``. A TFLite file
   and a saved ``trilane.Graph`` go by way of ``builder``.
2. ``passes`` fold constants, fuse patterns and cancel transposes.
3. ``native`` groups the nodes into steps and generates their machine code. A node that has no
   native kernel keeps the numpy kernel of its operator.
4. ``ir.lower`` numbers the tensors, which gives a ``Program``: a flat list of steps.
5. ``formats`` writes the program, its weights and its code as an image.

A worker then maps the image and runs it:

6. ``formats`` reads the ``Program`` back, without copying the weights.
7. For each new set of input shapes, ``executor`` makes a plan, which gives every tensor a shape
   and a place in memory. A run copies the inputs in and calls the kernels.

``workers/backends/core.py`` drives these steps. Of the rest of Trilane, the core may import only
``runtime``, and it never imports another inference engine.
"""
