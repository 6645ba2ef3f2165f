"""Translates a subgraph operator by operator. A call of another one is expanded in place."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from trilane.runtime.errors import InvalidModelError, NotSupportedError
from trilane.workers.compute.builder.graph import InternalGraph
from trilane.workers.compute.builder.tensor import Tensor, spread_quant
from trilane.workers.compute.importers.from_tflite.file import (
    File,
    FileOperator,
    FileTensor,
    Subgraph,
)
from trilane.workers.compute.importers.from_tflite.node import (
    TRANSLATORS,
    Blockwise,
    Complex,
    Context,
    Item,
    RefusedWithinError,
    SourceNode,
    quant_of,
    spec_of,
)
from trilane.workers.compute.importers.from_tflite.operators import custom, spectra
from trilane.workers.compute.importers.from_tflite.scope import Handle, Scope
from trilane.workers.compute.importers.from_tflite.weights import Weights, dtype_of, is_quantised
from trilane.workers.compute.importers.refusals import Refusals
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.limits import MAX_READ_NODES
from trilane.workers.compute.shapes import OperandError

Made: TypeAlias = dict[int, Item | None]
"""One call's tensors so far, by their indices. ``None`` marks one that was refused."""


def _variable(subgraph: Subgraph, made: Made, index: int) -> Handle | None:
    """Name a tensor that keeps its value between runs. One that the caller gives does not.

    Nor does one in a further subgraph, which LiteRT resets whenever it enters that.
    """
    if subgraph.index or index in made or not subgraph.tensors[index].is_variable:
        return None
    return Handle(subgraph.tensor_name(index), tensor=index)


