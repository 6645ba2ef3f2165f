"""Translators for layer normalisation together with the sum that precedes it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from trilane.workers.compute.importers.from_onnx.node import Options, SourceNode, translates
from trilane.workers.compute.importers.from_onnx.operators.attention import (
    in_float32,
    positions,
    size,
)
from trilane.workers.compute.importers.from_onnx.operators.normalisation import statistics
from trilane.workers.compute.importers.from_onnx.operators.quantised import gather
from trilane.workers.compute.ir.emitter import ints
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.ops.arithmetic.elementwise import Add
from trilane.workers.compute.ops.arithmetic.logic import Equal
from trilane.workers.compute.ops.arithmetic.normalisation import (
    LayerNormalization,
    RMSNormalization,
)
from trilane.workers.compute.ops.arithmetic.reductions import ReduceSum
from trilane.workers.compute.ops.structure.indexing import Lookup
from trilane.workers.compute.ops.structure.movement import Expand


class _Normalising(Options):
    epsilon: float = 1e-12


class _Embedding(_Normalising):
    mask_index_type: int = 0
    """onnxruntime ignores it."""


def _total(node: SourceNode, *terms: Value | None) -> Value:
    return reduce(lambda a, b: node.emit(Add(), a, b), filter(None, terms))


@translates(
    "com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization"
)
@in_float32
def _skip_normalisation(node: SourceNode) -> Sequence[Value]:
    kind = RMSNormalization if "Simplified" in node.op_type else LayerNormalization
    op = kind(epsilon=node.options(_Normalising).epsilon)
    shift = node.optional_input(3) if op.centres else None
    x = _total(node, node.input(0), node.optional_input(3 + op.centres), node.input(1))
    y = node.emit(op, x, node.input(2), shift)
    return [y, *statistics(node, op, x), x] if node.output_count > 1 else [y]


@translates("com.microsoft.EmbedLayerNormalization")
@in_float32
def embed_and_normalise(node: SourceNode) -> Sequence[Value]:
    """The second result counts the ones in each row of the mask."""
    ids, segments, mask, places = node.input(0), *map(node.optional_input, (1, 7, 8))
    x = _total(
        node,
        gather(node, Lookup(), node.input(2), ids),
        gather(node, Lookup(), node.input(3), places or positions(node, ids, 1)),
        segments and gather(node, Lookup(), node.input(4), segments),
    )
    op = LayerNormalization(epsilon=node.options(_Embedding).epsilon)
    if mask:
        ones = node.cast(node.emit(Equal(), mask, constant(1, mask.dtype)), np.int32)
        lengths = node.emit(ReduceSum(keepdims=0), ones, ints([1]))
    else:
        lengths = node.emit(Expand(), constant(0, np.int32), size(node, ids, 0))
    return [node.emit(op, x, node.input(5), node.input(6)), lengths, x]
