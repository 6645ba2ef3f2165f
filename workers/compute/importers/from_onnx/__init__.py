"""The importer of ONNX files. Importing this package registers every translator.

``model`` reads the file, ``graphs`` walks its graphs and functions, and ``node`` translates one
node. The translators, in ``operators`` and ``microsoft``, emit operators from ``ops`` straight into
the ``ir``, and do not use the builder.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
