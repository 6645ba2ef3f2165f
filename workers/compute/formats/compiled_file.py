"""A compiled model as a file: an npubin of version 3, whose program and weights are the image.

The model's notes, if it has any, follow the image and count as weights. The npubin's compiler data
holds the image's magic, the CRC-32 of the image and the notes, and the notes' length. Its header
describes the tensors as far as it can, for other tools. Trilane reads only the image's own
signature.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence
from typing import Any

from trilane.runtime import npubin
from trilane.runtime.errors import InvalidModelError, NotSupportedError
from trilane.runtime.system.shm import ALIGNMENT
from trilane.runtime.tensors import TensorSpec, static_size
from trilane.workers.compute.formats import image as images
from trilane.workers.compute.ir.program import Program

_MARK = struct.Struct("<8sIQ")
_FOR_A_CPU = 1
_LARGEST = 2**32 - 1
_TYPES = {"int8": 2, "uint8": 3, "int16": 5, "uint16": 6, "int32": 7, "uint32": 8, "float32": 9}
_TYPES |= {"int64": 10, "uint64": 11, "float64": 12}
_QASYMM8, _QSYMM16, _OTHER_TYPE = 1, 4, 13
_LAYOUTS = {"NHWC": 1, "NCHW": 2}
_RAW = 6


def front(image: memoryview, name: str, notes: bytes = b"") -> bytes:
    """Return the bytes that go before an image and its notes to make them an npubin file."""
    program, table_bytes = images.read_image(image), images.table_bytes(image)
    inputs, outputs = (specs[: npubin.MAX_TENSORS] for specs in program.declared)
    sizes = [*map(static_size, (*inputs, *outputs)), len(image) + len(notes) - table_bytes]
    fields = {
        "name": name,
        "type": _FOR_A_CPU,
        "compiler_version": images.VERSION,
        "program_size": table_bytes,
        "weight_size": sizes[-1],
        "segment_num": len(sizes),
        "segment_size": [size if size and size <= _LARGEST else 0 for size in sizes],
        "weight_seg_idx": len(sizes) - 1,
        "visa_num_plus_one": len(program.steps) + 1,
        **_describe("input_seg", inputs, first_segment=0),
        **_describe("output_seg", outputs, first_segment=len(inputs)),
    }
    mark = _MARK.pack(images.MAGIC, zlib.crc32(notes, zlib.crc32(image)), len(notes))
    return npubin.front(fields, mark, _profile(program), ALIGNMENT)


def is_ours(file: npubin.Npubin) -> bool:
    """Whether Trilane compiled this file, rather than the compiler of a Trinity NPU."""
    return file.compiler_data[: len(images.MAGIC)] == images.MAGIC


def image_of(file: npubin.Npubin) -> memoryview:
    """Return the image in a file that Trilane compiled, after verifying its checksum."""
    if not is_ours(file):
        raise NotSupportedError(
            "the npubin file was compiled for a Trinity NPU, whose instruction set is not public. "
            "`trilane inspect` shows its header; to run the model, load its ONNX or TFLite file."
        )
    if _MARK.unpack_from(file.compiler_data)[1] != zlib.crc32(file.body):
        raise InvalidModelError(
            "the compiled model is damaged: it fails its checksum. Compile the model again."
        )
    return file.body[: len(file.body) - len(notes_of(file))]


def notes_of(file: npubin.Npubin) -> memoryview:
    """Return the encoded notes in a file, which are empty unless Trilane compiled it."""
    length = _MARK.unpack_from(file.compiler_data)[2] if is_ours(file) else 0
    return file.body[max(len(file.body) - length, 0) :]


def _describe(side: str, specs: Sequence[TensorSpec], first_segment: int) -> dict[str, Any]:
    """Make the header's fields for the inputs or for the outputs."""
    quants = [x.quant if x.quant and x.dtype.itemsize <= 2 else (0.0, 0) for x in specs]
    return {
        f"{side}_num": len(specs),
        f"{side}_idx": list(range(first_segment, first_segment + len(specs))),
        f"{side}_dims": list(map(_dims, specs)),
        f"{side}_quant_type": list(map(_type, specs)),
        f"{side}_quant_z": [zero for _, zero in quants],
        f"{side}_quant_s": [scale for scale, _ in quants],
        f"{side}_layout": [_LAYOUTS.get(spec.layout or "", _RAW) for spec in specs],
    }


def _dims(spec: TensorSpec) -> list[int]:
    """Write a shape as (N, H, W, C), with 0 for each size that the header cannot hold."""
    if spec.shape is None or len(spec.shape) > npubin.MAX_RANK:
        return [0] * npubin.MAX_RANK
    dims = [1] * (npubin.MAX_RANK - len(spec.shape))
    dims += [size if size and size <= _LARGEST else 0 for size in spec.shape]
    return [dims[axis] for axis in (0, 2, 3, 1)] if spec.layout == "NCHW" else dims


def _type(spec: TensorSpec) -> int:
    if spec.quant and spec.dtype.name == "uint8":
        return _QASYMM8
    if spec.quant and spec.dtype.name == "int16" and not spec.quant.zero_point:
        return _QSYMM16
    return _TYPES.get(spec.dtype.name, _OTHER_TYPE)


def _profile(program: Program) -> npubin.Profile:
    """Map the model's nodes to the npubin's instructions, which here are the program's steps."""
    names = dict.fromkeys(name for step in program.steps for name in step.sources)
    numbers = {name: number for number, name in enumerate(names)}
    steps = [[numbers[name] for name in step.sources] for step in program.steps]
    return npubin.Profile(list(enumerate(names)), list(enumerate(steps)))
