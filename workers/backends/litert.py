"""The backend "litert", which runs TFLite files on LiteRT with its default kernels.

The image is the TFLite file, then a byte that says whether it has variables.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from trilane.runtime.errors import InvalidDataError, NotSupportedError, ResourceExhaustedError
from trilane.runtime.reports import Performance
from trilane.runtime.system import pages, shm
from trilane.runtime.tensors import Array, Quant, Signature, TensorSpec
from trilane.workers.backends.base import Backend, Checkpoint, Executable
from trilane.workers.backends.core import common_signature
from trilane.workers.backends.source import ModelSource
from trilane.workers.compute.importers.refusals import UnsupportedNodesError

_STATEFUL = {"LSTM", "RNN", "SVDF", "VAR_HANDLE", "HASHTABLE", "CALL_ONCE"}
_BUILT_IN = "TFLite_Detection_PostProcess", "AudioSpectrogram", "Mfcc"
"""The custom operators that the interpreter comes with."""


class LiteRtBackend(Backend):
    name = "litert"
    formats = ("tflite",)
    relative_time = Performance(float16=1.2, float32=1.2, quant8=1.2)
    remedy = "Install Trilane's extra 'litert' for the daemon."

    def version(self) -> str:
        import ai_edge_litert.interpreter

        return str(ai_edge_litert.__version__)

    def compile(self, source: ModelSource, image: BinaryIO) -> Signature:
        from trilane.workers.compute.importers.from_tflite.file import parse

        signature = common_signature(source)
        reasons = {
            node.name: why for node in source.nodes() if (why := _why_unsupported(node.operator))
        }
        if reasons:
            causes = "; ".join(dict.fromkeys(reasons.values()))
            raise UnsupportedNodesError(f"LiteRT cannot run it: {causes}.", reasons)
        try:
            interpreter = _interpreter(bytes(source.data), threads=1)
        except (ValueError, RuntimeError) as error:
            raise NotSupportedError(f"LiteRT refuses it: {' '.join(str(error).split())}") from None
        sides = interpreter.get_input_details(), interpreter.get_output_details()
        del interpreter  # It holds a repacked copy of the weights.
        image.write(source.data)
        image.write(bytes([any(tensor.is_variable for tensor in parse(source.data).tensors)]))
        return signature or Signature(*(tuple(map(_spec, details)) for details in sides))

    def open(self, image: memoryview, threads: int) -> Executable:
        return _Interpreter(image, threads)


def _why_unsupported(operator: str) -> str | None:
    if operator in _STATEFUL:
        return f"{operator} keeps state between runs, which clients and workers cannot share"
    if operator.startswith("custom") and not any(f"'{name}'" in operator for name in _BUILT_IN):
        return f"it lacks the {operator}"
    return None


def _interpreter(model: bytes | shm.Fd, threads: int) -> Any:
    """Make an interpreter for a model's bytes, or for a file that starts with them."""
    from ai_edge_litert.interpreter import Interpreter

    with _quiet():
        if isinstance(model, bytes):
            interpreter = Interpreter(model_content=model, num_threads=threads)
        else:
            interpreter = Interpreter(f"/proc/self/fd/{model.number}", num_threads=threads)
        interpreter.allocate_tensors()
    return interpreter


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Discard stderr for a while, since LiteRT announces its delegate there whatever is set."""
    with open(os.dup(2), "wb") as saved, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 2)


def _spec(details: dict[str, Any]) -> TensorSpec:
    shape = tuple(None if size < 0 else size for size in details["shape_signature"].tolist())
    scale, zero_point = details["quantization"]
    quant = Quant(scale, zero_point) if scale else None
    return TensorSpec(details["name"], shape, np.dtype(details["dtype"]), quant=quant)


class _Interpreter(Executable):
    """A model on LiteRT. It has no checkpoints, so only killing the worker ends a run early."""

    def __init__(self, image: memoryview, threads: int) -> None:
        self._has_state, self._threads = image[-1], threads
        self._errno = pages.c_errno()
        mapping = image.obj  # LiteRT copies nothing only if it maps the file itself.
        self._model = mapping.file if isinstance(mapping, shm.FrozenMapping) else bytes(image[:-1])
        self._start()

    def _start(self) -> None:
        self._interpreter: Any = None  # There may be no room for two.
        interpreter = self._interpreter = _interpreter(self._model, self._threads)
        inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
        self._inputs, self._outputs = ([x["index"] for x in side] for side in (inputs, outputs))
        self._shapes = [tuple(details["shape"].tolist()) for details in inputs]

    def run(self, inputs: Sequence[Array], checkpoint: Checkpoint) -> Sequence[Array]:
        if self._interpreter is None:
            self._start()
        self._errno.value = 0
        try:
            if [array.shape for array in inputs] != self._shapes:
                self._resize(inputs)
            if self._has_state:
                self._interpreter.reset_all_variables()  # Each sequence's state starts from zeros.
            for index, array in zip(self._inputs, inputs):  # noqa: B905
                self._interpreter.set_tensor(index, array)
            self._interpreter.invoke()
        except (ValueError, RuntimeError, MemoryError) as error:
            # XNNPACK words a refused allocation as it does a wrong shape.
            lacks_memory = self._errno.value == errno.ENOMEM or pages.is_shortage(error)
            self._interpreter = None  # It would repeat this error's text to another client.
            cause = " ".join(str(error).split())
            if lacks_memory:  # The trim that follows makes a new interpreter.
                raise ResourceExhaustedError(f"LiteRT ran out of memory: {cause}") from None
            self._start()
            raise InvalidDataError(f"LiteRT cannot run these inputs: {cause}") from None
        return list(map(self._output, self._outputs))

    def trim(self) -> None:
        """Make a new interpreter, since one never shrinks its arenas."""
        self._start()

    def _resize(self, inputs: Sequence[Array]) -> None:
        for index, array in zip(self._inputs, inputs, strict=True):
            self._interpreter.resize_tensor_input(index, array.shape)
        self._interpreter.allocate_tensors()
        self._shapes = [array.shape for array in inputs]

    def _output(self, index: int) -> Array:
        try:
            return np.asarray(self._interpreter.get_tensor(index))
        except ValueError:  # LiteRT raises this for an empty tensor.
            details = self._interpreter.get_output_details()[self._outputs.index(index)]
            if 0 not in details["shape"]:
                raise
            return np.empty(details["shape"], details["dtype"])
