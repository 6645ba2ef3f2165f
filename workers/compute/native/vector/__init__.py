"""The vector layer: Python expressions and loops that print LLVM IR for any instruction set.

Running a kernel's Python function writes its code. So an ``int`` is a constant of the code and a
plain ``for`` is unrolled, while a ``Value`` and a ``loop`` exist when the model runs.

Of the rest of ``native``, this package imports only ``target``.
"""
