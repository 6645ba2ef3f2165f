"""The chaos test's models of independent rows: in Python, on an accelerator, and as a pipeline.

Each doubles its rows. It first sleeps for as many milliseconds as the largest number in the first
column, and fails if one there is negative.
"""

import time

import trilane
from trilane import TensorSpec, backend

SLOTS = 2
REFUSAL = "it was told to fail."
_ROWS = (TensorSpec("x", [None, None], "float32"),), (TensorSpec("y", [None, None], "float32"),)


def _double(x):
    time.sleep(max(float(x[:, 0].max()), 0) / 1000)
    if x[:, 0].min() < 0:
        raise trilane.OperationFailedError(REFUSAL)
    return 2 * x


def rowwise():
    return backend.Function(_double, *_ROWS)


def relay():
    return backend.Function(lambda x: backend.model("slotted").run(x)[0], *_ROWS)


class Npu(backend.Backend):
    """Any file is the same model. Its runs have no checkpoint."""

    name, type, slots = "npu", "npu", SLOTS

    def version(self):
        return "1"

    def compile(self, source, image):
        image.write(source.data)
        return backend.Signature(*_ROWS)

    def open(self, image, threads):
        return _Doubling()


class _Doubling(backend.Executable):
    def run(self, inputs, checkpoint):
        return [_double(*inputs)]
