"""The importer of ONNX files. Importing this package registers every translator.

``model`` reads the file, and ``node`` translates one node. Translators emit operators from ``ops``
straight into the ``ir``, and do not use the builder.
"""

from trilane.workers.compute.importers.from_onnx import (  # noqa: F401
    basic,
    normalisation,
    quantised,
    recurrent,
    spatial,
)
