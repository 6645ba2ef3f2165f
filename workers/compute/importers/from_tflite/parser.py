"""Parses a TFLite flatbuffer into the records of ``file``.

A damaged file's offsets can point anywhere, so all that a run can reach is read and checked at
once. That is the first subgraph, which LiteRT's interpreter runs, and the subgraphs that it calls.
"""

from __future__ import annotations

import contextlib
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from trilane.runtime.errors import InvalidModelError, NotSupportedError
from trilane.runtime.tensors import Array
from trilane.workers.compute.importers.from_tflite.file import (
    Blocks,
    File,
    FileOperator,
    FileTensor,
    Level,
    Sparsity,
    Subgraph,
    custom_name,
)
from trilane.workers.compute.importers.from_tflite.options import (
    names_of,
    numbers,
    raw,
    read_options,
    slot,
    text,
)
from trilane.workers.compute.limits import MAX_DEPTH, MAX_LIST, MAX_NODES, MAX_RANK

_SCHEMA_VERSION = 3
_SPARE_ENTRIES = 2**22
_TYPES = names_of(tflite.TensorType) | {19: "INT2", 20: "UINT4"}
_BLOCKWISE = 2
_INDEX_VECTORS = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}
_BUILTIN_CODE, _EXTERNAL_GROUPS, _BLOCK_SHAPE = slot(3), slot(8), slot(3)
_TENSOR_NAME, _ALIAS, _CUSTOM_CODE = slot(3), slot(0), slot(1)

_T = TypeVar("_T")


def parse(data: memoryview, max_nesting: int) -> File:
    with reporting_damage():
        return _Parser(data, min(max_nesting, MAX_DEPTH)).read()


@contextlib.contextmanager
def reporting_damage() -> Iterator[None]:
    """Turn what reading a damaged flatbuffer raises into an ``InvalidModelError``."""
    try:
        yield
    except InvalidModelError:
        raise
    except (struct.error, ValueError, TypeError, LookupError, OverflowError) as error:
        raise InvalidModelError(
            f"the model file is truncated or damaged ({error}). Download or convert it again."
        ) from None


