"""Factories for the gateway's tests."""

import os
import time
from pathlib import Path

import numpy as np

from trilane import InvalidDataError, TensorSpec
from trilane.backend import Function, checkpoint


def slow():
    """It notes each worker that builds it, and that lasts while the folder has a file `closed`."""
    folder = Path(os.environ["GATE"])
    if (lane := Path("/proc/self/comm").read_text().strip()).endswith(("low", "mid", "high")):
        (folder / f"{lane} {os.getpid()}").touch()
        while (folder / "closed").exists():
            time.sleep(0.002)
    return rows()


def rows():
    x, y = (TensorSpec(name, [None, 3], "float32") for name in "xy")
    return Function(lambda x: x + 1, [x], [y])


def difference():
    a, b, y = (TensorSpec(name, [None], "int32") for name in "aby")
    return Function(lambda a, b: a - b, [a, b], [y])


def length():
    """It takes one item of bytes, as a model that decodes a picture does."""
    x, y = TensorSpec("x", [1], bytes), TensorSpec("y", [], "int64")
    return Function(lambda x: np.int64(len(x[0])), [x], [y])


def picky():
    def run(x):
        if x == 1:
            raise InvalidDataError("x must not be 1.")
        if x == 2:
            raise ValueError("a bug")
        return x

    return Function(run, [TensorSpec("x", [], "int64")], [TensorSpec("y", [], "int64")])


def scripted():
    """Its first element says what it does with the second: nothing special, fail, or never end."""

    def run(x):
        if x[0] == -1:
            raise InvalidDataError("as asked")
        while x[0] == -2:
            checkpoint()
        return np.full(int(x[0]), x[1], np.float32)

    return Function(run, [TensorSpec("x", [2], "float32")], [TensorSpec("y", [None], "float32")])


def installing(*names):
    factories = [f"{name}={__name__}:{name}" for name in names]
    return {"model": factories, "import_path": Path(__file__).resolve().parents[2]}
