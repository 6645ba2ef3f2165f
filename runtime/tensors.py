"""Descriptions of a model's inputs and outputs."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trilane.runtime.errors import InvalidDataError
from trilane.runtime.protocol.client import Spec

Array: TypeAlias = NDArray[Any]

# These types can cross shared memory, since none of them holds a pointer.
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(name)
    for name in (
        *("bool", "float16", "float32", "float64"),
        *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    )
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}  # Faster than dtype.name.


class Quant(NamedTuple):
    """Affine quantisation: real = scale * (stored - zero_point)."""

    scale: float
    zero_point: int


@dataclass(frozen=True, init=False)
class TensorSpec:
    """One input or output of a model.

    A dimension of ``shape`` is ``None`` where it is dynamic, and ``shape`` itself is ``None``
    where not even the rank is known. ``layout`` is ``"NCHW"`` or ``"NHWC"`` where the model
    shows that the tensor is an image, else ``None``.
    """

    name: str
    shape: tuple[int | None, ...] | None
    dtype: np.dtype[Any]
    layout: str | None
    quant: Quant | None

    def __init__(
        self,
        name: str,
        shape: Iterable[SupportsIndex | None] | None,
        dtype: DTypeLike,
        layout: str | None = None,
        quant: tuple[float, int] | None = None,
    ) -> None:
        if shape is not None:
            shape = tuple(None if size is None else operator.index(size) for size in shape)
        known = None if quant is None else Quant(float(quant[0]), int(quant[1]))
        vars(self).update(name=name, shape=shape, dtype=np.dtype(dtype), layout=layout, quant=known)


class Signature(NamedTuple):
    """What a model takes and gives, in order."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


def to_wire(spec: TensorSpec) -> Spec:
    return Spec(spec.name, spec.shape, DTYPE_NAMES[spec.dtype], spec.layout, spec.quant)


def from_wire(spec: Spec) -> TensorSpec:
    return TensorSpec(spec.name, spec.shape, DTYPES[spec.dtype], spec.layout, spec.quant)


def signature_from_wire(inputs: Iterable[Spec], outputs: Iterable[Spec]) -> Signature:
    return Signature(tuple(map(from_wire, inputs)), tuple(map(from_wire, outputs)))


def undeclared(side: str, index: int, dtype: np.dtype[Any]) -> TensorSpec:
    """Make up a spec for one request's tensor, for a model that declares none."""
    return TensorSpec(f"{side}_{index}", None, dtype)


def static_size(spec: TensorSpec) -> int | None:
    """Return the tensor's size in bytes, or ``None`` if that depends on the request."""
    if spec.shape is None or None in spec.shape:
        return None
    return math.prod(size or 0 for size in spec.shape) * spec.dtype.itemsize


@lru_cache(maxsize=256)
def fits(wanted: tuple[int | None, ...] | None, shape: tuple[int, ...]) -> bool:
    """Whether a shape matches a declared one, in which ``None`` matches anything."""
    return wanted is None or (
        len(wanted) == len(shape)
        and all(size is None or size == got for size, got in zip(wanted, shape, strict=True))
    )


def check_shape(model: str, spec: TensorSpec, shape: tuple[int, ...]) -> None:
    """Refuse an input of the wrong shape, with the remedy if the mistake is a common one."""
    if spec.shape == shape or fits(spec.shape, shape):
        return
    remedy = ""
    if fits(spec.shape, (1, *shape)):
        remedy = " Add the batch axis with array[None]."
    elif len(shape) == 4 and fits(spec.shape, (shape[0], shape[3], shape[1], shape[2])):
        remedy = " Put the channels first with array.transpose(0, 3, 1, 2)."
    raise InvalidDataError(
        f"input {spec.name!r} of {model!r} needs shape {spec.shape}, got {shape}.{remedy}"
    )
