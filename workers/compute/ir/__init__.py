"""The intermediate representation (IR): a graph of operators, and the program made from it.

Importers and passes work on an ``IrGraph``. ``lower`` flattens that into a ``Program``, which is
what an image stores and the executor runs. Within the core, this package may import ``ops`` and the
modules ``limits``, ``shapes`` and ``workspace``.
"""
