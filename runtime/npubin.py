"""The npubin container of Samsung's Trinity NPU, versions 1 to 3. All numbers are little-endian.

offset 0       the header, whose last 1024 bytes are its compiler's
offset 4096    extended metadata, which may be profile tables
then           the program and the weights, with no padding between any of them
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trilane.runtime.errors import InvalidModelError, NotSupportedError

HEADER_BYTES, COMPILER_BYTES = 4096, 1024
MAX_TENSORS, MAX_RANK, MAX_SEGMENTS = 16, 4, 256

_MAGIC = int.from_bytes(b"SRNPU\0\0\0", "big")
_PROFILE = struct.Struct("<5I")
_ENTRY = struct.Struct("<2I")


def _each(prefix: str, *names: str, kind: str = "<u4") -> list[tuple[Any, ...]]:
    """Return header fields that have an entry for each tensor."""
    shapes = {"dims": (MAX_TENSORS, MAX_RANK)}
    return [(f"{prefix}_{name}", kind, shapes.get(name, MAX_TENSORS)) for name in names]


def _tensors_v2(side: str) -> list[tuple[Any, ...]]:
    lists = _each(side, "offsets", "elem_size", "dims", "emod_y", "emod_z", "quant_z")
    return [(f"{side}_num", "<u4"), *lists, *_each(side, "quant_s", kind="<f4")]


def _tensors_v3(side: str) -> list[tuple[Any, ...]]:
    lists = _each(side, "idx", "off", "dims", "emod_y", "emod_z", "quant_type")
    quant = *_each(side, "quant_z", kind="<i4"), *_each(side, "quant_s", kind="<f4")
    return [(f"{side}_num", "<u4"), *lists, *quant]


_COMMON = [
    *((name, "<u8") for name in ("magiccode", "npu_version", "compiler_version")),
    ("name", "S128"),
    *((name, "<u8") for name in ("model_id", "model_version", "buffer_size", "size")),
    *((name, "<u4") for name in ("type", "extended_metasize")),
    *((f"{side}_{what}", "<u8") for side in ("input", "output") for what in ("offset", "size")),
    *((name, "<u8") for name in ("program_size", "weight_size")),
]
_V3 = [
    ("segment_num", "<u4"),
    ("segment_size", "<u4", MAX_SEGMENTS),
    ("weight_seg_idx", "<u4"),
    *_tensors_v3("input_seg"),
    *_tensors_v3("output_seg"),
    *((name, "<u4") for name in ("dspm_size", "visa_num_plus_one")),
    *_each("input_seg", "layout"),
    *_each("output_seg", "layout"),
]
_HEADERS = {
    1: np.dtype(_COMMON),
    2: np.dtype([*_COMMON, *_tensors_v2("input"), *_tensors_v2("output")]),
    3: np.dtype([*_COMMON, *_V3]),
}


class Profile(NamedTuple):
    """The names of a model's nodes, and the nodes whose work each instruction does."""

    nodes: Sequence[tuple[int, str]]
    instructions: Sequence[tuple[int, Sequence[int]]]


@dataclass(frozen=True)
class Npubin:
    """A file that has been read and checked. Its views refer to the file's bytes."""

    fields: dict[str, Any]
    """The header's fields, under their names in the format."""
    compiler_data: memoryview
    extended: memoryview
    profile: Profile | None
    body: memoryview
    """The program, and then the weights."""

    @property
    def versions(self) -> dict[str, int]:
        """The version numbers that are packed into ``magiccode`` and ``npu_version``."""
        version, extended_byte = self.fields["magiccode"].to_bytes(8, "little")[:2]
        major, minor, extra, tops = self.fields["npu_version"].to_bytes(8, "little")[:4]
        npu = {"npu_major": major, "npu_minor": minor, "npu_extra": extra, "npu_tops": tops & 15}
        return {"version": version, "extended_byte": extended_byte, **npu}


def is_npubin(data: memoryview) -> bool:
    return int.from_bytes(data[:8], "little") >> 24 == _MAGIC >> 24


def read(data: memoryview) -> Npubin:
    """Split a file into its parts, and refuse it if it is truncated or inconsistent."""
    if len(data) < HEADER_BYTES:
        raise _refusal(f"is truncated: it has {len(data):,} bytes, and its header {HEADER_BYTES:,}")
    if data[0] not in _HEADERS:
        raise NotSupportedError(f"the npubin file has version {data[0]}; Trilane reads 1 to 3.")
    header = np.frombuffer(data, _HEADERS[data[0]], 1)[0]
    fields = {name: header[name].tolist() for name in header.dtype.names or ()}
    fields["name"] = _text(fields["name"])
    start = HEADER_BYTES + (fields["extended_metasize"] or HEADER_BYTES * data[1])
    end = start + fields["program_size"] + fields["weight_size"]
    if end != fields["size"]:
        raise _refusal(
            f"is inconsistent: its parts make {end:,} bytes, its size {fields['size']:,}"
        )
    if len(data) != end:
        fault = "is truncated" if len(data) < end else "has something appended"
        raise _refusal(f"{fault}: it has {len(data):,} bytes, and its size is {end:,}")
    _check_tensors(fields)
    extended, own = data[HEADER_BYTES:start], data[HEADER_BYTES - COMPILER_BYTES : HEADER_BYTES]
    return Npubin(fields, own, extended, _read_profile(extended), data[start:])


