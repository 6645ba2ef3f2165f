"""The backend "litert", which runs TFLite files on LiteRT with its default kernels.

The image is the TFLite file, then its ``Usage`` in msgpack, and then the length of that.
"""

from __future__ import annotations

import dataclasses
import errno
import re
from collections.abc import Sequence
from typing import Any, BinaryIO

import msgspec
import numpy as np

from trilane.runtime.errors import (
    InvalidDataError,
    NotSupportedError,
    ResourceExhaustedError,
    TrilaneError,
)
from trilane.runtime.protocol.records import Variables
from trilane.runtime.reports import Performance
from trilane.runtime.system import pages, shm
from trilane.runtime.tensors import (
    Array,
    Signature,
    from_wire,
)
from trilane.workers.backends.base import Backend, Checkpoint, Executable, Places
from trilane.workers.backends.core import common_signature
from trilane.workers.backends.litert_usage import Usage, spec_of, usage_of
from trilane.workers.backends.native_log import captured_stderr
from trilane.workers.backends.signatures import agreed_signature
from trilane.workers.backends.source import ModelSource
from trilane.workers.compute.importers.from_tflite.ports import ports_of
from trilane.workers.compute.importers.refusals import UnsupportedNodesError

_LENGTH_BYTES = 4


class LiteRtBackend(Backend):
    name = "litert"
    formats = ("tflite",)
    relative_time = Performance(float16=1.2, float32=1.2, quant8=1.2)
    remedy = "Install Trilane's extra 'litert' for the daemon."

    def version(self) -> str:
        import ai_edge_litert.interpreter

        return str(ai_edge_litert.__version__)

    def compile(self, source: ModelSource, image: BinaryIO) -> Signature:
        from trilane.workers.compute.importers.from_tflite.parser import parse

        file, common = parse(source.data, source.max_nesting), common_signature(source)
        inputs, outputs = ports_of(file)
        usage = usage_of(file, inputs, outputs)
        _refuse_custom(
            source, r"Flex.*", "the daemon runs no TensorFlow operators, which can open files"
        )
        shapes = self.allocated_shapes(source, usage)
        encoded = msgspec.msgpack.encode(usage)
        image.write(source.data)
        image.write(encoded + len(encoded).to_bytes(_LENGTH_BYTES))
        given, made = (
            [
                spec_of(port, file.main.tensors[port.tensor], shapes.get(port.tensor))
                for port in side
            ]
            for side in (inputs, outputs)
        )
        if common:  # It has inferred the shapes of outputs, and the file's own may be stale.
            made = [dataclasses.replace(spec, shape=None) for spec in made]
        return agreed_signature(Signature(tuple(given), tuple(made)), common)

    def open(self, image: memoryview, threads: int) -> Executable:
        return _Interpreter(self, image, threads)

    def describe_variables(self, image: memoryview) -> Variables | None:
        return _split(image)[1].variables

    def allocated_shapes(self, source: ModelSource, usage: Usage) -> dict[int, list[int]]:
        """Check that LiteRT takes a model, and return the shapes that it gives the outputs."""
        interpreter = None
        try:
            interpreter = self.interpreter(bytes(source.data), threads=1)
            _allocate(interpreter)
        except TrilaneError:
            raise
        except (ValueError, RuntimeError) as error:
            cause = " ".join(str(error).split())
            if unresolved := re.search(r"unresolved custom op: (.*?)\.(See| |$)", cause):
                _refuse_custom(source, re.escape(unresolved[1]), "it lacks that operator")
            if interpreter is None or usage.shapes is not None:
                raise NotSupportedError(f"LiteRT refuses it: {cause}") from None
            return {}
        return {x["index"]: x["shape_signature"].tolist() for x in interpreter.get_output_details()}

    def interpreter(self, model: bytes | shm.Fd, threads: int) -> Any:
        return new_interpreter(model, threads)

    def check_placement(self, interpreter: Any) -> None:
        """Raise if the nodes do not run where they should. Without an accelerator they all do."""


def _split(image: memoryview) -> tuple[memoryview, Usage]:
    end = -_LENGTH_BYTES - int.from_bytes(image[-_LENGTH_BYTES:])
    return image[:end], msgspec.msgpack.decode(image[end:-_LENGTH_BYTES], type=Usage)


def _refuse_custom(source: ModelSource, pattern: str, why: str) -> None:
    """Raise if the model has custom operators whose names fit a pattern."""
    found = (
        x for x in source.nodes() if re.fullmatch(f"custom operator '{pattern}'", x.operator, re.S)
    )
    if reasons := {x.name: f"LiteRT cannot run the {x.operator}: {why}" for x in found}:
        raise UnsupportedNodesError(f"{'; '.join(dict.fromkeys(reasons.values()))}.", reasons)


