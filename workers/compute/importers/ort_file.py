"""Rewrites a file in onnxruntime's own format, ``.ort``, as the ONNX model that it stands for.

The format is ONNX's graph as a flatbuffer. As ONNX it gets the same checks and limits, and workers
share its weights. The numbers in the calls below are the slots of the format's schema.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import EncodeError
from onnx import AttributeProto, GraphProto, ModelProto, TensorProto, TypeProto, ValueInfoProto

from trilane.runtime.errors import InvalidModelError
from trilane.workers.compute.importers.from_onnx.in_place import ITSELF
from trilane.workers.compute.importers.from_onnx.order import sort, stored_names, used_in

_LARGE_BYTES = 2**14
_READS_PER_BYTE, _TABLE_BYTES = 16, 16
"""Tables may share their parts, so a small damaged file could otherwise stand for a huge graph."""


def as_onnx(data: memoryview) -> memoryview:
    """Return the model as ONNX. Its large weights stay in ``data``, as the file ``ITSELF``."""
    with _reading(data) as stored:
        model = ModelProto(ir_version=stored.number(0, "q"))
        for opset in stored.tables(1):
            model.opset_import.add(domain=opset.text(0), version=opset.number(1, "q"))
        for entry in stored.tables(9):
            model.metadata_props.add(key=entry.text(0), value=entry.text(1))
        _graph(stored.table(7), model.graph)
        return memoryview(model.SerializeToString())


def awaits_optimising(data: memoryview) -> bool:
    """Whether the file was saved in the style that leaves its fusions to whoever loads it."""
    with _reading(data) as stored:
        return any(stored.table(7).table(8).tables(0))


@contextlib.contextmanager
def _reading(data: memoryview) -> Iterator[_Table]:
    """Give the table of a file's model, and turn whatever its damage causes into one error."""
    try:
        file = _File(data)
        yield _Table(file, file.follow(0)).table(1)
    except InvalidModelError:
        raise
    except (struct.error, ValueError, RecursionError, EncodeError) as error:
        raise InvalidModelError(
            f"the model file is truncated or damaged ({error}). Download or convert it again."
        ) from None


def _graph(stored: _Table, graph: GraphProto) -> None:
    graph.name = "graph"
    for tensor in stored.tables(0):
        _tensor(tensor, graph.initializer.add())
    for tensor in stored.tables(7):
        sparse = graph.sparse_initializer.add(dims=tensor.numbers(2, "q"))
        _tensor(tensor.table(0), sparse.values)
        _tensor(tensor.table(1), sparse.indices)
    infos = {info.name: info for info in map(_value_info, stored.tables(1))}
    for side, slot in ((graph.input, 5), (graph.output, 6)):
        names = (ValueInfoProto(name=name.decode()) for name in stored.texts(slot))
        side.extend(infos.get(bare.name, bare) for bare in names)
    for node in stored.tables(2):
        made = graph.node.add(name=node.text(0), domain=node.text(2), op_type=node.text(5))
        made.input.extend(node.texts(8))
        made.output.extend(node.texts(9))
        for attribute in node.tables(10):
            _attribute(attribute, made.attribute.add())
    inner = {name for node in graph.node for name in node.output} - {x.name for x in graph.output}
    graph.value_info.extend(x for x in infos.values() if x.name in inner and x.HasField("type"))
    given = dict.fromkeys([*stored_names(graph), *(info.name for info in graph.input)])
    nodes = [graph.node[index] for index in sort(graph, list(given), set(used_in(graph)))]
    graph.node.extend(nodes)  # The optimiser has left them in no order.
    del graph.node[: len(nodes)]


def _tensor(stored: _Table, tensor: TensorProto) -> None:
    tensor.name, tensor.data_type = stored.text(0).decode(), stored.number(3, "i")
    tensor.dims.extend(stored.numbers(2, "q"))
    tensor.string_data.extend(stored.texts(5))
    start, size = stored.span(4, 1)
    if size >= _LARGE_BYTES:
        tensor.data_location = tensor.EXTERNAL
        for key, value in (("location", ITSELF), ("offset", start), ("length", size)):
            tensor.external_data.add(key=key, value=str(value))
    elif size:
        tensor.raw_data = stored.text(4)


