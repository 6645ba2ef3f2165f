"""A tensor of a ``Graph``."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from trilane.runtime.tensors import Array, Quant
from trilane.workers.compute.ir.graph import Value
from trilane.workers.compute.shapes import OperandError
from trilane.workers.compute.workspace import DType


class Quantised(NamedTuple):
    """``steps`` is the stored integers less the zero point, in float32.

    Most operators compute on it. It is never stored, since the compiler fuses the conversion into
    what reads it. The parameters broadcast with the tensor.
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


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An input, a constant, or the result of an operator. ``+ - * / @`` add operators too."""

    _stored: Value
    _quantised: Quantised | None = None
    _graph: Any = field(default=None, kw_only=True)
    _index: int = field(default=-1, kw_only=True)

    __array_ufunc__ = None  # so that numpy leaves `array + tensor` to us

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """As in ``TensorSpec``."""
        shape = self._stored.shape
        return None if shape is None else tuple(d if isinstance(d, int) else None for d in shape)

    @property
    def dtype(self) -> DType:
        return self._stored.dtype

    @property
    def quant(self) -> Quant | None:
        """``None`` unless one scale and zero point hold for the whole tensor."""
        if self._quantised is None or self._quantised.scale.ndim:
            return None
        return Quant(self._quantised.scale.item(), self._quantised.zero_point.item())

    def __repr__(self) -> str:
        dims = ["..."] if self.shape is None else ["?" if d is None else str(d) for d in self.shape]
        text = f"{self.dtype}[{', '.join(dims)}]"
        if self.quant:
            return f"{text} quant=({self.quant.scale:g}, {self.quant.zero_point})"
        return f"{text} quant by channel" if self._quantised else text

    def _binary(self, name: str, a: Operand, b: Operand) -> Tensor:
        result: Tensor = getattr(self._graph, name)(a, b)
        return result

    def __add__(self, other: Operand) -> Tensor:
        return self._binary("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return self._binary("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return self._binary("sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return self._binary("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self._binary("mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return self._binary("mul", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return self._binary("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self._binary("div", other, self)

    def __matmul__(self, other: Operand) -> Tensor:
        return self._binary("matmul", self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return self._binary("matmul", other, self)


Operand: TypeAlias = Tensor | ArrayLike
"""An array becomes a constant. Floats and Python numbers take the type of the call's tensors."""
Indices: TypeAlias = Tensor | ArrayLike
"""An operand whose type is its own, such as a list of sizes."""
