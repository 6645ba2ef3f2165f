"""ONNX files. Importing this package registers every translator."""

from trilane.workers.compute.importers.from_onnx import (  # noqa: F401
    basic,
    normalisation,
    quantised,
    recurrent,
    spatial,
)
