"""Parses a TFLite flatbuffer into plain records.

A damaged file's offsets can point anywhere, so the whole file is read and checked at once.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from trilane.runtime.errors import InvalidModelError
from trilane.workers.compute.limits import MAX_LIST, MAX_NODES

_SCHEMA_VERSION = 3
_BUILTIN_CODE_SLOT = 10
_LONGEST_NAME = 1000
_EMPTY_TABLE = struct.pack("<IHHi", 8, 4, 4, 4)

_T = TypeVar("_T")


@dataclass
class FileTensor:
    """A tensor as the file declares it. ``data`` holds the elements of a constant."""

    name: str
    type: str
    shape: list[int]
    signature: list[int]
    """The same as ``shape``, but with -1 for each dynamic size."""
    data: memoryview | None
    scales: list[float]
    zero_points: list[int]
    axis: int
    is_variable: bool
    unsupported: str | None
    """A feature of the tensor that the core cannot read, if it has one."""


@dataclass
class FileOperator:
    """An operator as the file has it. Its inputs and outputs are indices of tensors."""

    name: str
    inputs: list[int]
    outputs: list[int]
    options: dict[str, Any]
    non_default: set[str]
    """The options that are not at their defaults. A translator removes those that it reads."""
    custom_options: memoryview | None


@dataclass
class File:
    """The main subgraph. Only control flow, which is refused, could call the others."""

    tensors: list[FileTensor]
    operators: list[FileOperator]
    inputs: list[int]
    outputs: list[int]

    def tensor_name(self, index: int) -> str:
        name = self.tensors[index].name
        return name if name and name.isprintable() else f"tensor {index}"

    def node_name(self, number: int) -> str:
        """Name a node after its first output, since the format gives nodes no names."""
        outputs = self.operators[number].outputs
        return self.tensor_name(outputs[0]) if outputs else f"#{number}"


def parse(data: memoryview) -> File:
    try:
        model = tflite.Model.GetRootAs(data)
        if model.Version() != _SCHEMA_VERSION or not model.SubgraphsLength():
            raise ValueError("its header is wrong")
        graph = model.Subgraphs(0)
        names = _each(model, "OperatorCodes", _operator_name)
        buffers = _each(model, "Buffers", lambda buffer: _contents(buffer, data))
        file = File(
            _each(graph, "Tensors", lambda tensor: _tensor(tensor, buffers)),
            _each(graph, "Operators", lambda operator: _operator(operator, names)),
            _numbers(graph, "Inputs"),
            _numbers(graph, "Outputs"),
        )
        _check_indices(file)
    except InvalidModelError:
        raise
    except (struct.error, ValueError, TypeError, LookupError, OverflowError) as error:
        raise InvalidModelError(
            f"the model file is truncated or damaged ({error}). Download or convert it again."
        ) from None
    return file


def _each(table: Any, field: str, read: Callable[[Any], _T]) -> list[_T]:
    """Read each table in a list of tables, after checking the list's length."""
    if (count := getattr(table, f"{field}Length")()) > MAX_NODES:
        raise InvalidModelError(
            f"the model has {count:,} {field.lower()}; the limit is {MAX_NODES:,}"
        )
    return [read(getattr(table, field)(index)) for index in range(count)]


def _numbers(table: Any, field: str, most: int = MAX_LIST) -> list[Any]:
    """Read a list of numbers, after checking its length."""
    count = getattr(table, f"{field}Length")() if table else 0
    if count > most:
        raise ValueError(f"it lists {count:,} of {field.lower()}")
    return getattr(table, f"{field}AsNumpy")().tolist() if count else []


def _text(raw: bytes | None) -> str:
    return (raw or b"")[:_LONGEST_NAME].decode(errors="backslashreplace")


@cache
def _names(kind: type) -> dict[int, str]:
    """Map the codes of one of the schema's enums to their names."""
    return {code: name for name, code in vars(kind).items() if not name.startswith("_")}


