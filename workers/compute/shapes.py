"""Dimensions that may not be known yet, and the arithmetic that shape rules share.

A shape rule is written once. The compiler calls it with ``Unknown`` for dynamic dimensions, and
the planner calls it again with numbers.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeGuard

from trilane.runtime.tensors import Array
from trilane.workers.compute.limits import (
    MAX_ELEMENTS,
    MAX_LIST,
    MAX_PRECOMPUTED_ELEMENTS,
    MAX_RANK,
)


class OperandError(Exception):
    """An operator cannot take these operands.

    The message continues a sentence whose subject is the node. Whoever catches the error adds that
    subject, and knows whether the model or the request is at fault.
    """


class TooLargeError(OperandError):
    """A tensor would exceed one of the core's limits."""


class UndecidedError(Exception):
    """A shape rule cannot tell even the rank of its result before the model runs."""


class Unknown:
    """A number that is not known until the model runs.

    Arithmetic on it gives a new ``Unknown``. Two are known to be equal only if they are the same
    object.
    """

    __slots__ = ()

    def _derive(self, other: Dim) -> Unknown:
        return Unknown()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _derive
    __floordiv__ = __rfloordiv__ = _derive

    def __repr__(self) -> str:
        return "?"


Dim: TypeAlias = int | Unknown
Shape: TypeAlias = tuple[Dim, ...]
Dims: TypeAlias = tuple[int | None, ...]


@dataclass(slots=True)
class TensorMeta:
    """What a shape rule sees of an operand.

    ``data`` holds the elements if they are known. While compiling, it may be an array of objects,
    in which some are ``Unknown``.
    """

    shape: Shape
    data: Array | None = None

    @staticmethod
    def of(array: Array | None) -> TensorMeta | None:
        """Describe an array whose elements are all known. ``None`` stays ``None``."""
        return None if array is None else TensorMeta(array.shape, array)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def number(self) -> Any:
        """Return the tensor's only element, or an ``Unknown`` if that is not known."""
        if any(differ(dim, 1) for dim in self.shape):
            raise OperandError(f"needs one number, got shape {self.shape}")
        return Unknown() if self.data is None else self.data.item()

    def dims(self) -> Shape:
        """Return the elements of a list of sizes, some of which may be ``Unknown``."""
        if any(differ(dim, 1) for dim in self.shape[:-1]):
            raise OperandError(f"needs a list of sizes or axes, got shape {self.shape}")
        if self.data is None:
            raise UndecidedError
        if self.data.size > MAX_LIST:
            raise TooLargeError(f"lists {self.data.size:,} sizes; the limit is {MAX_LIST:,}")
        return tuple(self.data.reshape(-1).tolist())

    def ints(self) -> tuple[int, ...]:
        """Return the elements of a list, or raise ``UndecidedError`` unless all are known."""
        dims = self.dims()
        if not is_static(dims):
            raise UndecidedError
        return dims


def is_static(shape: Shape) -> TypeGuard[tuple[int, ...]]:
    return Unknown not in map(type, shape)


def may_be_empty(shape: Shape) -> bool:
    return 0 in shape or not is_static(shape)


def is_small(shape: Shape | None) -> bool:
    """Whether a result of this shape is computed ahead of the run, if its operands are known."""
    return shape is not None and is_static(shape) and math.prod(shape) <= MAX_PRECOMPUTED_ELEMENTS


def public_dims(shape: Shape | None) -> Dims | None:
    """Write a shape as ``TensorSpec`` does, with ``None`` for each unknown size."""
    return None if shape is None else tuple(n if isinstance(n, int) else None for n in shape)


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def differ(a: Dim, b: Dim) -> bool:
    """Whether two dimensions are known to be unequal."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def broadcast(*shapes: Shape) -> Shape:
    """Broadcast shapes as numpy does, keeping what is known of their dynamic dimensions."""
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            so_far = result[axis]
            if dim == 1 or dim == so_far:
                continue
            if so_far != 1 and differ(dim, so_far):
                raise OperandError(f"cannot broadcast shapes {' and '.join(map(str, shapes))}")
            if so_far == 1 or isinstance(dim, int):
                result[axis] = dim
            elif isinstance(so_far, Unknown):
                result[axis] = Unknown()
    return tuple(result)


def with_dim(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def check_same(shape: Shape, needed: Shape, name: str) -> None:
    """Raise unless a shape may equal the needed one. ``name`` is the operand's, for the error."""
    if len(shape) != len(needed) or any(map(differ, shape, needed)):
        raise OperandError(f"needs a {name} of shape {needed}, got {shape}")


def check_broadcasts_to(shape: Shape, target: Shape, name: str) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(dim != 1 and differ(dim, full) for dim, full in pairs):
        raise OperandError(f"needs a {name} that broadcasts to {target}, got shape {shape}")


def check_range(indices: Array, size: int, *, from_end: bool = True) -> None:
    for index in (indices.min(), indices.max()) if indices.size else ():
        if not (-size if from_end else 0) <= index < size:
            raise OperandError(f"got index {index}, out of range for {size} entries")


def resolve_axis(axis: int, rank: int) -> int:
    """Check an axis, and turn one that counts from the end into one that counts from 0."""
    if not -rank <= axis < rank:
        raise OperandError(f"has no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def resolve_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    resolved = tuple(resolve_axis(axis, rank) for axis in axes)
    if len(set(resolved)) < len(resolved):
        raise OperandError(f"needs distinct axes, got {list(axes)}")
    return resolved


def axis_set(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """Resolve a list of axes in which naming one twice is the same as naming it once."""
    return tuple(dict.fromkeys(resolve_axis(axis, rank) for axis in axes))


def check_limits(shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise TooLargeError(f"has a tensor of rank {len(shape)}; the limit is {MAX_RANK}")
    elements = 1
    for dim in shape:
        if isinstance(dim, int) and dim:
            if dim < 0:
                raise OperandError(f"has a negative size in shape {shape}")
            elements *= dim
    if elements > MAX_ELEMENTS:
        raise TooLargeError(
            f"has a tensor of shape {shape}; the limit is {MAX_ELEMENTS:,} elements"
        )
