"""How many cores the compute core asks for, on a machine that has enough."""

from __future__ import annotations

import io

from trilane.cli.inputs import random_inputs
from trilane.workers.backends.core import CoreBackend
from trilane.workers.backends.source import ModelSource
from trilane.workers.compute.native.team import TEAM


def wish_of(source: bytes) -> int:
    """Run a model in this process, with a loan table that lends nothing."""
    backend, image, wishes = CoreBackend(), io.BytesIO(), [1]
    signature = backend.compile(ModelSource(memoryview(source)), image)
    TEAM.attach(memoryview(bytes(8)), 1, wishes.append)
    inputs = list(random_inputs(signature.inputs).values())
    backend.open(memoryview(image.getvalue()), 1).run(inputs, lambda: None)
    return max(wishes)