class Walk:
    """Builds one graph from the subgraphs of a file."""

    def __init__(
        self, file: File, weights: Weights, graph: InternalGraph, variables: Scope
    ) -> None:
        self.graph, self.refusals, self.variables = graph, Refusals(), variables
        self._file, self._weights = file, weights
        self._called: set[int] = set()
        self._work = 0

    def run(self, subgraph: Subgraph, made: Made, context: Context) -> None:
        """Translate a subgraph's operators, and add their outputs to ``made``."""
        recorder, outer = self.graph.recorder, self.graph.recorder.source
        for number, operator in enumerate(subgraph.operators):
            recorder.source = subgraph.node_name(number)
            blame = self.refusals.blame("node", recorder.source, operator.name)
            with blame, contextlib.suppress(RefusedWithinError):
                self._translate(subgraph, operator, made, context)
            for index in operator.outputs:
                if handle := _variable(subgraph, made, index):
                    self.variables.current.setdefault(handle, None)
                else:
                    made.setdefault(index, None)
        recorder.source = outer

    def find(self, subgraph: Subgraph, made: Made, index: int) -> Item | None:
        """Return the tensor at an index, making it a constant on its first use."""
        tensor = subgraph.tensors[index]
        if handle := _variable(subgraph, made, index):
            value = self.variables.read(handle, spec_of(tensor))
            return value and self._as_declared(value, tensor)
        if index not in made:
            if tensor.data is None and 0 not in tensor.shape and not tensor.sparsity:
                raise OperandError(
                    f"reads tensor '{subgraph.tensor_name(index)}', which nothing before it makes"
                )
            first, *rest = self._weights.values(subgraph, index)
            made[index] = stored = self._constant(first, tensor)
            if rest:
                made[index] = Complex(stored, self._constant(rest[0], tensor))
            elif tensor.blocks:
                scales = self._weights.values(subgraph, tensor.blocks.scales)[0]
                made[index] = self._blockwise(stored, scales, tensor.blocks.size)
        return made[index]

    def _blockwise(self, steps: Tensor, scales: Value, size: int) -> Blockwise:
        assert scales.array is not None
        if steps.dtype != np.int8 or scales.dtype.kind != "f" or len(steps.shape or ()) != 2:
            raise NotSupportedError("blockwise weights other than a signed matrix")
        rows, depth = (count or 0 for count in steps.shape or ())
        if size < 1 or depth % size or scales.array.size * size != rows * depth:
            raise OperandError(f"reads scales {scales.shape} for blocks of {size} in {steps.shape}")
        with np.errstate(over="ignore"):
            by_block = scales.array.astype(np.float32).reshape(rows, depth // size)
        return Blockwise(steps, self.graph.constant(by_block), size)

    def _constant(self, stored: Value, declared: FileTensor) -> Tensor:
        recorder, quant = self.graph.recorder, None
        if is_quantised(declared) and stored.array is not None:
            given = declared.scales, declared.zero_points or [0]
            quant = spread_quant(given, stored.array.shape, declared.axis)
        return recorder.add_tensor(recorder.lowering.with_quant(stored, quant))

    def _call(self, index: int, inputs: Sequence[Item], context: Context) -> list[Item]:
        subgraph = self._file.subgraphs[index]
        self._work += len(subgraph.tensors) + len(subgraph.operators) + len(self.variables.current)
        if self._work > 4 * MAX_READ_NODES:
            raise InvalidModelError(
                f"the model's subgraphs expand to over {4 * MAX_READ_NODES:,} nodes and tensors."
            )
        if len(inputs) != len(subgraph.inputs):
            raise OperandError(
                f"gives {len(inputs)} inputs to a subgraph of {len(subgraph.inputs)}"
            )
        again = context.repeats or index in self._called
        if again and any(tensor.is_variable for tensor in subgraph.tensors):
            raise NotSupportedError("a recurrent operator in a subgraph that runs more than once")
        self._called.add(index)
        pairs = zip(subgraph.inputs, inputs, strict=True)
        made: Made = {i: self._as_declared(x, subgraph.tensors[i]) for i, x in pairs}
        self.run(subgraph, made, context)
        results = [self.find(subgraph, made, i) for i in subgraph.outputs]
        if not all(results):
            raise RefusedWithinError
        return list(filter(None, results))

    def _translate(
        self, subgraph: Subgraph, operator: FileOperator, made: Made, context: Context
    ) -> None:
        translator = custom.translator(operator) or TRANSLATORS.get(operator.name)
        if translator is None:
            raise NotSupportedError
        if any(index in made for index in operator.outputs):
            raise OperandError("has an output that is made already")
        tensors = subgraph.tensors
        states = {i for i in operator.inputs if i != -1 and tensors[i].is_variable}
        unset = {-1} | {i for i in states if self._is_unset(subgraph, operator, made, i)}
        read = {i: self.find(subgraph, made, i) for i in operator.inputs if i not in unset}
        if not all(read.values()):
            self.variables.current |= {x: None for x in read.values() if isinstance(x, Handle)}
            return
        inputs = [read.get(index) for index in operator.inputs]
        node = SourceNode(
            self.graph,
            subgraph,
            operator,
            inputs,
            self.variables,
            context,
            self._call,
            self._file.subgraphs,
        )
        given = spectra.by_parts(translator, node)
        if operator.non_default:
            raise NotSupportedError(f"option {', '.join(sorted(operator.non_default))}")
        results = given if isinstance(given, Sequence) else [given]
        if len(results) != len(operator.outputs):
            raise NotSupportedError(f"{len(operator.outputs)} outputs")
        for index, result in zip(operator.outputs, results, strict=True):
            self._put(subgraph, made, index, self._as_declared(result, tensors[index]))
        for index, item in zip(operator.inputs, inputs, strict=True):
            if index in states and item and item is not read.get(index):
                self._put(subgraph, made, index, item)

    def _is_unset(self, subgraph: Subgraph, operator: FileOperator, made: Made, index: int) -> bool:
        """Whether a variable tensor has no value yet. An LSTM or an RNN then makes its zeros."""
        if handle := _variable(subgraph, made, index):
            return operator.name.endswith(("LSTM", "RNN")) and handle not in self.variables.current
        return index not in made

    def _put(self, subgraph: Subgraph, made: Made, index: int, item: Item) -> None:
        if not (handle := _variable(subgraph, made, index)):
            made[index] = item
        elif isinstance(item, Tensor):
            self.variables.assign(handle, item)
        else:
            raise NotSupportedError(f"a variable of {subgraph.tensors[index].type}")

    def _as_declared(self, result: Item, declared: FileTensor) -> Item:
        """Check a result's type, and give it the quant that the file declares.

        The stored elements stay as they are, as they do in LiteRT when an operator only moves them.
        """
        if isinstance(result, Blockwise):
            return result
        if isinstance(result, Complex | Handle):
            if not declared.type.startswith(
                "resource" if isinstance(result, Handle) else "complex"
            ):
                raise NotSupportedError(f"a result of {declared.type} from such operands")
            return result
        stored = self.graph.recorder.ir_tensor(result).stored
        if stored.array is not None and declared.type in ("int4", "uint4", "int2"):
            return result
        if result.dtype != dtype_of(declared):
            raise NotSupportedError(f"a result of {declared.type} from operands of {result.dtype}")
        if stored.array is not None and len(declared.scales) > 1:
            return self._constant(stored, declared)
        if result.quant == quant_of(declared):
            return result
        return self.graph.cast(result, result.dtype, quant=quant_of(declared))
