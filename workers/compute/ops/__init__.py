"""The operators. Importing this package registers all of them in ``base.OPERATORS``."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
