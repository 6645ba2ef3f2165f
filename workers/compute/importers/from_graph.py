"""Reads the bytes of a ``trilane.InternalGraph``, by making its calls again."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np

from trilane.runtime.errors import InvalidArgumentError, InvalidModelError, NotSupportedError
from trilane.runtime.tensors import DTYPES
from trilane.workers.compute.builder import calls
from trilane.workers.compute.builder.graph import InternalGraph
from trilane.workers.compute.builder.registry import DEFINITIONS
from trilane.workers.compute.ir.graph import IrGraph

_NEWER = "Install the release of Trilane that made it for the daemon too."


def import_graph(data: memoryview) -> IrGraph:
    recorder = rebuild(data).recorder
    if not recorder.outputs:
        raise InvalidModelError("the graph has no outputs. Name one with graph.output.")
    return recorder.ir_graph()


def rebuild(data: memoryview) -> InternalGraph:
    """Build a graph again from its bytes. Each call is checked as it was the first time."""
    graph, body = InternalGraph(), data[len(calls.MAGIC) :]
    try:
        if (version := msgspec.msgpack.decode(body, type=calls.Versioned).version) > calls.VERSION:
            raise NotSupportedError(f"the graph has format version {version}. {_NEWER}")
        for call in msgspec.msgpack.decode(body, type=calls.Recording).calls:
            _repeat(graph, call)
    except (msgspec.DecodeError, RecursionError, ValueError, LookupError, TypeError) as error:
        cause = error if isinstance(error, InvalidArgumentError) else repr(error)
        raise InvalidModelError(f"the graph is truncated or damaged: {cause}") from None
    return graph


def _repeat(graph: InternalGraph, call: calls.RecordedOp) -> None:
    def find(index: Any) -> Any:
        if isinstance(index, list):
            return list(map(find, index))
        return None if index is None else graph.recorder.tensors[index]

    match call:
        case calls.Input():
            graph.input(call.name, call.shape, call.dtype, quant=call.quant)
        case calls.Constant():
            values = np.frombuffer(call.data, DTYPES[call.dtype]).reshape(call.shape)
            if values.dtype == bool:
                values = values.view(np.uint8).astype(bool)
            graph.constant(values, quant=call.quant, axis=call.axis)
        case calls.Output():
            graph.output(call.name, find(call.tensor))
        case calls.Apply() if call.op in DEFINITIONS:
            operands = {name: find(index) for name, index in call.operands.items()}
            graph.apply(call.op, **operands, **call.options)
        case calls.Apply():
            raise NotSupportedError(f"the core does not support {call.op!r}. {_NEWER}")
