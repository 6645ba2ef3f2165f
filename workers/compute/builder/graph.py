"""The public ``Graph``, which is put together from the families of operators, and ``Op``."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.tensors import DTYPES
from trilane.workers.compute.builder import calls
from trilane.workers.compute.builder.arithmetic import ArithmeticOperators
from trilane.workers.compute.builder.movement import MovementOperators
from trilane.workers.compute.builder.recorder import Recorder, as_array
from trilane.workers.compute.builder.recurrences import RecurrentOperators
from trilane.workers.compute.builder.registry import DEFINITIONS, checked, dtype_name
from trilane.workers.compute.builder.spatial import SpatialOperators
from trilane.workers.compute.builder.tensor import Tensor, spread_quant
from trilane.workers.compute.builder.unary import UnaryOperators
from trilane.workers.compute.ir.graph import Value, constant
from trilane.workers.compute.shapes import OperandError, Unknown, check_limits

if TYPE_CHECKING:

    class _Members(enum.EnumType):
        def __getattr__(cls, name: str) -> Op: ...

    class Op(enum.IntEnum, metaclass=_Members): ...

else:
    _numbers = {name.upper(): definition.number for name, definition in DEFINITIONS.items()}
    Op = enum.IntEnum("Op", sorted(_numbers.items(), key=lambda item: item[1]), module=__name__)
    Op.__doc__ = "The operators of ``Graph``. Those up to 32 are numbered as in Android's NNAPI."


class Graph(
    SpatialOperators, ArithmeticOperators, UnaryOperators, MovementOperators, RecurrentOperators
):
    """A model, built call by call, for ``client.load``. Each call checks its types and shapes.

    >>> graph = Graph()
    >>> image = graph.input("image", (None, 28, 28, 1))
    >>> features = graph.conv(image, weights, bias, padding="same", activation="relu")
    >>> graph.output("mean", graph.mean(features, [1, 2]))
    """

    def __init__(self) -> None:
        self._recorder = Recorder(self)

    def input(
        self,
        name: str,
        shape: Sequence[int | None],
        dtype: DTypeLike = "float32",
        *,
        quant: tuple[float, int] | None = None,
    ) -> Tensor:
        """Add an input, which each request supplies. A size of ``None`` may vary by request."""
        with self._recorder.calling(f"input {name!r}"):
            call = calls.Input(
                _new_name(name, self._recorder.inputs),
                checked("shape", shape, tuple[int | None, ...]),
                dtype_name(dtype),
                checked("quant", quant, tuple[float, int] | None),
            )
            dims = tuple(Unknown() if dim is None else dim for dim in call.shape)
            check_limits(dims)
            value = Value(DTYPES[call.dtype], dims)
            self._recorder.inputs[name] = result = self._lower.with_quant(value, call.quant)
            return self._recorder.record(call, [result])[0]

    def constant(
        self,
        values: ArrayLike,
        dtype: DTypeLike | None = None,
        *,
        quant: tuple[ArrayLike, ArrayLike] | None = None,
        axis: int = 0,
    ) -> Tensor:
        """Add a copy of these values as a constant. With ``quant``, they are the stored integers.

        The scale and the zero point may be lists, with an entry for each place on ``axis``.
        """
        with self._recorder.calling("constant"):
            array = as_array(values, dtype)
            call = calls.Constant(
                array.shape,
                dtype_name(array.dtype),
                array.tobytes(),
                checked("quant", quant, tuple[float | list[float], int | list[int]] | None),
                checked("axis", axis, int),
            )
            check_limits(call.shape)
            value = constant(np.frombuffer(call.data, array.dtype).reshape(call.shape))
            spread = call.quant and spread_quant(call.quant, call.shape, call.axis)
            return self._recorder.record(call, [self._lower.with_quant(value, spread)])[0]

    def output(self, name: str, tensor: Tensor) -> None:
        """Add a tensor to the results of each request, after the outputs that came before."""
        with self._recorder.calling(f"output {name!r}"):
            name, result = _new_name(name, self._recorder.outputs), self._recorder.ir_tensor(tensor)
            if result.quantised and not result.quant:
                raise OperandError("is quantised by channel. Dequantize it first")
            self._recorder.record(calls.Output(name, result.number), [])
            self._recorder.outputs[name] = result

    def __bytes__(self) -> bytes:
        """Return the model as ``client.load`` takes it. Later releases can load these bytes too."""
        recording = calls.Recording(calls.VERSION, [call for call, _ in self._recorder.calls])
        return calls.MAGIC + msgspec.msgpack.encode(recording)

    def __str__(self) -> str:
        """List the calls, one a line, with the types and shapes that they gave."""
        lines = []
        for call, made in self._recorder.calls:
            names = ", ".join(f"t{index}" for index in made)
            types = ", ".join(repr(self._recorder.tensors[index]) for index in made)
            lines.append(f"{names} = {_describe(call)}: {types}" if made else _describe(call))
        return "\n".join(lines)

    def apply(self, op: Op | int | str, /, *operands: Any, **options: Any) -> Any:
        """Call the method of an operator that is given by its number or its name."""
        try:
            member = Op[op.upper()] if isinstance(op, str) else Op(op)
        except (KeyError, ValueError):
            raise InvalidArgumentError(f"there is no operator {op!r}; see trilane.Op.") from None
        return getattr(self, member.name.lower())(*operands, **options)


class InternalGraph(Graph):
    """A ``Graph`` that shows its recorder, for the importers. Users never get one."""

    @property
    def recorder(self) -> Recorder:
        return self._recorder


def _new_name(name: object, taken: Mapping[str, Tensor]) -> str:
    if not isinstance(name, str) or not name or not name.isprintable() or name in taken:
        raise OperandError("needs a name of its own, as printable text")
    return name


def _describe(call: calls.RecordedOp) -> str:
    """Write a call as the Python that made it, with tensors named by their numbers."""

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
