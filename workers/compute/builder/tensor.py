"""A tensor of a ``Graph``."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from trilane.runtime.tensors import Array, Quant
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.shapes import OperandError, public_dims, resolve_axis
from trilane.workers.compute.workspace import DType


class Quantised(NamedTuple):
    """How a tensor is quantised: its real values are ``steps`` times ``scale``.

    ``steps`` is the stored integers less the zero point, in float32, and most operators compute on
    it. It is never written to memory, since the compiler fuses the conversion into whatever reads
    it. The scale and the zero point broadcast with the tensor.
    """

    steps: Value
    scale: Array
    zero_point: Array


def check_quant(dtype: DType, scale: ArrayLike, zero_point: ArrayLike) -> None:
    if dtype.kind not in "iu":
        raise OperandError(f"cannot have quant on {dtype}, which is no integer type")
    scales, zeros, limits = np.asarray(scale), np.asarray(zero_point), np.iinfo(dtype)
    if not ((scales > 0) & (scales < math.inf)).all():
        raise OperandError(f"needs a scale above 0, got {scales}")
    if not ((limits.min <= zeros) & (zeros <= limits.max)).all():
        raise OperandError(f"needs a zero point that fits {dtype}, got {zeros}")


def spread_quant(
    quant: tuple[ArrayLike, ArrayLike], shape: tuple[int, ...], axis: int
) -> tuple[Array, Array]:
    """Return a constant's scales and zero points, shaped to broadcast with it."""
    scale, zero = np.array(quant[0], np.float64), np.array(quant[1], np.float64)
    if scale.size == zero.size == 1:
        return scale.reshape(()), zero.reshape(())
    axis = resolve_axis(axis, len(shape))
    if not {scale.size, zero.size} <= {1, shape[axis]}:
        raise OperandError(f"needs {shape[axis]} scales and zero points for axis {axis}")
    sizes = [-1 if other == axis else 1 for other in range(len(shape))]
    return np.broadcast_to(scale, shape[axis]).reshape(sizes), zero.reshape(sizes)


def _operator(name: str, *, reflected: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    """Make the method of a Python operator, which calls the graph's method of this name."""

    def method(self: Tensor, other: Operand) -> Any:
        return self._graph.apply(name, *((other, self) if reflected else (self, other)))

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An input, a constant, or the result of an operator. ``+ - * / @`` add operators too."""

    _stored: Value
    _quantised: Quantised | None = None
    _graph: Any = None

    __array_ufunc__ = None  # This makes numpy leave `array + tensor` to __radd__.

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """The shape, with ``None`` for a dynamic size, or ``None`` if even the rank is unknown."""
        return public_dims(self._stored.shape)

    @property
    def dtype(self) -> DType:
        return self._stored.dtype

    @property
    def quant(self) -> Quant | None:
        """The scale and zero point, or ``None`` unless one pair holds for the whole tensor."""
        if self._quantised is None or self._quantised.scale.ndim:
            return None
        return Quant(self._quantised.scale.item(), self._quantised.zero_point.item())

    def __repr__(self) -> str:
        dims = ["..."] if self.shape is None else ["?" if d is None else str(d) for d in self.shape]
        text = f"{self.dtype}[{', '.join(dims)}]"
        if self.quant:
            return f"{text} quant=({self.quant.scale:g}, {self.quant.zero_point})"
        return f"{text} quant by channel" if self._quantised else text

    def __copy__(self) -> Tensor:
        return self  # It cannot change, and its graph knows it by its identity.

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)


@dataclass(frozen=True, eq=False, repr=False)
class IrTensor(Tensor):
    """A tensor as the methods of the operators see it, with its IR values. Users never get one."""

    number: int = -1
    """Its place among the graph's tensors, once the recorder has added it."""

    @property
    def stored(self) -> Value:
        """The elements as they are stored, which are integers if the tensor is quantised."""
        return self._stored

    @property
    def quantised(self) -> Quantised | None:
        return self._quantised


Operand: TypeAlias = Tensor | ArrayLike
"""A tensor, or an array for a constant. Floats and Python numbers take the tensors' type."""
Indices: TypeAlias = Tensor | ArrayLike
"""An operand that keeps its own type, such as a list of sizes."""