class _Parser:
    def __init__(self, data: memoryview, max_nesting: int) -> None:
        self._model = model = tflite.Model.GetRootAs(data)
        if model.Version() != _SCHEMA_VERSION or not model.SubgraphsLength():
            raise ValueError("its header is wrong")
        if (groups := raw(model).Offset(_EXTERNAL_GROUPS)) and raw(model).VectorLen(groups):
            raise NotSupportedError(
                "the model keeps its weights in other files, and the daemon opens no path that a"
                " client names. Convert it with its weights inside."
            )
        self._data, self._max_nesting, self._counts = data, max_nesting, Counter[str]()
        self._room = _SPARE_ENTRIES + len(data)
        self._codes = self._each(model, "OperatorCodes", _operator_code)
        self._buffers = self._each(model, "Buffers", self._contents)
        self._subgraphs: dict[int, Subgraph] = {}
        self._deepest: dict[int, int] = {}

    def read(self) -> File:
        self._visit(0, 0)
        if not self._subgraphs[0].outputs:
            raise ValueError("it has no outputs")
        signatures = self._each(self._model, "SignatureDefs", lambda signature: signature)
        inputs, outputs = (
            [
                alias
                for signature in signatures
                if signature.SubgraphIndex() == 0
                for alias in self._each(signature, side, _alias)
            ]
            for side in ("Inputs", "Outputs")
        )
        return File(self._subgraphs, inputs, outputs, len(self._data))

    def _visit(self, index: int, depth: int) -> None:
        """Read a subgraph and those that it calls. Recursion meets the limit on nesting."""
        if depth > self._max_nesting:
            raise InvalidModelError(
                f"the model's subgraphs nest deeper than the daemon's limit of {self._max_nesting}"
                " (max_model_nesting), or call themselves."
            )
        if self._deepest.get(index, -1) >= depth:
            return
        self._deepest[index] = depth
        if index not in self._subgraphs:
            self._subgraphs[index] = self._subgraph(index)
        for operator in self._subgraphs[index].operators:
            for callee in operator.callees():
                self._visit(callee, depth + 1)

    def _each(self, table: Any, field: str, read: Callable[[Any], _T]) -> list[_T]:
        """Read each table in a list of tables, after checking how many of its kind there are."""
        count = getattr(table, f"{field}Length")()
        self._counts[field] += count
        if (total := self._counts[field]) > MAX_NODES:
            raise InvalidModelError(
                f"the model has {total:,} {field.lower()}; the limit is {MAX_NODES:,}"
            )
        return [read(getattr(table, field)(index)) for index in range(count)]

    def _counted(self, value: _T) -> _T:
        """Count what a list or a text holds. Many tables may share one, and each gets a copy."""
        self._room -= len(value) if isinstance(value, list | bytes) else 0
        if self._room < 0:
            raise ValueError("its lists add up to more than it can hold")
        return value

    def _numbers(self, table: Any, field: str, most: int = MAX_LIST) -> list[Any]:
        return self._counted(numbers(table, field, most))

    def _subgraph(self, index: int) -> Subgraph:
        if not 0 <= index < self._model.SubgraphsLength():
            raise ValueError("it calls a subgraph that it does not have")
        table = self._model.Subgraphs(index)
        graph = Subgraph(
            index,
            self._each(table, "Tensors", self._tensor),
            self._each(table, "Operators", self._operator),
            self._numbers(table, "Inputs"),
            self._numbers(table, "Outputs"),
        )
        indices = (
            graph.inputs + graph.outputs + [x.blocks.scales for x in graph.tensors if x.blocks]
        )
        for operator in graph.operators:  # -1 stands for an operand that is left out.
            indices += {*operator.inputs} - {-1} | {*operator.outputs, *operator.intermediates}
        if not all(0 <= i < len(graph.tensors) for i in indices):
            raise ValueError("it refers to a tensor that it does not have")
        return graph

    def _contents(self, buffer: Any) -> memoryview | None:
        if buffer.Offset() > 1:  # Weights that lie after the flatbuffer, as in files over 2 GiB.
            return np.frombuffer(self._data, np.uint8, buffer.Size(), buffer.Offset()).data
        return buffer.DataAsNumpy().data if buffer.DataLength() else None

    def _tensor(self, tensor: Any) -> FileTensor:
        quant, shape = tensor.Quantization(), self._numbers(tensor, "Shape")
        detailed = bool(quant and quant.DetailsType())
        blocks, most = _blocks(quant) if detailed else None, max([1, *shape])
        return FileTensor(
            name=text(tensor, _TENSOR_NAME),
            type=_TYPES.get(tensor.Type(), str(tensor.Type())).lower(),
            shape=shape,
            signature=self._numbers(tensor, "ShapeSignature") or shape,
            data=self._buffers[tensor.Buffer()] if tensor.Buffer() else None,
            scales=[] if detailed else self._numbers(quant, "Scale", most),
            zero_points=[] if detailed else self._numbers(quant, "ZeroPoint", most),
            axis=quant.QuantizedDimension() if quant else 0,
            is_variable=tensor.IsVariable(),
            sparsity=self._sparsity(tensor.Sparsity()),
            blocks=blocks,
            unsupported="custom quantisation" if detailed and not blocks else None,
        )

    def _operator(self, operator: Any) -> FileOperator:
        name, version = self._codes[operator.OpcodeIndex()]
        inputs, outputs, within = (
            self._numbers(operator, side) for side in ("Inputs", "Outputs", "Intermediates")
        )
        custom = operator.CustomOptionsAsNumpy().data if operator.CustomOptionsLength() else None
        options, non_default = read_options(operator)
        options = {name: self._counted(value) for name, value in options.items()}
        return FileOperator(name, version, inputs, outputs, within, options, non_default, custom)

    def _sparsity(self, table: Any) -> Sparsity | None:
        if table is None:
            return None
        order, blocked = (numbers(table, x, 2 * MAX_RANK) for x in ("TraversalOrder", "BlockMap"))
        if table.DimMetadataLength() != len(order):
            raise ValueError("a sparse tensor lacks some of its levels")
        return Sparsity(order, blocked, self._each(table, "DimMetadata", _level))


def _alias(entry: Any) -> tuple[str, int]:
    return text(entry, _ALIAS), entry.TensorIndex()


def _operator_code(code: Any) -> tuple[str, int]:
    """Return an operator's name and version.

    Its number is in an old field or a new one, and the ``tflite`` package reads only one of them.
    """
    number = max(code.DeprecatedBuiltinCode(), raw(code).GetSlot(_BUILTIN_CODE, 0, Int32Flags))
    if number == tflite.BuiltinOperator.CUSTOM:
        return custom_name(text(code, _CUSTOM_CODE)), code.Version()
    return names_of(tflite.BuiltinOperator).get(number, f"operator {number}"), code.Version()


def _blocks(quant: Any) -> Blocks | None:
    """Read the details of a quantisation, if it is symmetric in blocks along the last axis."""
    table = quant.Details()
    if quant.DetailsType() != _BLOCKWISE or table is None or table.Offset(_BLOCK_SHAPE):
        return None
    scales, zero_points, size = (table.GetSlot(slot(i), 0, Int32Flags) for i in range(3))
    return Blocks(scales, size) if zero_points <= 0 else None


def _level(table: Any) -> Level:
    def vector(field: str) -> Array:
        reader, place = _INDEX_VECTORS[getattr(table, f"{field}Type")()](), getattr(table, field)()
        if place is None:
            raise ValueError("a sparse tensor lacks its indices")
        reader.Init(place.Bytes, place.Pos)
        return reader.ValuesAsNumpy() if reader.ValuesLength() else np.zeros(0, np.int32)

    if table.Format() == tflite.DimensionType.DENSE:
        return Level(table.DenseSize())
    return Level(0, vector("ArraySegments"), vector("ArrayIndices"))
