"""The device "timed": the compute core, which reports how long a step spent in native kernels.

The milliseconds take the place of the first element of the first output.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from unittest import mock

from trilane.runtime.reports import Performance
from trilane.runtime.tensors import Array
from trilane.workers.backends.base import Checkpoint, Executable, Places
from trilane.workers.backends.core import CoreBackend, CoreExecutable
from trilane.workers.compute.executor import runner
from trilane.workers.compute.formats.image import read_image
from trilane.workers.compute.ir.program import Code
from trilane.workers.compute.native.library import Library

_walks_s: list[float] = []


class _Library(Library):
    def __init__(self, code: Code) -> None:
        super().__init__(code)
        walk = self.walk

        def timed_walk(arguments: bytes) -> int:
            started, status = time.perf_counter(), walk(arguments)
            _walks_s.append(time.perf_counter() - started)
            return int(status)

        self.walk = timed_walk  # type: ignore[assignment]


class _Executable(CoreExecutable):
    def step(
        self, inputs: Sequence[Array], places: Places, checkpoint: Checkpoint
    ) -> Sequence[Array]:
        _walks_s.clear()
        outputs = super().step(inputs, places, checkpoint)
        outputs[0].flat[0] = sum(_walks_s) * 1000
        return outputs


class TimedCore(CoreBackend):
    name = "timed"
    relative_time = Performance(9, 9, 9)

    def open(self, image: memoryview, threads: int) -> Executable:
        with mock.patch.object(runner, "Library", _Library):
            return _Executable(read_image(image), threads)
