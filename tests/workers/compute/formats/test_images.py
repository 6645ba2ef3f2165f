"""A client can send an image of its own making, so an image is input like any other."""

import contextlib
import io
import random
import struct
import zlib

import msgpack
import numpy as np
import pytest

from tests.workers.compute.importers import test_importer
from tests.workers.compute.importers.test_onnx_quantised import MICROSOFT, build
from tests.workers.compute.models import Builder, Core, integers, noise
from trilane.runtime import npubin
from trilane.runtime.errors import InvalidModelError, TrilaneError
from trilane.workers.backends.core import write_portable
from trilane.workers.backends.source import ModelSource
from trilane.workers.compute.formats.image import MAGIC, VERSION, read_image, table_bytes
from trilane.workers.compute.native.steps.base import STEPS
from trilane.workers.compute.ops.base import OPERATORS


def wide():
    b = Builder()
    x = b.Conv(b.input("x", (1, 32, 8, 8)), noise(64, 32, 3, 3), pads=[1] * 4)
    x = b.Conv(b.Conv(x, noise(64, 64, 1, 1)), noise(64, 32, 2, 2), group=2, strides=[2, 2])
    boxes = b.Reshape(x, [1, -1, 4])
    return b.build(b.NonMaxSuppression(boxes, b.Transpose(boxes, perm=[0, 2, 1]), [9], 0.0))


def decoder():
    b, ids = Builder(23), np.int64([[0, 1, 2]])
    x = b.RMSNormalization(b.input("x", (1, None, 16)), noise(16))
    packed = integers(np.uint8, 16, 1, 8), noise(16, 1)
    x = b.MatMulNBits(x, *packed, K=16, N=16, bits=4, block_size=16, **MICROSOFT)
    x = b.Tile(x, [1, 3, 1])
    turned = b.RotaryEmbedding(x, *noise(2, 3, 4), ids, num_heads=2)
    return build(b, b.Attention(turned, x, x, q_num_heads=2, kv_num_heads=2, is_causal=1))


def sampler():
    b = Builder(20)
    x = b.input("x", (1, 2, 4, 4))
    x = b.GridSample(x, b.Transpose(x, perm=[0, 2, 3, 1]))
    x = b.RoiAlign(x, b.Reshape(x, [8, 4]), np.zeros(8, np.int64), output_height=2)
    x = b.ScatterElements(x, np.zeros((8, 2, 2, 1), np.int64), x, axis=1, reduction="add")
    return b.build(b.DFT(x))


def altered(image, chance):
    """With a right checksum: another slot, attribute or operator somewhere, and any output."""
    (length,) = struct.unpack_from("<Q", image, 16)
    table = msgpack.unpackb(image[24 : 24 + length])
    attributes, slots, _ = chance.choice(table["steps"])
    donor = chance.choice(table["steps"])[0]
    match chance.randrange(4):
        case 0:
            slots[chance.randrange(len(slots))] = chance.choice([None, *range(20)])
        case 1:
            attributes["type"] = chance.choice(sorted(OPERATORS | STEPS))
        case 2:
            attributes.update(
                {k: v for k, v in donor.items() if k in attributes and chance.random() < 0.5}
            )
        case 3:
            attributes[chance.choice(sorted(attributes))] = chance.choice(
                [0, 1, 2, -1, [1, 2], None]
            )
    dtypes = read_image(image).dtypes
    table["outputs"] = [slot := chance.randrange(len(dtypes))]
    table["signature"][1] = [["y", None, dtypes[slot].name, None, None]]
    return with_table(image, table)


def with_table(image, table):
    packed = msgpack.packb(table)
    front = struct.pack("<8sIIQ", MAGIC, VERSION, zlib.crc32(packed), len(packed)) + packed
    return as_file(front + bytes(-len(front) % 64) + image[table_bytes(image) :])


def portable(model):
    image = io.BytesIO()
    write_portable(ModelSource(memoryview(bytes(model))), image)
    return image.getbuffer()


def as_file(image):
    """With a right checksum, whatever the image holds."""
    fields = {"program_size": len(image), "weight_size": 0}
    mark = struct.pack("<8sI", MAGIC, zlib.crc32(image))
    return npubin.front(fields, mark, npubin.Profile([], []), 64) + bytes(image)


@pytest.mark.parametrize(
    "source",
    [test_importer.varied, test_importer.branching, test_importer.built, wide, decoder, sampler],
)
def test_an_altered_image_is_refused_or_shows_nothing_of_earlier_runs(source):
    image, chance, ran = portable(source()), random.Random(0), 0
    (spec,) = Core(as_file(image)).signature.inputs
    x = (noise(*(size or 1 for size in spec.shape)) * 9).astype(spec.dtype)
    for _ in range(400):
        other = altered(image, chance)
        try:
            core = Core(other)
        except InvalidModelError:
            continue
        # A worker turns any error of a run into that request's failure.
        with contextlib.suppress(TrilaneError, ValueError, LookupError):
            first, second = (core.run(x, litter=litter)[0] for litter in (1, 2))
            assert np.array(first).tobytes() == np.array(second).tobytes()
            ran += 1
    assert ran > 20


def test_machine_code_in_a_file_is_refused():
    """Neither a native image, nor its steps and code behind a portable header, get a client far."""
    native = bytes(Core(wide()).image)
    with pytest.raises(InvalidModelError, match="not a model compiled by Trilane"):
        Core(as_file(native))
    with pytest.raises(InvalidModelError, match="unknown field `code_bytes`"):
        Core(as_file(MAGIC + native[len(MAGIC) :]))
    (length,) = struct.unpack_from("<Q", native, 16)
    table = msgpack.unpackb(native[24 : 24 + length], strict_map_key=False)
    del table["code_bytes"], table["entries"]
    with pytest.raises(InvalidModelError, match="damaged: 'Copies'"):
        Core(with_table(native, table))


def test_a_compiled_file_holds_no_machine_code():
    program = read_image(portable(wide()))
    assert program.code is None and all(step.op.name in OPERATORS for step in program.steps)