def new_interpreter(model: bytes | shm.Fd, threads: int, **options: Any) -> Any:
    """Make an interpreter for a model's bytes, or for a file that starts with them."""
    from ai_edge_litert.interpreter import Interpreter

    if isinstance(model, bytes):
        return Interpreter(model_content=model, num_threads=threads, **options)
    return Interpreter(f"/proc/self/fd/{model.number}", num_threads=threads, **options)


def _allocate(interpreter: Any) -> None:
    with captured_stderr():  # LiteRT announces its delegate there, whatever is set.
        interpreter.allocate_tensors()


class _Interpreter(Executable):
    """A model on LiteRT. It has no checkpoints, so only killing the worker ends a run early."""

    def __init__(self, backend: LiteRtBackend, image: memoryview, threads: int) -> None:
        self._backend = backend
        file, self._usage = _split(image)
        if variables := self._usage.variables:
            self.hidden_specs = tuple(from_wire(variable.spec) for variable in variables.hidden)
        self._threads, self._errno = threads, pages.c_errno()
        mapping = image.obj  # LiteRT copies nothing only if it maps the file itself.
        self._model = mapping.file if isinstance(mapping, shm.FrozenMapping) else bytes(file)
        self._start()

    def _start(self) -> None:
        self._interpreter: Any = None  # There may be no room for two.
        self._shapes = self._usage.shapes
        self._is_spent = False
        interpreter = self._backend.interpreter(self._model, self._threads)
        if self._shapes is not None:
            _allocate(interpreter)
        self._interpreter = interpreter

    def run(self, inputs: Sequence[Array], checkpoint: Checkpoint) -> Sequence[Array]:
        return self._invoke(inputs, ())

    def step(
        self, inputs: Sequence[Array], places: Places, checkpoint: Checkpoint
    ) -> Sequence[Array]:
        count = len(self._usage.inputs)
        outputs = self._invoke(inputs[:count], inputs[count:])
        return [*outputs, *map(self._interpreter.get_tensor, self._usage.hidden)]

    def _invoke(self, inputs: Sequence[Array], hidden: Sequence[Array]) -> list[Array]:
        usage = self._usage
        if self._interpreter is None or self._is_spent:
            self._start()
        self._errno.value, self._is_spent = 0, usage.keeps_state
        shapes = [array.shape for array in inputs]
        try:
            if shapes != self._shapes:
                self._resize(inputs)
            if usage.has_variable_tensors:
                self._interpreter.reset_all_variables()  # Each sequence's state starts from zeros.
            for index, array in zip(usage.inputs + usage.hidden, [*inputs, *hidden]):  # noqa: B905
                given = np.roll(array, 1) if index in usage.memories else array
                self._interpreter.set_tensor(index, given if given.ndim else _as_scalar(given))
            self._interpreter.invoke()
        except (ValueError, RuntimeError, MemoryError) as error:
            # XNNPACK words a refused allocation as it does a wrong shape.
            lacks_memory = self._errno.value == errno.ENOMEM or pages.is_shortage(error)
            self._interpreter = None  # It would repeat this error's text to another client.
            cause = " ".join(str(error).split())
            if lacks_memory:  # The trim that follows makes a new interpreter.
                raise ResourceExhaustedError(f"LiteRT ran out of memory: {cause}") from None
            self._start()
            if usage.shapes not in (None, shapes):
                cause += f" The model is made for the shapes {usage.shapes}, and got {shapes}."
            raise InvalidDataError(f"LiteRT cannot run these inputs: {cause}") from None
        return list(map(self._output, usage.outputs))

    def trim(self) -> None:
        """Make a new interpreter, since one never shrinks its arenas."""
        self._start()

    def _resize(self, inputs: Sequence[Array]) -> None:
        for index, array in zip(self._usage.inputs, inputs, strict=True):
            self._interpreter.resize_tensor_input(index, array.shape)
        _allocate(self._interpreter)
        self._backend.check_placement(self._interpreter)  # A delegate chooses its nodes again.
        self._shapes = [array.shape for array in inputs]

    def _output(self, index: int) -> Array:
        try:
            array = np.asarray(self._interpreter.get_tensor(index))
        except ValueError:  # LiteRT raises this for an empty tensor.
            details = self._interpreter.get_output_details()[self._usage.outputs.index(index)]
            if 0 not in details["shape"]:
                raise
            return np.empty(
                details["shape"], object if details["dtype"] is np.bytes_ else details["dtype"]
            )
        if memory := self._usage.memories.get(index):
            # LiteRT shifts an SVDF's memory before a step, and the state that we give is shifted.
            array = np.roll(array, -1)
            array.reshape(-1, memory)[:, -1] = 0
        return array


def _as_scalar(array: Array) -> Array:
    """Hold a lone string in the array itself. LiteRT would take an object's address for it."""
    item = array.item()
    return np.ndarray((), f"S{len(item)}", item) if isinstance(item, bytes) else array
