"""A program as bytes that workers map and use in place.

    offset 0    magic (8 bytes), format version (u32), CRC-32 of the table (u32), its length (u64)
    offset 24   the table, in msgpack
    then        the constants in C order, from the next multiple of 64, each at a multiple of 64

Numbers are little-endian. Change ``VERSION`` whenever an old image would mean something else.
"""

from __future__ import annotations

import struct
import zlib
from typing import Annotated, Any, BinaryIO, TypeAlias

import msgspec
import numpy as np

from trilane.runtime.errors import InvalidModelError
from trilane.workers.compute.ops.base import ALL_TYPES, OPERATORS
from trilane.workers.compute.program import Input, Program, Step, Tie
from trilane.workers.compute.shapes import OperandError
from trilane.workers.compute.workspace import align

MAGIC = b"TRILANE\0"
VERSION = 1

_HEADER = struct.Struct("<8sIIQ")
_DTYPES = {str(dtype): dtype for dtype in ALL_TYPES}

_Natural: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    inputs: list[tuple[str, str, tuple[_Natural | None, ...] | None]]
    """Name, type, shape."""
    ties: list[tuple[_Natural, tuple[_Natural, ...]]]
    constants: list[tuple[str, tuple[_Natural, ...], _Natural]]
    """Type, shape, offset from the first constant."""
    steps: list[tuple[dict[str, Any], tuple[_Natural | None, ...], tuple[str, ...]]]
    """Operator, input slots, sources."""
    outputs: list[_Natural]


_DECODER = msgspec.msgpack.Decoder(_Table)


def write_image(program: Program, file: BinaryIO) -> None:
    constants, offset = [], 0
    for array in program.constants.values():
        constants.append((str(array.dtype), array.shape, offset))
        offset += align(array.nbytes)
    table = _Table(
        inputs=[(name, str(dtype), shape) for name, dtype, shape in program.inputs],
        ties=list(program.ties),
        constants=constants,
        steps=[(msgspec.to_builtins(op), slots, names) for op, slots, _, names in program.steps],
        outputs=list(program.outputs),
    )
    encoded = msgspec.msgpack.encode(table)
    header = _HEADER.pack(MAGIC, VERSION, zlib.crc32(encoded), len(encoded)) + encoded
    for part in (np.frombuffer(header, np.uint8), *program.constants.values()):
        file.write(part.reshape(-1).view(np.uint8).data)
        file.write(bytes(align(part.nbytes) - part.nbytes))


def read_image(image: memoryview) -> Program:
    """Check an image, all but the weights' values, and give a program whose constants view it."""
    if len(image) < _HEADER.size or image[: len(MAGIC)] != MAGIC:
        raise InvalidModelError("this is not a model compiled by Trilane's core")
    _, version, checksum, length = _HEADER.unpack_from(image)
    if version != VERSION:
        raise InvalidModelError(
            f"the compiled model has format version {version}, and this core reads {VERSION}. "
            "Compile the model again."
        )
    encoded = bytes(image[_HEADER.size : _HEADER.size + length])
    try:
        if zlib.crc32(encoded) != checksum:
            raise ValueError("its table fails the checksum")
        return _program(_DECODER.decode(encoded), image, align(_HEADER.size + length))
    except (ValueError, TypeError, LookupError, msgspec.DecodeError, OperandError) as error:
        raise InvalidModelError(
            f"the compiled model is damaged: {error}. Compile the model again."
        ) from None


def _program(table: _Table, image: memoryview, start: int) -> Program:
    inputs = [Input(name, _DTYPES[dtype], shape) for name, dtype, shape in table.inputs]
    memory = np.frombuffer(image, np.uint8)
    constants = {
        slot: np.ndarray(shape, _DTYPES[dtype], memory, start + offset)
        for slot, (dtype, shape, offset) in enumerate(table.constants, len(inputs))
    }
    dtypes = [spec.dtype for spec in inputs] + [array.dtype for array in constants.values()]
    steps = []
    for attributes, slots, sources in table.steps:
        op = msgspec.convert(attributes, OPERATORS[attributes["type"]])
        first = len(dtypes)
        dtypes += op.result_dtypes([None if slot is None else dtypes[slot] for slot in slots])
        steps.append(Step(op, slots, tuple(range(first, len(dtypes))), sources))
    ties = [Tie(*tie) for tie in table.ties]
    loose = any(axis >= len(inputs[i].shape or ()) for axis, tied in ties for i in tied)
    if loose or any(slot >= len(dtypes) for slot in table.outputs):
        raise ValueError("it refers to a tensor or an axis that it does not have")
    return Program(inputs, ties, constants, steps, table.outputs, dtypes)
