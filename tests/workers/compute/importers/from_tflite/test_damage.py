"""Damaged TFLite files give only our errors, whichever construct the damage is in."""

import contextlib
import copy
import functools
import math
import random

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from tests.support.tflite_files import one_operator, pack, stored
from tests.workers.compute.importers.from_tflite import programs, test_mediapipe
from tests.workers.compute.importers.from_tflite.comparing import refusal
from tests.workers.compute.importers.from_tflite.test_operators import CASES, STEPWISE
from trilane.runtime.errors import InvalidModelError, TrilaneError
from trilane.workers.compute import passes
from trilane.workers.compute.executor.runner import Runner
from trilane.workers.compute.importers.reading import read_model
from trilane.workers.compute.ir.lower import lower

PROGRAMS = [programs.branches, programs.recurrence, programs.streaming, programs.counting]
PROGRAMS += [
    programs.composite,
    programs.counted,
    programs.spectrum,
    programs.pruned,
    programs.blockwise,
]
PROGRAMS += [test_mediapipe.pooling, test_mediapipe.cropping]
NUMBERS = [-(2**31), -2, -1, 0, 1, 2, 3, 4, 5, 7, 9, 17, 2**16, 2**31 - 1]


class StoppedError(Exception):
    pass


def outcome(model):
    """Load a model, and run it for a while unless it is large. Give the code of its error."""
    turns = iter(range(200))

    def checkpoint():
        if next(turns, None) is None:
            raise StoppedError

    try:
        program = lower(passes.optimise(read_model(memoryview(model), {}, 16)))
        shapes = [
            [size or 1 for size in spec.shape or ()] for side in program.signature for spec in side
        ]
        if max(map(math.prod, shapes)) < 100_000:
            inputs = map(np.ones, shapes, (spec.dtype for spec in program.signature.inputs))
            with contextlib.suppress(StoppedError):
                Runner(program).run(list(inputs), checkpoint)
    except TrilaneError as error:
        return error.code
    return None


def with_other_bytes(original, chance):
    damaged = bytearray(original)
    for place in chance.sample(range(len(original)), chance.choice([1, 1, 2, 4])):
        damaged[place] = chance.choice([chance.randrange(256), chance.randrange(12)])
    return bytes(damaged)


def places(tree):
    """Give each container in a model, with the key of each of its integers and lists."""
    fields = vars(tree) if hasattr(tree, "__dict__") else tree
    for key in list(fields) if isinstance(fields, dict) else range(len(fields)):
        if key in ("data", "customOptions") and fields[key] is not None:
            fields[key] = np.array(fields[key], np.uint8)
            yield from places(fields[key][: len(fields[key]) // 4 * 4][:24].view(np.int32))
        elif isinstance(fields[key], list | np.ndarray):
            fields[key] = list(fields[key])
            yield fields, key
            yield from places(fields[key])
        elif hasattr(fields[key], "__dict__"):
            yield from places(fields[key])
        elif isinstance(fields[key], int | np.integer):
            yield fields, key


def with_other_fields(original, chance):
    """A well-formed file, in which a number has changed, or a list has lost or gained an entry."""
    while True:
        model = schema.ModelT.InitFromPackedBuf(original)
        fields, key = chance.choice(list(places(model)))
        if not isinstance(entries := fields[key], list):
            fields[key] = chance.choice(NUMBERS)
        elif entries:
            fields[key] = chance.choice(
                [entries[1:], entries[:-1], entries + copy.copy(entries[-1:])]
            )
        with contextlib.suppress(TypeError, OverflowError):  # The number does not fit its field.
            return pack(model)


@pytest.mark.parametrize("damage", [with_other_bytes, with_other_fields])
@pytest.mark.parametrize("program", PROGRAMS)
def test_damaged_programs(program, damage):
    original, chance = program(), random.Random(0)
    assert {outcome(damage(original, chance)) for _ in range(80)} >= {None, InvalidModelError.code}


def test_options_whose_entries_share_their_bytes_do_not_expand_for_ever():
    """Each list holds the one before it twice: a length, two offsets and two types."""
    encoded = bytes([0, 0, 0, 0, 0]) + bytes([2, 5, 6, 40, 40]) * 60 + bytes([4, 40, 1])
    model, _ = one_operator("CUSTOM", [[1]], None, "Mfcc", encoded=encoded)
    assert "options that are no FlexBuffers map" in refusal(pack(model))
    assert flexbuffers.Loads(encoded[:15] + encoded[-3:]) == [[[], []]] * 2


def test_tensors_that_share_a_long_list_are_not_each_given_a_copy():
    model, _ = one_operator("NEG", [stored(np.zeros(50_000, np.int8), (np.ones(50_000), 0))])
    tensors = model.subgraphs[0].tensors
    tensors[0].Pack = functools.cache(tensors[0].Pack)  # Each entry then points to one table.
    tensors += tensors[:1] * 200
    assert "its lists add up to more than it can hold" in refusal(pack(model), InvalidModelError)


def test_damaged_operators():
    chance, outcomes = random.Random(0), set()
    for *node, fields in (each.values for each in CASES + STEPWISE):
        original = pack(one_operator(*node, **fields)[0])
        outcomes |= {outcome(with_other_fields(original, chance)) for _ in range(3)}
    assert outcomes >= {None, InvalidModelError.code}
