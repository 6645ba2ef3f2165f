"""Translates the custom operators that have plug-ins. Those get tensors as they are stored."""

from __future__ import annotations

from functools import partial
from typing import Any

from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite.file import FileOperator, custom_name
from trilane.workers.compute.importers.from_tflite.node import SourceNode, Translator
from trilane.workers.compute.ops.custom import CUSTOM_OPERATORS, Custom


def translator(operator: FileOperator) -> Translator | None:
    for name, kind in CUSTOM_OPERATORS.items():
        if operator.name == custom_name(kind.name):
            return partial(_translate, name)
    return None


def _translate(name: str, node: SourceNode) -> list[Tensor]:
    op = Custom(name, len(node.inputs), node.custom_options(dict[str, Any]))
    return node.emit_all(op, *map(node.optional, range(len(node.inputs))))
