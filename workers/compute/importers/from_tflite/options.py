"""Reads the fields of a flatbuffer's tables, and so an operator's options."""

from __future__ import annotations

import struct
from collections.abc import Sized
from functools import cache
from types import SimpleNamespace
from typing import Any

import tflite
from flatbuffers import flexbuffers

from trilane.workers.compute.limits import MAX_LIST

_EMPTY_TABLE = struct.pack("<IHHi", 8, 4, 4, 4)
_LONGEST_TEXT = 1000
_NEWER = "of a newer schema"
_UNREAD = "CompositeAttributes"
"""A composite's attributes may be long, and its decomposition has them built in."""


def numbers(table: Any, field: str, most: int = MAX_LIST) -> list[Any]:
    """Read a list of numbers, after checking its length."""
    count = getattr(table, f"{field}Length")() if table else 0
    if count > most:
        raise ValueError(f"it lists {count:,} of {field.lower()}")
    return getattr(table, f"{field}AsNumpy")().tolist() if count else []


def text(table: Any, field: int) -> str:
    """Read the start of the text in a slot. The generated methods would copy all of a long one."""
    reader = raw(table)
    if not (place := reader.Offset(field)):
        return ""
    start, length = reader.Vector(place), min(reader.VectorLen(place), _LONGEST_TEXT)
    return bytes(reader.Bytes[start : start + length]).decode(errors="backslashreplace")


def raw(table: Any) -> Any:
    """Return a table's reader by slot, for the fields that the ``tflite`` package lacks."""
    return table._tab  # noqa: SLF001 (every class that FlatBuffers generates has it)


def slot(field: int) -> int:
    """Return where a table's directory lists its field of this number."""
    return 4 + 2 * field


@cache
def names_of(kind: type) -> dict[int, str]:
    """Map the codes of one of the schema's enums to their names."""
    return {code: name for name, code in vars(kind).items() if not name.startswith("_")}


def read_options(operator: Any) -> tuple[dict[str, Any], set[str]]:
    """Return an operator's options, and the names of those that are not at their defaults."""
    union = "BuiltinOptions2" if operator.BuiltinOptions2Type() else "BuiltinOptions"
    table, kind = getattr(operator, union)(), getattr(operator, f"{union}Type")()
    if table is None or not kind:
        return {}, set()
    if kind not in (kinds := names_of(getattr(tflite, union))):
        return {}, {_NEWER}
    reader, defaults, count = _schema(kinds[kind])
    given = reader()
    given.Init(table.Bytes, table.Pos)
    options = _fields(given)
    non_default = {name for name, value in options.items() if value != defaults[name]}
    if any(table.Offset(slot(field)) for field in range(count, count + 16)):
        non_default.add(_NEWER)
    return options, non_default


def read_custom_options(encoded: bytes) -> dict[str, Any]:
    """Decode a FlexBuffers map. Its entries may share bytes, so what they expand to is limited."""
    room = MAX_LIST + 4 * len(encoded)

    def decode(entry: Any) -> Any:
        nonlocal room
        if entry.IsMap:
            return dict(
                zip(map(decode, entry.AsMap.Keys), map(decode, entry.AsMap.Values), strict=True)
            )
        value = list(map(decode, entry.AsVector)) if entry.IsVector else entry.Value
        room -= 1 + (len(value) if isinstance(value, Sized) else 0)
        if room < 0:
            raise ValueError("the options expand too far")
        return value

    return dict(decode(flexbuffers.GetRoot(encoded)))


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
        name: numbers(table, name) if f"{name}AsNumpy" in methods else getattr(table, name)()
        for name in methods
        if not name.startswith(("GetRootAs", _UNREAD)) and not name.endswith(helpers)
    }
