"""A program as bytes that workers map and use in place.

    offset 0    magic (8 bytes), format version (u32), CRC-32 of the table (u32), its length (u64)
    offset 24   the table, in msgpack
    then        the constants in C order, from the next multiple of 64, each at a multiple of 64
    then        in a native image, the machine code, in whole pages of its own

Numbers are little-endian. A *portable* image has only the operators that numpy kernels define.
Users store those, so one of a released version must keep its meaning: operators may gain
attributes with defaults, and any other change needs a new ``VERSION``. A *native* image is made
from a graph by the daemon's own compiler, and is never read from a client.
"""

from __future__ import annotations

import contextlib
import mmap
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, BinaryIO, TypeAlias

import msgspec
import numpy as np
from msgspec.structs import asdict

from trilane.runtime.errors import InvalidModelError, NotSupportedError
from trilane.runtime.protocol.records import Spec, Variables
from trilane.runtime.system import pages
from trilane.runtime.system.shm import aligned
from trilane.runtime.tensors import DTYPES, Array, signature_from_wire, to_wire
from trilane.workers.compute.ir.program import Code, Entry, Program, Step, Tie
from trilane.workers.compute.native.steps.base import STEPS
from trilane.workers.compute.ops.base import operator_from
from trilane.workers.compute.ops.custom import MissingOperatorError
from trilane.workers.compute.shapes import OperandError

MAGIC, NATIVE_MAGIC = b"TRILANE\0", b"TRILANE\1"
VERSION = 2

_HEADER = struct.Struct("<8sIIQ")
_PIECE_BYTES = 2**20
_DAMAGE = ValueError, TypeError, LookupError, msgspec.DecodeError, OperandError, NotSupportedError

_Natural: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]


