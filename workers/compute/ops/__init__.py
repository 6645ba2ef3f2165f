"""The operators. Each is one class with its attributes, type rule, shape rule and numpy kernel.

To add one, derive it from ``base.Operator``, mark it with ``@register``, and put it in:

- ``arithmetic/`` if it computes element by element or along an axis;
- ``layers/`` if it is a matrix product, a sliding window, a resize or a recurrence;
- ``structure/`` if it moves, picks or reshapes elements.

Importing this package imports every module in it, so there is no list to add to. The class's name
and fields are stored in compiled files, and so must not change later. Unless it sets ``in_onnx`` to
false, it is also the ONNX operator of that name. docs/extending.md has an example.

Within the core, operators may import only each other, ``limits``, ``shapes`` and ``workspace``.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