def _operator_name(code: Any) -> str:
    """Name an operator from its number.

    That is in an old field or a new one, and the ``tflite`` package reads only one of them.
    """
    table = code._tab  # noqa: SLF001 (every class that FlatBuffers generates has it)
    number = max(code.DeprecatedBuiltinCode(), table.GetSlot(_BUILTIN_CODE_SLOT, 0, Int32Flags))
    if number == tflite.BuiltinOperator.CUSTOM:
        return f"custom operator '{_text(code.CustomCode())}'"
    return _names(tflite.BuiltinOperator).get(number, f"operator {number}")


def _contents(buffer: Any, data: memoryview) -> memoryview | None:
    if buffer.Offset() > 1:  # Weights that lie after the flatbuffer, as in files over 2 GiB.
        return np.frombuffer(data, np.uint8, buffer.Size(), buffer.Offset()).data
    return buffer.DataAsNumpy().data if buffer.DataLength() else None


def _tensor(tensor: Any, buffers: list[memoryview | None]) -> FileTensor:
    quant, shape = tensor.Quantization(), _numbers(tensor, "Shape")
    unsupported = "sparsity" if tensor.Sparsity() else None
    if quant and quant.DetailsType():
        unsupported = "blockwise or custom quantisation"
    most = max([1, *shape])
    return FileTensor(
        name=_text(tensor.Name()),
        type=_names(tflite.TensorType).get(tensor.Type(), str(tensor.Type())).lower(),
        shape=shape,
        signature=_numbers(tensor, "ShapeSignature") or shape,
        data=buffers[tensor.Buffer()] if tensor.Buffer() else None,
        scales=[] if unsupported else _numbers(quant, "Scale", most),
        zero_points=[] if unsupported else _numbers(quant, "ZeroPoint", most),
        axis=quant.QuantizedDimension() if quant else 0,
        is_variable=tensor.IsVariable(),
        unsupported=unsupported,
    )


def _operator(operator: Any, names: list[str]) -> FileOperator:
    options, non_default = _options(operator)
    inputs, outputs = _numbers(operator, "Inputs"), _numbers(operator, "Outputs")
    custom = operator.CustomOptionsAsNumpy().data if operator.CustomOptionsLength() else None
    name = names[operator.OpcodeIndex()]
    return FileOperator(name, inputs, outputs, options, non_default, custom)


def _options(operator: Any) -> tuple[dict[str, Any], set[str]]:
    """Return an operator's options, and the names of those that are not at their defaults."""
    table, kind = operator.BuiltinOptions(), operator.BuiltinOptionsType()
    if table is None or not kind:
        return {}, set()
    if kind not in _names(tflite.BuiltinOptions):
        return {}, {"of a newer schema"}
    reader, defaults, slots = _schema(_names(tflite.BuiltinOptions)[kind])
    given = reader()
    given.Init(table.Bytes, table.Pos)
    options = _fields(given)
    non_default = {name for name, value in options.items() if value != defaults[name]}
    if any(table.Offset(4 + 2 * slot) for slot in range(slots, slots + 16)):
        non_default.add("of a newer schema")
    return options, non_default


@cache
def _schema(name: str) -> tuple[Any, dict[str, Any], int]:
    """Return a table's class, its defaults, and how many of its fields ``tflite`` knows."""
    reader, counts = getattr(tflite, name), list[int]()
    getattr(tflite, f"{name}Start")(SimpleNamespace(StartObject=counts.append))
    return reader, _fields(reader.GetRootAs(_EMPTY_TABLE)), counts[0]


def _fields(table: Any) -> dict[str, Any]:
    """Read all the fields of a table of options, through its generated methods."""
    methods = [name for name in vars(type(table)) if name[0] != "_" and name != "Init"]
    helpers = ("AsNumpy", "Length", "IsNone", "Identifier")
    return {
        name: _numbers(table, name) if f"{name}AsNumpy" in methods else getattr(table, name)()
        for name in methods
        if not name.startswith("GetRootAs") and not name.endswith(helpers)
    }


def _check_indices(file: File) -> None:
    """Check that every tensor index is in range. -1 stands for an operand that is left out."""
    read = [index for operator in file.operators for index in operator.inputs if index != -1]
    made = [index for operator in file.operators for index in operator.outputs]
    if not all(0 <= i < len(file.tensors) for i in (*file.inputs, *file.outputs, *read, *made)):
        raise ValueError("it refers to a tensor that it does not have")
    if not file.outputs:
        raise ValueError("it has no outputs")
