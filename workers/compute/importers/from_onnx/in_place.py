"""Takes the large weights out of an ONNX file's bytes, so that parsing does not copy them.

Each becomes external data in the file ``ITSELF``, which stands for the model's own bytes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnx import TensorProto

ITSELF = "/"
"""No real external file has this name, since those lie in the model's folder."""

_LARGE_BYTES = 2**16
_MAX_FIELDS = 1_000_000
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_RAW_DATA, _DATA_LOCATION = 9, 14
_LEADS_TO_TENSORS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
"""For each kind of protobuf message, the numbers and kinds of the fields to look into."""


def with_itself(data: memoryview, files: Mapping[str, memoryview]) -> dict[str, memoryview]:
    """Add a model's own bytes to its external files."""
    return {**files, ITSELF: data}


def without_weights(data: memoryview, name: str = ITSELF) -> bytes | memoryview:
    """Return the model without its large weights, for which it refers to the file ``name``.

    A model that is malformed is left as it is, for the parser to refuse.
    """
    if len(data) < _LARGE_BYTES:
        return data
    try:
        return _Stripper(data, name).strip("model", 0, len(data))
    except (ValueError, LookupError, RecursionError):
        return data


class _Stripper:
    """Rewrites one file's messages in protobuf's wire format."""

    def __init__(self, data: memoryview, name: str) -> None:
        self._data, self._name, self._fields_left = data, name, _MAX_FIELDS

    def strip(self, kind: str, begin: int, end: int) -> bytes:
        if kind == "tensor":
            return self._strip_tensor(begin, end)
        parts: list[bytes | memoryview] = []
        for number, start, body, stop in self._fields(begin, end):
            if stop - body >= _LARGE_BYTES and (inner := _LEADS_TO_TENSORS[kind].get(number)):
                stripped = self.strip(inner, body, stop)
                key = _encode_varint(number << 3 | _DELIMITED)
                parts += self._data[begin:start], key, _encode_varint(len(stripped)), stripped
                begin = stop
        return b"".join([*parts, self._data[begin:end]])

    def _strip_tensor(self, begin: int, end: int) -> bytes:
        data = self._data
        last = {number: places for number, *places in self._fields(begin, end)}
        start, body, stop = last.get(_RAW_DATA, (0, 0, 0))
        is_external = _DATA_LOCATION in last and self._varint(last[_DATA_LOCATION][1])[0]
        if is_external or stop - body < _LARGE_BYTES:
            return bytes(data[begin:end])
        reference = TensorProto(data_location=TensorProto.EXTERNAL)
        for key, value in (("location", self._name), ("offset", body), ("length", stop - body)):
            reference.external_data.add(key=key, value=str(value))
        return b"".join([data[begin:start], data[stop:end], reference.SerializeToString()])

    def _fields(self, start: int, end: int) -> Iterator[tuple[int, int, int, int]]:
        """Yield each field's number, where its key starts, and where its value starts and stops."""
        while start < end:
            key, body = self._varint(start)
            if key & 7 == _VARINT:
                _, stop = self._varint(body)
            elif key & 7 == _DELIMITED:
                length, body = self._varint(body)
                stop = body + length
            else:
                stop = body + _FIXED_BYTES[key & 7]
            self._fields_left -= 1
            if stop > end or self._fields_left < 0:
                raise ValueError("a field is cut short, or there are too many")
            yield key >> 3, start, body, stop
            start = stop

    def _varint(self, start: int) -> tuple[int, int]:
        """Return the number that starts here, and where it stops."""
        number = 0
        for index, byte in enumerate(self._data[start : start + 10]):
            number |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return number, start + index + 1
        raise ValueError("a number does not end")


def _encode_varint(number: int) -> bytes:
    more, low = divmod(number, 0x80)
    return bytes([low | 0x80]) + _encode_varint(more) if more else bytes([low])
