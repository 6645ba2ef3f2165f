"""The part of ``Graph`` that is no operator: its inputs, constants and outputs, and its record."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from trilane.runtime.errors import InvalidArgumentError, NotSupportedError
from trilane.runtime.tensors import DTYPES, Array
from trilane.workers.compute.builder import calls
from trilane.workers.compute.builder.lowering import Lowering, OperatorFamily
from trilane.workers.compute.builder.registry import Definition, checked, dtype_name
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.ir.graph import IrGraph, Value, constant
from trilane.workers.compute.shapes import OperandError, Unknown, check_limits, resolve_axis


class Recorder(OperatorFamily):
    def __init__(self) -> None:
        self._calls: list[tuple[calls.RecordedOp, range]] = []  # each with the tensors that it made
        self._tensors: list[Tensor] = []
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        self._source: str | None = None  # an importer's node, which takes the blame for errors

    def input(
        self,
        name: str,
        shape: Sequence[int | None],
        dtype: DTypeLike = "float32",
        *,
        quant: tuple[float, int] | None = None,
    ) -> Tensor:
        """What each request gives. A dimension of ``None`` may differ between requests."""
        with self._calling(f"input {name!r}"):
            call = calls.Input(
                _new_name(name, self._inputs),
                checked("shape", shape, tuple[int | None, ...]),
                dtype_name(dtype),
                checked("quant", quant, tuple[float, int] | None),
            )
            dims = tuple(Unknown() if dim is None else dim for dim in call.shape)
            check_limits(dims)
            value = Value(DTYPES[call.dtype], dims)
            (self._inputs[name],) = self._record(call, [self._lower.with_quant(value, call.quant)])
        return self._inputs[name]

    def constant(
        self,
        values: ArrayLike,
        dtype: DTypeLike | None = None,
        *,
        quant: tuple[ArrayLike, ArrayLike] | None = None,
        axis: int = 0,
    ) -> Tensor:
        """A copy of these values. With ``quant`` they are the stored integers.

        The scale and the zero point may be lists, with an entry for each place on ``axis``.
        """
        with self._calling("constant"):
            array = _as_array(values, dtype)
            call = calls.Constant(
                array.shape,
                dtype_name(array.dtype),
                array.tobytes(),
                checked("quant", quant, tuple[float | list[float], int | list[int]] | None),
                checked("axis", axis, int),
            )
            check_limits(call.shape)
            value = constant(np.frombuffer(call.data, array.dtype).reshape(call.shape))
            return self._record(call, [self._lower.with_quant(value, _spread(call))])[0]

    def output(self, name: str, tensor: Tensor) -> None:
        """Make a tensor the next of each request's results."""
        with self._calling(f"output {name!r}"):
            call = calls.Output(_new_name(name, self._outputs), self._own(tensor)._index)
            if tensor._quantised and not tensor.quant:
                raise OperandError("is quantised by channel. Dequantize it first")
            self._record(call, [])
            self._outputs[name] = tensor

    def __bytes__(self) -> bytes:
        """What ``client.load`` takes. It can be saved as a file, for any later release."""
        recording = calls.Recording(calls.VERSION, [call for call, _ in self._calls])
        return calls.MAGIC + msgspec.msgpack.encode(recording)

    def __str__(self) -> str:
        """One line for each call, with the types and shapes that it gave."""
        lines = []
        for call, made in self._calls:
            names = ", ".join(f"t{index}" for index in made)
            types = ", ".join(repr(self._tensors[index]) for index in made)
            lines.append(f"{names} = {_describe(call)}: {types}" if made else _describe(call))
        return "\n".join(lines)

    def _lowered(self) -> IrGraph:
        return IrGraph(
            {name: tensor._stored for name, tensor in self._inputs.items()},
            [(name, tensor._stored) for name, tensor in self._outputs.items()],
            {name: tensor.quant for name, tensor in self._inputs.items()},
            {name: tensor.quant for name, tensor in self._outputs.items()},
        )

    def _call(self, op: Definition, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        given = op.signature.bind(self, *arguments, **options).arguments
        del given["self"]
        operands: dict[str, Any] = {}
        with self._calling(op.name, operands):
            lead = next(
                iter(_tensors_in([given[k] for k in given if op.takes(k, "Operand")])), None
            )
            for name in filter(op.takes_tensors, given):
                operands[name] = self._operand(op, name, given[name], lead)
            settings = {k: op.option(k, given[k]) for k in given if not op.takes_tensors(k)}
            self._lower = Lowering(self._source or f"t{len(self._tensors)}")
            result = op.function(self, **operands, **settings)
            call = calls.Apply(op.name, {k: _indices(v) for k, v in operands.items()}, settings)
            made = self._record(call, [result] if isinstance(result, Tensor) else result)
        return made[0] if isinstance(result, Tensor) else tuple(made)

    def _operand(self, op: Definition, name: str, given: Any, lead: Tensor | None) -> Any:
        def one(value: Any) -> Tensor | None:
            if value is None or isinstance(value, Tensor):
                return value and self._own(value)
            array = _as_array(value, None)
            if not op.takes(name, "Operand"):
                return self.constant(array, None if array.size else np.int64)
            counts_steps = name == "bias" and lead and lead.quant and array.dtype.kind == "i"
            return self.constant(value, None if counts_steps else _constant_type(value, lead))

        if given is None or not op.takes(name, "Sequence"):
            return one(given)
        if not isinstance(given, Sequence | np.ndarray):
            raise OperandError(f"needs {name} as a list, got {given!r:.100}")
        return list(map(one, given))

    def _own(self, tensor: object) -> Tensor:
        if not isinstance(tensor, Tensor) or tensor._graph is not self:
            kind = "one of another graph" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise OperandError(f"needs a tensor of this graph, got {kind}")
        return tensor

    def _record(self, call: calls.RecordedOp, results: Sequence[Tensor]) -> list[Tensor]:
        self._calls.append((call, range(len(self._tensors), len(self._tensors) + len(results))))
        return self._adopt(results)

    def _adopt(self, results: Sequence[Tensor]) -> list[Tensor]:
        first = len(self._tensors)
        for index, result in enumerate(results, first):
            self._tensors.append(dataclasses.replace(result, _graph=self, _index=index))
        return self._tensors[first:]

    @contextlib.contextmanager
    def _calling(self, subject: str, operands: Mapping[str, Any] = {}) -> Iterator[None]:
        """A call that fails leaves the graph as it was."""
        counts = len(self._calls), len(self._tensors)
        self._lower = Lowering(self._source or f"t{len(self._tensors)}")
        try:
            with np.errstate(all="ignore"):
                yield
        except BaseException as error:
            del self._calls[counts[0] :], self._tensors[counts[1] :]
            if self._source or not isinstance(error, OperandError | NotSupportedError):
                raise
            given = ", ".join(f"{name}: {x}" for name, x in operands.items() if x is not None)
            ending = f". It was given {given}." if given else "."
            if isinstance(error, NotSupportedError):
                raise NotSupportedError(f"{subject} does not support {error}{ending}") from None
            raise InvalidArgumentError(f"{subject} {error}{ending}") from None


def _new_name(name: object, taken: Mapping[str, Tensor]) -> str:
    if not isinstance(name, str) or not name or not name.isprintable() or name in taken:
        raise OperandError("needs a name of its own, as printable text")
    return name


def _as_array(values: Any, dtype: DTypeLike | None) -> Array:
    """Python's floats become float32. Integers must fit, and floats are never made integers."""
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


def _constant_type(values: Any, lead: Tensor | None) -> DTypeLike | None:
    """Arrays of integers keep their type, since they may be a quantised operator's bias."""
    if lead is None or (isinstance(values, np.ndarray | np.generic) and values.dtype.kind != "f"):
        return None
    return np.float32 if lead._quantised else lead.dtype


def _spread(call: calls.Constant) -> tuple[Array, Array] | None:
    """The scale and zero point, shaped to broadcast."""
    if call.quant is None:
        return None
    scale, zero = np.array(call.quant[0], np.float64), np.array(call.quant[1], np.float64)
    if scale.size == zero.size == 1:
        return scale.reshape(()), zero.reshape(())
    axis = resolve_axis(call.axis, len(call.shape))
    if not {scale.size, zero.size} <= {1, call.shape[axis]}:
        raise OperandError(f"needs {call.shape[axis]} scales and zero points for axis {axis}")
    shape = [-1 if other == axis else 1 for other in range(len(call.shape))]
    return np.broadcast_to(scale, call.shape[axis]).reshape(shape), zero.reshape(shape)


def _tensors_in(given: Sequence[Any]) -> list[Tensor]:
    flat = [x for item in given for x in (item if isinstance(item, list | tuple) else [item])]
    return [x for x in flat if isinstance(x, Tensor)]


def _indices(operand: Tensor | list[Any] | None) -> Any:
    return list(map(_indices, operand)) if isinstance(operand, list) else operand and operand._index


def _describe(call: calls.RecordedOp) -> str:
    def named(operand: object) -> str:
        if isinstance(operand, list):
            return f"[{', '.join(map(named, operand))}]"
        return "None" if operand is None else f"t{operand}"

    match call:
        case calls.Input():
            return f"input({call.name!r})"
        case calls.Output():
            return f"output({call.name!r}, t{call.tensor})"
        case calls.Constant():
            few = len(call.shape) <= 1 and math.prod(call.shape) <= 8
            values = np.frombuffer(call.data, call.dtype).reshape(call.shape)
            return f"constant({np.array2string(values, separator=', ') if few else '...'})"
    operands = [f"{name}={named(x)}" for name, x in call.operands.items() if x is not None]
    options = [f"{name}={value!r}" for name, value in call.options.items()]
    return f"{call.op}({', '.join(operands + options)})"
