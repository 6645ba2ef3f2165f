"""Replaces a costly function from bytes to bytes, such as a quantised SiLU, by a table."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from trilane.runtime.tensors import Array
from trilane.workers.compute.ir.graph import WORKSPACE, Node, Value, constant
from trilane.workers.compute.limits import MAX_SOURCES
from trilane.workers.compute.ops.arithmetic.activations import (
    Elu,
    Erf,
    Gelu,
    Sigmoid,
    Softplus,
    Tanh,
)
from trilane.workers.compute.ops.arithmetic.elementwise import Elementwise, Exp, Log
from trilane.workers.compute.ops.base import BYTES
from trilane.workers.compute.ops.structure.indexing import MapBytes
from trilane.workers.compute.passes.rewrite import Site
from trilane.workers.compute.shapes import OperandError, TensorMeta

_COSTLY = Elu, Erf, Exp, Gelu, Log, Sigmoid, Softplus, Tanh


class _Function(NamedTuple):
    """A tensor of which each element depends only on the byte at its place in ``source``."""

    source: Value
    table: Array
    nodes: tuple[Node, ...] = ()
    is_costly: bool = False


def _function(site: Site, x: Value) -> _Function | None:
    found: _Function | None = site.seen.get((_Function, x))
    if not found and x.dtype in BYTES:
        return _Function(x, np.arange(256, dtype=np.uint8).view(x.dtype))
    return found


def tabulate(site: Site) -> Value | None:
    """Follow a tensor of bytes through elementwise nodes, and compute each on all 256 bytes."""
    node, result = site.node, site.result
    if not isinstance(site.op, Elementwise) or result.shape is None:
        return None
    inputs = [x for x in node.inputs if x]
    varying = [x for x in inputs if x.array is None or x.array.size != 1]
    known = {x: found for x in varying if (found := _function(site, x))}
    sources = {found.source for found in known.values()}
    if len(sources) != 1 or known.keys() != set(varying):
        return None
    if (source := sources.pop()).shape != result.shape:
        return None
    tables = {x: known[x].table if x in known else np.asarray(x.array).reshape(()) for x in inputs}
    operands = [TensorMeta.of(tables[x]) if x else None for x in node.inputs]
    try:
        (table,) = site.op.evaluate(WORKSPACE, operands, [(256,)], [result.dtype])
    except OperandError:  # The byte that it fails on may never come.
        return None
    nodes = tuple(dict.fromkeys(each for found in known.values() for each in found.nodes))
    is_costly = isinstance(site.op, _COSTLY) or any(found.is_costly for found in known.values())
    better = None
    if is_costly and result.dtype in BYTES:
        better = site.emit(MapBytes(), source, constant(table), fusing=nodes)
    function = _Function(source, table, (*nodes, node)[-MAX_SOURCES:], is_costly)
    site.seen[_Function, better or result] = function
    return better
