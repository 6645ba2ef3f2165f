"""Damaged files with control flow give only Trilane's errors."""

import dataclasses
import io
import random

import numpy as np
import pytest

from tests.workers.compute.importers.control import models
from tests.workers.compute.importers.control.models import (
    Stopped,
    stop_after,
)
from tests.workers.compute.models import assert_close, run_onnxruntime
from trilane.runtime.errors import (
    InvalidModelError,
    NotSupportedError,
    TrilaneError,
)
from trilane.workers.backends.core import CoreBackend, write_portable
from trilane.workers.backends.source import ModelSource
from trilane.workers.compute.executor.runner import Runner
from trilane.workers.compute.formats import image as images
from trilane.workers.compute.importers.from_image import import_image
from trilane.workers.compute.ir.lower import lower
from trilane.workers.compute.workspace import never_interrupt


def exercise(runner, signature):
    inputs = [
        np.ones([n or 3 for n in x.shape or ()], x.dtype)
        for x in signature.inputs
        if np.prod([n or 3 for n in x.shape or ()], dtype=float) < 1e5
    ]
    if len(inputs) == len(signature.inputs):
        runner.run(inputs, stop_after(200))


@pytest.mark.parametrize(
    "name", ["FUNCTIONS", "RECURRENCE", "NESTED", "TURNED", "SEQUENCES", "COLLECTING"]
)
def test_damaged_files_give_only_our_errors(name):
    original, chance, outcomes = getattr(models, name), random.Random(0), set()
    for _ in range(400):
        damaged = bytearray(original)
        for place in chance.sample(range(len(original)), chance.choice([1, 1, 2])):
            damaged[place] = chance.choice([chance.randrange(12), chance.choice(original)])
        try:
            image = io.BytesIO()
            signature = write_portable(ModelSource(memoryview(bytes(damaged))), image)
            exercise(CoreBackend().open(image.getbuffer(), 1), signature)
            outcomes.add(None)
        except TrilaneError as error:
            outcomes.add(error.code)
        except Stopped:
            pass
    assert outcomes >= {None, InvalidModelError.code, NotSupportedError.code}


@pytest.mark.parametrize("name", ["RECURRENCE", "NESTED"])
def test_a_compiled_loop_runs_and_rewiring_it_gives_only_our_errors(name):
    image, chance, refused = io.BytesIO(), random.Random(0), 0
    write_portable(ModelSource(memoryview(getattr(models, name))), image)
    program = lower(import_image(image.getbuffer()))
    inputs = [np.ones([n or 3 for n in x.shape], x.dtype) for x in program.signature.inputs]
    assert_close(
        Runner(program).run(inputs, never_interrupt),
        run_onnxruntime(getattr(models, name), *inputs),
    )
    for _ in range(400):
        steps, index = list(program.steps), chance.randrange(len(program.steps))
        reads = list(steps[index].inputs)
        reads[chance.randrange(len(reads))] = chance.randrange(steps[index].outputs[0])
        steps[index] = steps[index]._replace(inputs=tuple(reads))
        images.write_image(dataclasses.replace(program, steps=steps), damaged := io.BytesIO())
        try:
            exercise(Runner(lower(import_image(damaged.getbuffer()))), program.signature)
        except (TrilaneError, Stopped) as error:
            refused += "loop" in str(error)
    assert refused
