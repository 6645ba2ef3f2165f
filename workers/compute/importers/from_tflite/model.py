"""Reads a TFLite file into an ``IrGraph``, or reports all that the core lacks for it."""

from __future__ import annotations

import math
from collections.abc import Container

import numpy as np

from trilane.runtime.errors import NotSupportedError
from trilane.runtime.tensors import DTYPES
from trilane.workers.compute.builder.graph import InternalGraph
from trilane.workers.compute.builder.lowering import QuantOption
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite import arithmetic, custom, movement, recurrent  # noqa: F401
from trilane.workers.compute.importers.from_tflite.file import File, FileOperator, FileTensor, parse
from trilane.workers.compute.importers.from_tflite.node import TRANSLATORS, SourceNode
from trilane.workers.compute.importers.refusals import Refusals
from trilane.workers.compute.ir.graph import IrGraph
from trilane.workers.compute.shapes import OperandError, check_limits
from trilane.workers.compute.workspace import DType


def supported_operators() -> set[str]:
    return set(TRANSLATORS)


def import_model(data: memoryview) -> IrGraph:
    return _Importer(parse(data)).read()


class _Importer:
    """Builds a graph from one file's operators, in the file's order."""

    def __init__(self, file: File) -> None:
        self._file, self._graph, self._refusals = file, InternalGraph(), Refusals()
        self._made: dict[int, Tensor | None] = {}
        """The tensors so far, by their index in the file. ``None`` marks one that was refused."""
        self._states: dict[int, Tensor] = {}
        """The next value of each variable tensor, which becomes a further output of the model."""

    def read(self) -> IrGraph:
        file, recorder, blame = self._file, self._graph.recorder, self._refusals.blame
        for index in file.inputs:
            recorder.source, self._made[index] = self._name(index), None
            with blame("input", recorder.source):
                self._made[index] = self._input(index)
        for number, operator in enumerate(file.operators):
            recorder.source = file.node_name(number)
            with blame("node", recorder.source, operator.name):
                self._translate(operator)
            for index in operator.outputs:
                self._made.setdefault(index, None)
        for index in [*file.outputs, *self._states]:
            with blame("output", self._name(index)):
                if tensor := self._states.get(index) or self._find(index):
                    self._graph.output(self._name(index, recorder.outputs), tensor)
        self._refusals.raise_any()
        return recorder.ir_graph()

    def _name(self, index: int, taken: Container[str] = ()) -> str:
        """Name a tensor, adding primes until the name is not among those taken."""
        name = self._file.tensor_name(index)
        while name in taken:
            name += "'"
        return name

    def _input(self, index: int) -> Tensor:
        tensor, name = self._file.tensors[index], self._name(index, self._graph.recorder.inputs)
        shape = [None if size == -1 else size for size in tensor.signature]
        return self._graph.input(name, shape, _dtype(tensor), quant=_quant(tensor))

    def _find(self, index: int) -> Tensor | None:
        """Return the tensor at an index of the file, making it a constant on its first use."""
        if index not in self._made:
            tensor = self._file.tensors[index]
            if tensor.data is None and 0 not in tensor.shape:
                raise OperandError(
                    f"reads tensor '{self._name(index)}', which nothing before it makes"
                )
            self._made[index] = self._constant(tensor)
        return self._made[index]

    def _constant(self, tensor: FileTensor) -> Tensor:
        """Add a constant.

        Only types of 8 and 16 bits get a quant, since LiteRT's kernels derive the scale of a wider
        bias.
        """
        dtype, data = _dtype(tensor), tensor.data or memoryview(b"")
        check_limits(tuple(tensor.shape))
        if len(data) != math.prod(tensor.shape) * dtype.itemsize:
            raise OperandError(f"reads {len(data)} bytes, which do not make {dtype} {tensor.shape}")
        values = np.frombuffer(data, np.uint8 if dtype.kind == "b" else dtype).reshape(tensor.shape)
        quant = (tensor.scales, tensor.zero_points or [0]) if _is_quantised(tensor) else None
        return self._graph.constant(values.astype(dtype, copy=False), quant=quant, axis=tensor.axis)

    def _translate(self, operator: FileOperator) -> None:
        translator = TRANSLATORS.get(operator.name) or custom.translator(operator)
        tensors = self._file.tensors
        if not operator.outputs or any(index in self._made for index in operator.outputs):
            raise OperandError("has no output, or one that is made already")
        read = {i: self._find(i) for i in operator.inputs if i != -1 and not tensors[i].is_variable}
        if not all(read.values()):
            return

        def variable(position: int) -> int:
            index = operator.inputs[position] if position < len(operator.inputs) else -1
            if index == -1 or not tensors[index].is_variable or index in self._states:
                raise NotSupportedError(
                    f"a state at input {position} that is no variable of its own"
                )
            return index

        def keep(position: int, following: Tensor) -> None:
            self._states[variable(position)] = following

        first = tensors[operator.outputs[0]]
        inputs = [read.get(index) for index in operator.inputs]
        node = SourceNode(
            self._graph,
            operator,
            inputs,
            _dtype(first),
            _quant(first),
            lambda position: self._input(variable(position)),
            keep,
        )
        results = translator(node)
        if operator.non_default:
            raise NotSupportedError(f"option {', '.join(sorted(operator.non_default))}")
        results = [results] if isinstance(results, Tensor) else results
        if len(results) != len(operator.outputs):
            raise NotSupportedError(f"{len(operator.outputs)} outputs")
        for index, result in zip(operator.outputs, results, strict=True):
            self._made[index] = self._as_declared(result, tensors[index])

    def _as_declared(self, result: Tensor, declared: FileTensor) -> Tensor:
        """Check a result's type, and give it the quant that the file declares.

        The stored elements stay as they are, as they do in LiteRT when an operator only moves them.
        """
        if result.dtype != _dtype(declared):
            raise NotSupportedError(f"a result of {declared.type} from operands of {result.dtype}")
        if result.quant == _quant(declared):
            return result
        return self._graph.cast(result, result.dtype, quant=_quant(declared))


def _dtype(tensor: FileTensor) -> DType:
    if tensor.unsupported or tensor.type not in DTYPES:
        raise NotSupportedError(tensor.unsupported or f"type {tensor.type}")
    return DTYPES[tensor.type]


def _is_quantised(tensor: FileTensor) -> bool:
    return tensor.type in ("int8", "uint8", "int16") and any(tensor.scales)


def _quant(tensor: FileTensor) -> QuantOption:
    if not _is_quantised(tensor):
        return None
    if len(tensor.scales) > 1:
        raise NotSupportedError("an activation that is quantised by channel")
    return tensor.scales[0], (tensor.zero_points or [0])[0]
