"""The machinery behind ``Graph``: it checks each call, lowers it to the IR and records it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trilane.runtime.errors import InvalidArgumentError, NotSupportedError
from trilane.runtime.tensors import DTYPES, Array
from trilane.workers.compute.builder import calls
from trilane.workers.compute.builder.lowering import Lowering
from trilane.workers.compute.builder.registry import Definition, dtype_name
from trilane.workers.compute.builder.tensor import IrTensor, Tensor
from trilane.workers.compute.ir.graph import IrGraph
from trilane.workers.compute.shapes import OperandError


class Recorder:
    """All the state of one ``Graph``, kept apart so that the public class shows none of it.

    The user holds plain ``Tensor``s. For each one the recorder keeps an ``IrTensor``, which is what
    the methods of the operators work on.
    """

    def __init__(self, graph: Any) -> None:
        self.calls: list[tuple[calls.RecordedOp, range]] = []
        """Each call so far, with the numbers of the tensors that it made."""
        self.tensors: list[Tensor] = []
        self.inputs: dict[str, IrTensor] = {}
        self.outputs: dict[str, IrTensor] = {}
        self.source: str | None = None
        """The node of a model file that an importer is translating, if one is."""
        self._graph, self._ir_tensors = graph, dict[Tensor, IrTensor]()

    @property
    def lowering(self) -> Lowering:
        """Emits IR nodes in the name of the importer's node, or else of the next tensor."""
        return Lowering([self.source or f"t{len(self.tensors)}"])

    def ir_graph(self) -> IrGraph:
        return IrGraph(
            {name: tensor.stored for name, tensor in self.inputs.items()},
            [(name, tensor.stored) for name, tensor in self.outputs.items()],
            {name: tensor.quant for name, tensor in self.inputs.items()},
            {name: tensor.quant for name, tensor in self.outputs.items()},
        )

    def ir_tensor(self, tensor: object) -> IrTensor:
        """Look up a tensor that the user holds. It must belong to this graph."""
        if not isinstance(tensor, Tensor) or tensor not in self._ir_tensors:
            kind = "one of another graph" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise OperandError(f"needs a tensor of this graph, got {kind}")
        return self._ir_tensors[tensor]

    def apply(self, op: Definition, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """Check the arguments of an operator's method, run the method, and record the call."""
        given = op.signature.bind(self._graph, *arguments, **options).arguments
        del given["self"]
        operands: dict[str, Any] = {}
        with self.calling(op.name, operands):
            tensors = _tensors_in([given[k] for k in given if op.takes(k, "Operand")])
            first = self.ir_tensor(tensors[0]) if tensors else None
            for name in filter(op.takes_tensors, given):
                operands[name] = self._operand(op, name, given[name], first)
            settings = {k: op.option(k, given[k]) for k in given if not op.takes_tensors(k)}
            result = op.function(self._graph, **operands, **settings)
            call = calls.Apply(op.name, {k: _numbers(v) for k, v in operands.items()}, settings)
            made = self.record(call, [result] if isinstance(result, IrTensor) else result)
        return made[0] if isinstance(result, IrTensor) else tuple(made)

    def _operand(self, op: Definition, name: str, given: Any, first: IrTensor | None) -> Any:
        """Turn an argument into an ``IrTensor``, or a list of them. An array becomes a constant."""

        def one(value: Any) -> IrTensor | None:
            if value is None or isinstance(value, Tensor):
                return self.ir_tensor(value) if value else None
            array = as_array(value, None)
            if not op.takes(name, "Operand"):
                return one(self._graph.constant(array, None if array.size else np.int64))
            counts_steps = name == "bias" and first and first.quant and array.dtype.kind == "i"
            dtype = None if counts_steps else _constant_type(value, first)
            return one(self._graph.constant(value, dtype))

        if given is None or not op.takes(name, "Sequence"):
            return one(given)
        if not isinstance(given, Sequence | np.ndarray):
            raise OperandError(f"needs {name} as a list, got {given!r:.100}")
        return list(map(one, given))

    def record(self, call: calls.RecordedOp, results: Sequence[IrTensor]) -> list[Tensor]:
        self.calls.append((call, range(len(self.tensors), len(self.tensors) + len(results))))
        return list(map(self.add_tensor, results))

    def add_tensor(self, result: IrTensor) -> Tensor:
        """Number a result, and return the tensor that the user is to hold for it."""
        tensor = Tensor(result.stored, result.quantised, self._graph)
        self._ir_tensors[tensor] = dataclasses.replace(result, number=len(self.tensors))
        self.tensors.append(tensor)
        return tensor

    @contextlib.contextmanager
    def calling(self, subject: str, operands: Mapping[str, Any] = {}) -> Iterator[None]:
        """Wrap one call. If it fails, undo what it recorded, and name it in the error.

        An importer's errors pass unchanged, since the importer names the file's node itself.
        """
        call_count, tensor_count = len(self.calls), len(self.tensors)
        try:
            with np.errstate(all="ignore"):
                yield
        except BaseException as error:
            del self.calls[call_count:]
            while len(self.tensors) > tensor_count:
                del self._ir_tensors[self.tensors.pop()]
            if self.source or not isinstance(error, OperandError | NotSupportedError):
                raise
            given = ", ".join(f"{name}: {x}" for name, x in operands.items() if x is not None)
            ending = f". It was given {given}." if given else "."
            if isinstance(error, NotSupportedError):
                raise NotSupportedError(f"{subject} does not support {error}{ending}") from None
            raise InvalidArgumentError(f"{subject} {error}{ending}") from None


class OperatorFamily:
    """A base of ``Graph`` that holds the methods of some related operators."""

    _recorder: Recorder

    @property
    def _lower(self) -> Lowering:
        return self._recorder.lowering


def as_array(values: Any, dtype: DTypeLike | None) -> Array:
    """Convert a user's values to an array, refusing any that the type cannot hold.

    Python's floats become float32 by default. An integer type takes only whole numbers in its
    range.
    """
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise OperandError(f"needs an array of numbers: {error}") from None
    typed = isinstance(values, np.ndarray | np.generic) or array.dtype.kind != "f"
    own = DTYPES[dtype_name(array.dtype)] if typed else DTYPES["float32"]
    wanted = own if dtype is None else DTYPES[dtype_name(dtype)]
    result = array.astype(wanted, copy=False)
    if (np.isinf(result) > np.isinf(array) if wanted.kind == "f" else result != array).any():
        raise OperandError(f"has values that {wanted} cannot hold")
    return result


def _constant_type(values: Any, first: IrTensor | None) -> DTypeLike | None:
    """Choose the type of an array operand from the call's first tensor; ``None`` keeps its own.

    Arrays of integers keep their type, since they may be a quantised operator's bias.
    """
    if first is None or (isinstance(values, np.ndarray | np.generic) and values.dtype.kind != "f"):
        return None
    return np.float32 if first.quantised else first.dtype


def _tensors_in(given: Sequence[Any]) -> list[Tensor]:
    flat = [x for item in given for x in (item if isinstance(item, list | tuple) else [item])]
    return [x for x in flat if isinstance(x, Tensor)]


def _numbers(operand: IrTensor | list[Any] | None) -> Any:
    return list(map(_numbers, operand)) if isinstance(operand, list) else operand and operand.number
