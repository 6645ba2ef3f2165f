"""The models of ``models``, on each device."""

import functools
from pathlib import Path

import numpy as np
import pytest

from tests.support import models, tflite_files
from tests.support.tflite_files import Slot, given, result, stored

ENGINES = ["core", "onnxruntime", "litert"]

on_every_device = pytest.mark.parametrize("device", [*ENGINES, "python"])
"""For a test whose daemon has ``installing("add", "work")``."""


def installing(*names):
    """The settings for these of ``python_models``."""
    factories = [f"{name}=tests.support.python_models:{name}" for name in names]
    return {"model": factories, "import_path": Path(__file__).resolve().parents[2]}


def load(client, name, device, **options):
    options.setdefault("timeout_ms", None)
    if device == "python":
        return client.model(name, **options)
    return client.load(source(name, device), device=device, **options)


@functools.cache
def source(name, device):
    return _TFLITE[name]() if device == "litert" else getattr(models, name)()


def _add():
    return tflite_files.pack(
        tflite_files.one_operator("ADD", [given(models.X), np.ones(1, "f")])[0]
    )


def _work(products=200):
    slots = [given(np.zeros(1, "f")), given(np.zeros(2, np.int64)), stored(np.int32([0]))]
    slots += [Slot("inner", np.zeros((1, 1), "f")) for _ in range(1 + 2 * products)]
    operators = [("BROADCAST_TO", [0, 1], [3], None, {})]
    for last in range(3, len(slots) - 1, 2):
        operators.append(("BATCH_MATMUL", [last, 3], [last + 1], "BatchMatMul", {}))
        operators.append(("TANH", [last + 1], [last + 2], None, {}))
    operators.append(("MEAN", [len(slots) - 1, 2], [len(slots)], "Reducer", {}))
    model = tflite_files.model_of([*slots, result(shape=[1])], operators)
    for index in (0, -1):
        model.subgraphs[0].tensors[index].shapeSignature = [-1]
    return tflite_files.pack(model)


_TFLITE = {"add": _add, "work": _work}
