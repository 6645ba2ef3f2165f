"""Lists a file's signatures, and rewrites the file so that one of them is its first subgraph.

Every reader runs a file's first subgraph, so after that none needs to know of signatures.
"""

from __future__ import annotations

import struct
from typing import Any

import tflite

from trilane.runtime.errors import InvalidArgumentError
from trilane.workers.compute.importers.from_tflite.options import raw, slot, text
from trilane.workers.compute.importers.from_tflite.parser import reporting_damage
from trilane.workers.compute.limits import MAX_LIST

_SUBGRAPHS, _SIGNATURES, _SUBGRAPH_INDEX, _DATA = slot(2), slot(7), slot(4), slot(0)
_KEY, _NAME = slot(2), slot(0)
_WORD = struct.Struct("<I")


def signature_names(data: memoryview) -> list[str]:
    with reporting_damage():
        signatures = _tables(tflite.Model.GetRootAs(data), "SignatureDefs")
        return [text(signature, _KEY) for signature in signatures]


def put_first(data: memoryview, name: str) -> None:
    """Change a few bytes of a file, so that it has only this signature, for its first subgraph.

    The subgraph also keeps its old place, so calls stay valid, except those of the old first one.
    """
    if name not in (names := signature_names(data)):
        known = f"only {', '.join(map(repr, names))}" if names else "nor any other"
        raise InvalidArgumentError(f"it has no signature {name!r}, {known}.")
    with reporting_damage():
        model = tflite.Model.GetRootAs(data)
        signature = model.SignatureDefs(names.index(name))
        if (subgraph := signature.SubgraphIndex()) >= model.SubgraphsLength():
            raise ValueError("a signature names a subgraph that it does not have")
        _copy_to_front(data, _list_at(model, _SIGNATURES), names.index(name))
        _shorten(data, _list_at(model, _SIGNATURES), 1)
        if subgraph:
            _copy_to_front(data, _list_at(model, _SUBGRAPHS), subgraph)
            _WORD.pack_into(data, raw(signature).Pos + raw(signature).Offset(_SUBGRAPH_INDEX), 0)
            _drop_control_dependencies(data, model)


def _drop_control_dependencies(data: memoryview, model: Any) -> None:
    """Empty the metadata that orders each subgraph's nodes, since it goes by subgraphs' places.

    Without it, LiteRT keeps all the nodes that have side effects in the file's order.
    """
    for entry in _tables(model, "Metadata"):
        is_order = text(entry, _NAME) == "model_control_dependencies"
        if is_order and (buffer := model.Buffers(entry.Buffer())) and buffer.DataLength():
            _shorten(data, _list_at(buffer, _DATA), 0)


def _tables(model: Any, field: str) -> list[Any]:
    if (count := getattr(model, f"{field}Length")()) > MAX_LIST:
        raise ValueError(f"it lists {count:,} of {field.lower()}")
    return list(map(getattr(model, field), range(count)))


def _list_at(table: Any, field: int) -> int:
    """Return where the entries of a table's list start. The word before them is its length."""
    return int(raw(table).Vector(raw(table).Offset(field)))


def _shorten(data: memoryview, start: int, length: int) -> None:
    _WORD.pack_into(data, start - _WORD.size, length)


def _copy_to_front(data: memoryview, start: int, index: int) -> None:
    """Copy one entry of a list of tables over the first. Each is the distance to its table."""
    (distance,) = _WORD.unpack_from(data, start + index * _WORD.size)
    _WORD.pack_into(data, start, distance + index * _WORD.size)
