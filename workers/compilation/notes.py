"""Reads a model's notes from its file, so that they are the same on every device.

The parsers are imported in functions, so that what only runs models never loads one.
"""

from __future__ import annotations

import base64
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from trilane.runtime import npubin
from trilane.runtime.protocol.client import Notes
from trilane.workers.compute.formats import compiled_file

if TYPE_CHECKING:
    from flatbuffers.table import Table

# Where these fields are in their flatbuffer's table of offsets.
_FIRST, _SECOND, _THIRD = 4, 6, 8
_TFLITE_BUFFERS, _TFLITE_METADATA, _ORT_METADATA = 12, 16, 22

_MAX_ENTRIES = 100_000
_DAMAGE = ValueError, TypeError, LookupError, OverflowError, struct.error, msgspec.DecodeError


def read_notes(data: memoryview) -> Notes:
    """Return a file's notes. A damaged one has none, and its backend judges whether it runs."""
    try:
        if npubin.is_npubin(data):
            stored = compiled_file.notes_of(npubin.read(data))
            return msgspec.msgpack.decode(stored, type=Notes) if stored else Notes()
        if data[4:8] == b"TFL3":
            return _collect(_tflite_entries(data), len(data))
        if data[4:8] == b"ORTM":
            return _collect(_ort_entries(data), len(data))
        return _onnx_notes(data)
    except (*_DAMAGE, RecursionError, NotImplementedError):
        return Notes()


def encoded_notes(data: memoryview) -> bytes:
    """Return a file's notes in msgpack, or no bytes if they are empty."""
    notes = read_notes(data)
    return b"" if notes == Notes() else msgspec.msgpack.encode(notes)


def _onnx_notes(data: memoryview) -> Notes:
    from google.protobuf.message import DecodeError
    from onnx import ModelProto

    from trilane.workers.compute.importers.from_onnx.in_place import without_weights

    try:
        model = ModelProto.FromString(without_weights(data))  # type: ignore[arg-type, unused-ignore]
    except DecodeError:
        return Notes()
    stored = {tensor.name for tensor in model.graph.initializer}
    return Notes(
        {_text(entry.key): _text(entry.value) for entry in model.metadata_props},
        tuple(_text(info.name) for info in model.graph.input if info.name in stored),
    )


def _text(value: str | bytes) -> str:
    """Return text as it is, and spell what is not UTF-8 in base64."""
    try:
        return value if isinstance(value, str) else value.decode()
    except UnicodeDecodeError:
        assert isinstance(value, bytes)
        return _base64(value)


def _base64(value: bytes) -> str:
    return f"base64:{base64.b64encode(value).decode()}"


def _collect(entries: Iterator[tuple[str, str]], file_bytes: int) -> Notes:
    """Gather a flatbuffer's entries, which in a damaged file may all be one large string."""
    metadata, room = {}, 4 * file_bytes
    for key, value in entries:
        if (room := room - len(key) - len(value)) < 0:
            raise ValueError("the metadata is larger than its file")
        metadata[key] = value
    return Notes(metadata)


def _ort_entries(data: memoryview) -> Iterator[tuple[str, str]]:
    session = _table_at(data, 0)
    for entry in _tables(_table_at(data, session.Pos + session.Offset(_SECOND)), _ORT_METADATA):
        yield _text(_bytes(entry, _FIRST)), _text(_bytes(entry, _SECOND))


def _tflite_entries(data: memoryview) -> Iterator[tuple[str, str]]:
    """Yield each entry. A value is text if it has no NUL, apart from those that pad its end."""
    model = _table_at(data, 0)
    for entry in _tables(model, _TFLITE_METADATA):
        index = _number(entry, _SECOND, "<I")
        buffer = _table_at(data, _places(model, _TFLITE_BUFFERS)[index])
        start, size = _number(buffer, _SECOND, "<Q"), _number(buffer, _THIRD, "<Q")
        value = bytes(data[start : start + size]) if start > 1 else _bytes(buffer, _FIRST)
        text = value.rstrip(b"\0")
        is_text = b"\0" not in text and text.decode(errors="ignore").encode() == text
        yield _text(_bytes(entry, _FIRST)), text.decode() if is_text else _base64(value)


def _table_at(data: memoryview, place: int) -> Table:
    """Return the table to which the offset at this place points."""
    from flatbuffers.table import Table

    return Table(data, place + struct.unpack_from("<I", data, place)[0])


def _places(table: Table, field: int) -> range:
    """Return where the offsets in a list of tables are."""
    if not (offset := table.Offset(field)):
        return range(0)
    return range(start := table.Vector(offset), start + 4 * table.VectorLen(offset), 4)


def _tables(table: Table, field: int) -> list[Table]:
    return [_table_at(table.Bytes, place) for place in _places(table, field)[:_MAX_ENTRIES]]


def _bytes(table: Table, field: int) -> bytes:
    return table.String(table.Pos + offset) if (offset := table.Offset(field)) else b""


def _number(table: Table, field: int, kind: str) -> int:
    offset = table.Offset(field)
    return int(struct.unpack_from(kind, table.Bytes, table.Pos + offset)[0]) if offset else 0
