"""A program as bytes that workers map and use in place.

    offset 0    magic (8 bytes), format version (u32), CRC-32 of the table (u32), its length (u64)
    offset 24   the table, in msgpack
    then        the constants in C order, from the next multiple of 64, each at a multiple of 64

Numbers are little-endian. Users store images, so one of a released version must keep its meaning:
operators may gain attributes with defaults, and any other change needs a new ``VERSION``.
"""

from __future__ import annotations

import struct
import zlib
from typing import Annotated, Any, BinaryIO, TypeAlias

import msgspec
import numpy as np

from trilane.runtime.errors import InvalidModelError, NotSupportedError
from trilane.runtime.memory import aligned
from trilane.runtime.protocol import Spec
from trilane.runtime.tensors import DTYPES, Signature, from_wire, to_wire
from trilane.workers.compute.ops.base import OPERATORS
from trilane.workers.compute.ops.custom import MissingOperatorError
from trilane.workers.compute.program import Program, Step, Tie
from trilane.workers.compute.shapes import OperandError

MAGIC = b"TRILANE\0"
VERSION = 1

_HEADER = struct.Struct("<8sIIQ")
_DAMAGE = ValueError, TypeError, LookupError, msgspec.DecodeError, OperandError, NotSupportedError

_Natural: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    signature: tuple[list[Spec], list[Spec]]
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
        offset += aligned(array.nbytes)
    inputs, outputs = program.signature
    table = _Table(
        signature=(list(map(to_wire, inputs)), list(map(to_wire, outputs))),
        ties=list(program.ties),
        constants=constants,
        steps=[(msgspec.to_builtins(op), slots, names) for op, slots, _, names in program.steps],
        outputs=list(program.outputs),
    )
    encoded = msgspec.msgpack.encode(table)
    header = _HEADER.pack(MAGIC, VERSION, zlib.crc32(encoded), len(encoded)) + encoded
    for part in (np.frombuffer(header, np.uint8), *program.constants.values()):
        file.write(part.reshape(-1).view(np.uint8).data)
        file.write(bytes(aligned(part.nbytes) - part.nbytes))


def table_bytes(image: memoryview) -> int:
    """Where the constants start."""
    return aligned(_HEADER.size + _HEADER.unpack_from(image)[3])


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
        return _program(_DECODER.decode(encoded), image, table_bytes(image))
    except MissingOperatorError:
        raise
    except _DAMAGE as error:
        raise InvalidModelError(
            f"the compiled model is damaged: {error}. Compile the model again."
        ) from None


def _program(table: _Table, image: memoryview, start: int) -> Program:
    inputs, outputs = (tuple(map(from_wire, specs)) for specs in table.signature)
    memory = np.frombuffer(image, np.uint8)
    constants = {
        slot: np.ndarray(shape, DTYPES[dtype], memory, start + offset)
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
    negative = any((size or 0) < 0 for spec in inputs + outputs for size in spec.shape or ())
    if negative or [spec.dtype for spec in outputs] != [dtypes[slot] for slot in table.outputs]:
        raise ValueError("its signature does not suit its steps")
    return Program(Signature(inputs, outputs), ties, constants, steps, table.outputs, dtypes)
