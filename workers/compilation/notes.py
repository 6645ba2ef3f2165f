"""Reads a model's notes from its file, so that they are the same on every device.

The parsers are imported in functions, so that what only runs models never loads one.
"""

from __future__ import annotations

import base64
import struct

import msgspec

from trilane.runtime import npubin
from trilane.runtime.errors import InvalidModelError
from trilane.runtime.protocol.records import Notes, Variables
from trilane.workers.backends.source import ModelSource
from trilane.workers.compute.formats import compiled_file

_MAX_ENTRIES = 100_000
_DAMAGE = ValueError, TypeError, LookupError, OverflowError, struct.error, msgspec.DecodeError


def read_notes(data: memoryview) -> Notes:
    """Return a file's notes. A damaged one has none, and its backend judges whether it runs."""
    readers = {"onnx": _of_onnx, "ort": _of_ort, "tflite": _of_tflite, "npubin": _of_compiled}
    read = readers.get(ModelSource(data).format or "")
    try:
        return read(data) if read else Notes()
    except (*_DAMAGE, InvalidModelError, RecursionError, NotImplementedError):
        return Notes()


def encoded_notes(data: memoryview, variables: Variables | None = None) -> bytes:
    """Return a file's notes with its device's variables in msgpack, or no bytes for none."""
    notes = read_notes(data)
    notes.variables = variables
    return b"" if notes == Notes() else msgspec.msgpack.encode(notes)


def _of_compiled(data: memoryview) -> Notes:
    stored = compiled_file.notes_of(npubin.read(data))
    return msgspec.msgpack.decode(stored, type=Notes) if stored else Notes()


def _of_ort(data: memoryview) -> Notes:
    from trilane.workers.compute.importers import ort_file

    return _of_onnx(ort_file.as_onnx(data))


def _of_onnx(data: memoryview) -> Notes:
    """The metadata has the file's own entries, and the classes of each ``ZipMap``."""
    from google.protobuf.message import DecodeError
    from onnx import ModelProto

    from trilane.workers.backends.onnx_runtime import zip_maps
    from trilane.workers.compute.importers.from_onnx.broadcasts import broadcast_scalars
    from trilane.workers.compute.importers.from_onnx.in_place import without_weights

    try:
        model = ModelProto.FromString(without_weights(data))  # type: ignore[arg-type, unused-ignore]
    except DecodeError:
        return Notes()
    own = {_text(entry.key): _text(entry.value) for entry in model.metadata_props}
    stored = {tensor.name for tensor in model.graph.initializer}
    defaults = tuple(_text(info.name) for info in model.graph.input if info.name in stored)
    return Notes(zip_maps.classes(model) | own, defaults, broadcast_scalars(model.graph))


def _of_tflite(data: memoryview) -> Notes:
    """A value is text if it is UTF-8 and has no NUL, apart from those that pad its end."""
    import tflite

    model, metadata, room = tflite.Model.GetRootAs(data), {}, 4 * len(data)
    for entry in map(model.Metadata, range(min(model.MetadataLength(), _MAX_ENTRIES))):
        name, buffer = entry.Name() or b"", model.Buffers(entry.Buffer())
        if buffer is None or entry.Buffer() >= model.BuffersLength():
            continue
        if (start := buffer.Offset()) > 1:
            value = bytes(data[start : start + buffer.Size()])
        else:
            value = buffer.DataAsNumpy().tobytes() if buffer.DataLength() else b""
        if (room := room - len(name) - len(value)) < 0:
            raise ValueError("many entries share one large value")
        text = value.rstrip(b"\0")
        is_text = b"\0" not in text and text.decode(errors="ignore").encode() == text
        metadata[_text(name)] = text.decode() if is_text else _base64(value)
    return Notes(metadata)


def _text(value: str | bytes) -> str:
    """Return text as it is, and spell what is not UTF-8 in base64."""
    if isinstance(value, str):
        return value
    try:
        return value.decode()
    except UnicodeDecodeError:
        return _base64(value)


def _base64(value: bytes) -> str:
    return f"base64:{base64.b64encode(value).decode()}"
