"""Translators for Fourier transforms and spectrograms."""

from __future__ import annotations

from collections.abc import Sequence

from trilane.workers.compute.importers.from_onnx.node import SourceNode, same_name, translates
from trilane.workers.compute.ir.graph import Value


@translates("DFT")
def _dft(node: SourceNode) -> Sequence[Value]:
    if node.opset < 20:
        node.attributes.setdefault("axis", 1)
    return same_name(node)
