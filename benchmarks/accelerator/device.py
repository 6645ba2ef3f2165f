"""A plug-in accelerator whose runs take as long as they are told to, and use no CPU meanwhile."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from trilane import TensorSpec
from trilane.backend import Backend, Checkpoint, Executable, ModelSource, Signature
from trilane.runtime.tensors import Array


class Simulated(Backend):
    """Any file is the same model. It takes milliseconds, and gives when its run began and ended."""

    name, type, slots = "simulated", "npu", 1

    def version(self) -> str:
        return "1"

    def compile(self, source: ModelSource, image: BinaryIO) -> Signature:
        image.write(source.data)
        return Signature((TensorSpec("ms", [], "float64"),), (TensorSpec("span", [2], "float64"),))

    def open(self, image: memoryview, threads: int) -> Executable:
        return _Sleeper()


class _Sleeper(Executable):
    def run(self, inputs: Sequence[Array], checkpoint: Checkpoint) -> Sequence[Array]:
        began = time.monotonic()
        time.sleep(float(inputs[0]) / 1000)
        return [np.array([began, time.monotonic()])]
