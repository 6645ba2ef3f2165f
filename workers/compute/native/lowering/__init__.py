"""Chooses native steps and their kernels for the nodes of a graph, and packs their weights.

``preparation`` rewrites the graph into forms that have kernels, ``fusion`` groups elementwise
nodes, each family's module builds its steps, and ``selection`` puts it all together. A node that no
family accepts keeps its numpy kernel.

This package may import the rest of ``native``, and ``passes``, ``ir`` and ``ops``.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):  # Each registers its families.
    importlib.import_module(_module.name)