def front(
    fields: Mapping[str, Any], compiler_data: bytes, profile: Profile, alignment: int
) -> bytes:
    """Return all of a version 3 file that comes before its program.

    The program then starts at a multiple of ``alignment``. The lists in ``fields`` may be shorter
    than the header's. The magic and the sizes are filled in.
    """
    extended = _profile_bytes(profile)
    extended += bytes(-len(extended) % alignment)
    size = HEADER_BYTES + len(extended) + fields["program_size"] + fields["weight_size"]
    header = np.zeros((), _HEADERS[3])
    own = {"magiccode": _MAGIC | 3, "extended_metasize": len(extended), "size": size}
    for name, value in {**fields, **own}.items():
        if name == "name":
            header[name] = value.encode()[:127].decode(errors="ignore").encode()
        elif not isinstance(value, list):
            header[name] = value
        elif value:
            header[name][: len(value)] = value
    start = header.tobytes().ljust(HEADER_BYTES - COMPILER_BYTES, b"\0") + compiler_data
    return start.ljust(HEADER_BYTES, b"\0") + extended


def _refusal(problem: str) -> InvalidModelError:
    return InvalidModelError(f"the npubin file {problem}.")


def _text(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="backslashreplace")


def _check_tensors(fields: Mapping[str, Any]) -> None:
    for name in [name for name in fields if name.endswith("_num")]:
        limit = MAX_SEGMENTS if name == "segment_num" else MAX_TENSORS
        if fields[name] > limit:
            raise _refusal(f"is inconsistent: its {name} is {fields[name]:,}, of at most {limit}")
    if "segment_num" not in fields:
        return
    used = {"weight_seg_idx": [fields["weight_seg_idx"]] if fields["weight_size"] else []}
    for side in ("input", "output"):
        used[f"{side}_seg_idx"] = fields[f"{side}_seg_idx"][: fields[f"{side}_seg_num"]]
    for name, indices in used.items():
        if max(indices, default=-1) >= fields["segment_num"]:
            count = fields["segment_num"]
            raise _refusal(f"is inconsistent: its {name} has {max(indices)}, of {count} segments")


def _read_profile(extended: memoryview) -> Profile | None:
    """Read the profile tables, if any. Nothing marks them, but their sizes must add up."""
    if len(extended) < _PROFILE.size:
        return None
    total, node_bytes, visa_bytes, node_count, visa_count = _PROFILE.unpack_from(extended)
    middle = _PROFILE.size + node_bytes
    if total != middle + visa_bytes:
        return None
    if total > len(extended):
        raise _refusal("is inconsistent: its profile tables are longer than its extended metadata")
    nodes = _entries("node", extended[_PROFILE.size : middle], node_count, 1)
    instructions = _entries("instruction", extended[middle:total], visa_count, 4)
    return Profile(
        [(number, _text(bytes(name))) for number, name in nodes],
        [(number, np.frombuffer(ids, "<u4").tolist()) for number, ids in instructions],
    )


def _entries(
    kind: str, table: memoryview, count: int, item_bytes: int
) -> Iterator[tuple[int, memoryview]]:
    """Yield each entry's number and items. It is stored as the number, a count and the items."""
    start = 0
    while count and start + _ENTRY.size <= len(table):
        number, length = _ENTRY.unpack_from(table, start)
        first, count = start + _ENTRY.size, count - 1
        if (start := first + length * item_bytes) <= len(table):
            yield number, table[first:start]
    if count or start != len(table):
        raise _refusal(f"is inconsistent: the entries of its {kind} table do not fill it")


def _profile_bytes(profile: Profile) -> bytes:
    names = ((number, name.encode() + b"\0") for number, name in profile.nodes)
    nodes = b"".join(_ENTRY.pack(number, len(name)) + name for number, name in names)
    instructions = b"".join(
        _ENTRY.pack(number, len(ids)) + np.array(ids, "<u4").tobytes()
        for number, ids in profile.instructions
    )
    sizes = _PROFILE.size + len(nodes) + len(instructions), len(nodes), len(instructions)
    return _PROFILE.pack(*sizes, *map(len, profile)) + nodes + instructions
