"""A client can send an image of its own making, so an image is input like any other."""

import contextlib
import random
import struct
import zlib

import msgpack
import numpy as np
import pytest

from tests.workers.compute import test_importer
from tests.workers.compute.models import Builder, Core, mapped, noise
from trilane.runtime.errors import InvalidModelError, TrilaneError
from trilane.workers.backends.core import CoreBackend
from trilane.workers.compute.formats.image import MAGIC, VERSION, read_image, table_bytes
from trilane.workers.compute.ops.base import OPERATORS
from trilane.workers.compute.passes import weights


def wide():
    b = Builder()
    x = b.Conv(b.input("x", (1, 32, 8, 8)), noise(64, 32, 3, 3), pads=[1] * 4)
    x = b.Conv(b.Conv(x, noise(64, 64, 1, 1)), noise(64, 32, 2, 2), group=2, strides=[2, 2])
    boxes = b.Reshape(x, [1, -1, 4])
    return b.build(b.NonMaxSuppression(boxes, b.Transpose(boxes, perm=[0, 2, 1]), [9], 0.0))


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
            attributes["type"] = chance.choice(sorted(OPERATORS))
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
    packed = msgpack.packb(table)
    front = struct.pack("<8sIIQ", MAGIC, VERSION, zlib.crc32(packed), len(packed)) + packed
    return mapped(front + bytes(-len(front) % 64) + image[table_bytes(image) :])


@pytest.mark.parametrize(
    "source", [test_importer.varied, test_importer.branching, test_importer.built, wide]
)
def test_an_altered_image_is_refused_or_shows_nothing_of_earlier_runs(monkeypatch, source):
    monkeypatch.setattr(weights, "blas_suits_panels", lambda: True)
    core, chance, ran = Core(source()), random.Random(0), 0
    image, (spec,) = core.image, core.signature.inputs
    x = (noise(*(size or 1 for size in spec.shape)) * 9).astype(spec.dtype)
    for _ in range(400):
        other = altered(image, chance)
        try:
            core.executable, core.signature = (
                CoreBackend().open(other, 1),
                read_image(other).signature,
            )
        except InvalidModelError:
            continue
        # A worker turns any error of a run into that request's failure.
        with contextlib.suppress(TrilaneError, ValueError, LookupError):
            first, second = (core.run(x, litter=litter)[0] for litter in (1, 2))
            assert np.array(first).tobytes() == np.array(second).tobytes()
            ran += 1
    assert ran > 20
