"""Translates the custom operators that have plug-ins. Those get tensors as they are stored."""

from __future__ import annotations

import struct
from functools import partial
from typing import Any

from flatbuffers import flexbuffers

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite.file import FileOperator
from trilane.workers.compute.importers.from_tflite.node import SourceNode, Translator
from trilane.workers.compute.ops.custom import CUSTOM_OPERATORS, Custom


def translator(operator: FileOperator) -> Translator:
    for name, kind in CUSTOM_OPERATORS.items():
        if operator.name == f"custom operator '{kind.name}'":
            return partial(_translate, name)
    raise NotSupportedError


def _translate(name: str, node: SourceNode) -> list[Tensor]:
    op = Custom(name, len(node.inputs), _options(node.operator.custom_options))
    return node.emit(op, *(node.stored(i) if x else None for i, x in enumerate(node.inputs)))


def _options(encoded: memoryview | None) -> dict[str, Any]:
    try:
        return dict(flexbuffers.Loads(bytes(encoded))) if encoded else {}
    except (ValueError, TypeError, LookupError, RecursionError, struct.error):
        raise NotSupportedError("options that are no FlexBuffers map") from None
