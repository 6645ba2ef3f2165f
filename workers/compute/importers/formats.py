"""Tells a model file's format by its content, and names the files that get mistaken for models."""

from __future__ import annotations

import re
from typing import Literal

from trilane.runtime.errors import InvalidModelError
from trilane.workers.compute.builder import calls

_EXPORT = "Export the model to ONNX, for example with torch.onnx.export."
_MISTAKES = {
    rb"\Z": "is empty. Download or export it again.",
    rb"version https://git-lfs": "is a Git LFS pointer. Fetch the real file with `git lfs pull`.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)": (
        "is an HTML or XML page, perhaps from a failed download. Download the raw file."
    ),
    rb"PK\x03\x04": f"is a zip archive, such as a PyTorch checkpoint. {_EXPORT}",
    rb"\x80[\x02-\x05]": f"is a Python pickle, such as a PyTorch checkpoint. {_EXPORT}",
    rb'(?s).{4}\0{4}\{\s*"': f"is a safetensors file, which has weights but no graph. {_EXPORT}",
    rb"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    rb"\x89HDF": "is an HDF5 file, such as a Keras model. Convert it to TFLite or ONNX.",
    rb"GGUF": "is a GGUF file. Use an ONNX export of the model.",
}


def identify(data: memoryview) -> Literal["onnx", "ort", "tflite", "graph"]:
    """Name a file's format. ONNX has no magic number, so any file not recognised counts as ONNX."""
    head = bytes(data[:256])
    if head[4:8] == b"TFL3":
        return "tflite"
    if head[4:8] == b"ORTM":
        return "ort"
    if head.startswith(calls.MAGIC):
        return "graph"
    for pattern, cause in _MISTAKES.items():
        if re.match(pattern, head):
            raise InvalidModelError(f"the model file {cause}")
    return "onnx"