class ImageTable(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """All that an image says about its program, apart from the weights and the code."""

    signature: tuple[list[Spec], list[Spec]]
    ties: list[tuple[_Natural, tuple[_Natural, ...]]]
    constants: list[tuple[str, tuple[_Natural, ...], _Natural]]
    """Each constant's type, shape, and offset from the first constant."""
    steps: list[tuple[dict[str, Any], tuple[_Natural | None, ...], tuple[str, ...]]]
    """Each step's operator, input slots and source nodes."""
    outputs: list[_Natural]
    variables: Variables | None = None


class _NativeImageTable(ImageTable, kw_only=True):
    """The table of a native image, which also has its code's size and its kernels' entries."""

    code_bytes: int
    entries: list[Entry]


_DECODERS: dict[bytes, msgspec.msgpack.Decoder[ImageTable]] = {
    MAGIC: msgspec.msgpack.Decoder(ImageTable),
    NATIVE_MAGIC: msgspec.msgpack.Decoder(_NativeImageTable),
}


def write_image(program: Program, file: BinaryIO, *, consume: bool = False) -> None:
    """Write a program.

    With ``consume``, large constants give up their memory as they are written, so that the weights
    are not held twice. The program, and the graph that it came from, are then unusable.
    """
    constants, offset = [], 0
    for array in program.constants.values():
        constants.append((str(array.dtype), array.shape, offset))
        offset += aligned(array.nbytes)
    (inputs, outputs), code = program.signature, program.code
    table = ImageTable(
        signature=(list(map(to_wire, inputs)), list(map(to_wire, outputs))),
        ties=list(program.ties),
        constants=constants,
        steps=[(msgspec.to_builtins(op), slots, names) for op, slots, _, names in program.steps],
        outputs=list(program.outputs),
        variables=program.variables,
    )
    text = bytes(code.text) + bytes(-len(code.text) % mmap.PAGESIZE) if code else b""
    if code:
        table = _NativeImageTable(**asdict(table), code_bytes=len(text), entries=list(code.entries))
    encoded, magic = msgspec.msgpack.encode(table), NATIVE_MAGIC if code else MAGIC
    header = _HEADER.pack(magic, VERSION, zlib.crc32(encoded), len(encoded)) + encoded
    parts = [np.frombuffer(header, np.uint8), *program.constants.values()]
    for part in parts:
        _write_array(part, file, consume=consume and _is_large_and_alone(part, parts))
    if code:
        file.write(bytes(-(aligned(len(header)) + offset) % mmap.PAGESIZE) + text)


def _is_large_and_alone(array: Array, arrays: Sequence[Array]) -> bool:
    """Whether an array is large, owns its memory, and shares it with no other of ``arrays``."""
    if array.nbytes < _PIECE_BYTES or not array.flags.owndata:
        return False
    return sum(np.may_share_memory(array, other) for other in arrays) == 1


def _write_array(array: Array, file: BinaryIO, *, consume: bool) -> None:
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    for start in range(0, len(content), _PIECE_BYTES):
        file.write((piece := content[start : start + _PIECE_BYTES]).data)
        if consume:
            pages.discard(piece.ctypes.data, len(piece))
    file.write(bytes(aligned(len(content)) - len(content)))


def table_bytes(image: memoryview) -> int:
    """Return the size of the header and the table, which is where the constants start."""
    return aligned(_HEADER.size + _HEADER.unpack_from(image)[3])


@contextlib.contextmanager
def reporting_damage() -> Iterator[None]:
    """Report the errors that a malformed image can cause as ``InvalidModelError``."""
    try:
        yield
    except MissingOperatorError:
        raise
    except _DAMAGE as error:
        raise InvalidModelError(
            f"the compiled model is damaged: {error}. Compile the model again."
        ) from None


def read_table(image: memoryview, *magics: bytes) -> tuple[int, ImageTable]:
    """Check the header, which must have one of these magics. Return the version and the table."""
    if len(image) < _HEADER.size or bytes(image[: len(MAGIC)]) not in magics:
        raise InvalidModelError("this is not a model compiled by Trilane's core")
    magic, version, checksum, length = _HEADER.unpack_from(image)
    if not 1 <= version <= VERSION:
        raise InvalidModelError(
            f"the compiled model has format version {version}, and this core reads up to "
            f"{VERSION}. Compile the model again."
        )
    encoded = bytes(image[_HEADER.size : _HEADER.size + length])
    with reporting_damage():
        if zlib.crc32(encoded) != checksum:
            raise ValueError("its table fails the checksum")
        table = _DECODERS[magic].decode(encoded)
    return version, table


def constants_of(table: ImageTable, image: memoryview) -> list[Array]:
    memory, start = np.frombuffer(image, np.uint8), table_bytes(image)
    return [
        np.ndarray(shape, DTYPES[dtype], memory, start + at) for dtype, shape, at in table.constants
    ]


def read_image(image: memoryview) -> Program:
    """Read the program of a trusted image.

    Its constants and code are views of the image. An image that a client sent goes through
    ``importers.from_image`` instead.
    """
    _, table = read_table(image, MAGIC, NATIVE_MAGIC)
    with reporting_damage():
        signature = signature_from_wire(*table.signature)
        constants = dict(enumerate(constants_of(table, image), len(signature.inputs)))
        dtypes = [x.dtype for x in signature.inputs] + [x.dtype for x in constants.values()]
        steps = []
        for attributes, slots, sources in table.steps:
            native = STEPS.get(attributes["type"])
            op = msgspec.convert(attributes, native) if native else operator_from(attributes)
            first = len(dtypes)
            dtypes += op.result_dtypes([None if slot is None else dtypes[slot] for slot in slots])
            steps.append(Step(op, slots, tuple(range(first, len(dtypes))), sources))
        code = None
        if isinstance(table, _NativeImageTable):
            if len(image) % mmap.PAGESIZE:
                raise ValueError("its code is cut short")
            code = Code(image[-table.code_bytes :], table.entries)
    ties = [Tie(*tie) for tie in table.ties]
    return Program(signature, ties, constants, steps, table.outputs, dtypes, code, table.variables)
