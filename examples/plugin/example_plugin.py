"""A device and a custom operator. Install this folder beside Trilane, and restart the daemon."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from trilane import InvalidModelError, TensorSpec
from trilane.backend import (
    Backend,
    Checkpoint,
    CustomOperator,
    Executable,
    ModelSource,
    Signature,
)


class SoftShrink(CustomOperator):
    """Moves each element towards 0 by ``amount``."""

    domain, name = "example", "SoftShrink"

    def __init__(self, amount: float = 0.5) -> None:
        if amount < 0:
            raise ValueError(f"amount must be 0 or more, got {amount}")
        self.amount = amount

    def run(self, *inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        (x,) = inputs
        return x - np.clip(x, -self.amount, self.amount)


class AffineBackend(Backend):
    """Runs models in a format of its own: ``{"scale": 2, "shift": 1}``."""

    name = "affine"

    def version(self) -> str:
        return "1.0"

    def compile(self, source: ModelSource, image: BinaryIO) -> Signature:
        try:
            model = json.loads(bytes(source.data[:1024]))
            image.write(np.array([model["scale"], model["shift"]], np.float32).tobytes())
        except (ValueError, TypeError, KeyError):
            raise InvalidModelError("the device 'affine' needs a scale and a shift.") from None
        return Signature(
            (TensorSpec("x", [None], "float32"),), (TensorSpec("y", [None], "float32"),)
        )

    def open(self, image: memoryview, threads: int) -> Executable:
        return Affine(*np.frombuffer(image, np.float32))


class Affine(Executable):
    def __init__(self, scale: float, shift: float) -> None:
        self.scale, self.shift = scale, shift

    def run(
        self, inputs: Sequence[NDArray[np.float32]], checkpoint: Checkpoint
    ) -> Sequence[NDArray[np.float32]]:
        return [inputs[0] * self.scale + self.shift]
