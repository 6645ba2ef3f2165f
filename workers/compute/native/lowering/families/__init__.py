"""The builders of native steps, with a module for each family of kernels.

Importing this package registers them all. It may import ``tiling`` and ``registry``.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