def _attribute(stored: _Table, attribute: AttributeProto) -> None:
    kind = stored.number(2, "i")
    attribute.name, attribute.type = stored.text(0).decode(), kind
    if kind == attribute.FLOAT:
        attribute.f = stored.number(3, "f")
    elif kind == attribute.INT:
        attribute.i = stored.number(4, "q")
    elif kind == attribute.STRING:
        attribute.s = stored.text(5)
    elif kind == attribute.TENSOR:
        _tensor(stored.table(6), attribute.t)
    elif kind == attribute.GRAPH:
        _graph(stored.table(7), attribute.g)
    attribute.floats.extend(stored.numbers(8, "f"))
    attribute.ints.extend(stored.numbers(9, "q"))
    attribute.strings.extend(stored.texts(10))
    for tensor in stored.tables(11):
        _tensor(tensor, attribute.tensors.add())


def _value_info(stored: _Table) -> ValueInfoProto:
    info = ValueInfoProto(name=stored.text(0).decode())
    _type(stored.table(2), info.type)
    return info


def _type(stored: _Table, made: TypeProto) -> None:
    kind, value = stored.number(1, "B"), stored.table(2)
    if kind == 1:
        made.tensor_type.elem_type = value.number(0, "i")
        if shape := value.table(1):
            made.tensor_type.shape.SetInParent()
        for size in (dimension.table(0) for dimension in shape.tables(0)):
            known = {1: {"dim_value": size.number(1, "q")}, 2: {"dim_param": size.text(2)}}
            made.tensor_type.shape.dim.add(**known.get(size.number(0, "b"), {}))
    elif kind == 2:
        _type(value.table(0), made.sequence_type.elem_type)
    elif kind == 3:
        made.map_type.key_type = value.number(0, "i")
        _type(value.table(1), made.map_type.value_type)


class _File:
    """A flatbuffer's bytes, and how many more of them may be read."""

    def __init__(self, data: memoryview) -> None:
        self.data, self._left = data, _READS_PER_BYTE * len(data)

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise ValueError("its tables repeat each other too often")

    def number(self, place: int, code: str) -> Any:
        if place < 0:
            raise ValueError("an offset leads out of it")
        return struct.unpack_from(f"<{code}", self.data, place)[0]

    def follow(self, place: int) -> int:
        return place + int(self.number(place, "I"))

    def span(self, place: int, item_size: int) -> tuple[int, int]:
        """Return the start and the length of the list that the offset at a place leads to."""
        start = self.follow(place) + 4
        count = self.number(start - 4, "I")
        if start + count * item_size > len(self.data):
            raise ValueError("a list runs past its end")
        self.spend(count * item_size)
        return start, count

    def text(self, place: int) -> bytes:
        start, count = self.span(place, 1)
        return bytes(self.data[start : start + count])


class _Table:
    """A table of a flatbuffer. One that is absent has the place 0, is false, and has no fields."""

    def __init__(self, file: _File, place: int) -> None:
        file.spend(_TABLE_BYTES)
        self._file, self._place = file, place
        self._slots = place and place - file.number(place, "i")
        self._count = place and file.number(self._slots, "H") // 2 - 2

    def __bool__(self) -> bool:
        return self._place != 0

    def _find(self, slot: int) -> int:
        """Return a field's place, or 0 if it is absent."""
        offset = self._file.number(self._slots + 4 + 2 * slot, "H") if slot < self._count else 0
        return int(offset and self._place + offset)

    def number(self, slot: int, code: str) -> Any:
        return self._file.number(place, code) if (place := self._find(slot)) else 0

    def table(self, slot: int) -> _Table:
        return _Table(self._file, (place := self._find(slot)) and self._file.follow(place))

    def text(self, slot: int) -> bytes:
        return self._file.text(place) if (place := self._find(slot)) else b""

    def span(self, slot: int, item_size: int) -> tuple[int, int]:
        return self._file.span(place, item_size) if (place := self._find(slot)) else (0, 0)

    def numbers(self, slot: int, code: str) -> tuple[Any, ...]:
        start, count = self.span(slot, struct.calcsize(code))
        return struct.unpack_from(f"<{count}{code}", self._file.data, start)

    def texts(self, slot: int) -> Iterator[bytes]:
        return map(self._file.text, self._places(slot))

    def tables(self, slot: int) -> Iterator[_Table]:
        return (_Table(self._file, self._file.follow(place)) for place in self._places(slot))

    def _places(self, slot: int) -> range:
        start, count = self.span(slot, 4)
        return range(start, start + 4 * count, 4)
