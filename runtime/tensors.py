"""Descriptions of a model's inputs and outputs."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trilane.runtime.errors import InvalidDataError
from trilane.runtime.protocol.records import Spec, Variable, Variables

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
EDGE_DTYPES = DTYPES | {name: np.dtype(name) for name in ("complex64", "complex128")}
"""The numbers that a model may take and give. Only a model that declares them has complex ones."""

Element: TypeAlias = type[str] | type[bytes]
ELEMENTS: dict[str, Element] = {"str": str, "bytes": bytes}
"""The types of tensors of strings, by their names on the wire."""
_ELEMENT_OF_KIND: dict[str, Element] = {"U": str, "T": str, "S": bytes}


class Outputs(Sequence[Array]):
    """A request's outputs. A Python model may return these in place of a tuple."""

    __slots__ = ()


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

    For a tensor of text or bytes, give ``str`` or ``bytes`` as the type. ``dtype`` is then
    ``object``, and ``element`` is what was given; for numbers, ``element`` is ``None``.
    ``aliases`` are further names that select the tensor, unless another tensor has one as its name.
    """

    name: str
    shape: tuple[int | None, ...] | None
    dtype: np.dtype[Any]
    layout: str | None
    quant: Quant | None
    # An older release's pickle lacks these two, and so gets the class's values.
    element: Element | None = field(default=None, kw_only=True)
    aliases: tuple[str, ...] = field(default=(), kw_only=True)

    def __init__(
        self,
        name: str,
        shape: Iterable[SupportsIndex | None] | None,
        dtype: DTypeLike,
        layout: str | None = None,
        quant: tuple[float, int] | None = None,
        *,
        element: Element | None = None,
        aliases: Iterable[str] = (),
    ) -> None:
        if shape is not None:
            shape = tuple(None if size is None else operator.index(size) for size in shape)
        known = None if quant is None else Quant(float(quant[0]), int(quant[1]))
        dtype = np.dtype(dtype)
        element = element if dtype.kind == "O" else _ELEMENT_OF_KIND.get(dtype.kind)
        others = dict.fromkeys([aliases] if isinstance(aliases, str) else aliases)
        vars(self).update(
            name=name,
            shape=shape,
            dtype=np.dtype(object) if element else dtype,
            layout=layout,
            quant=known,
            element=element,
            aliases=tuple(alias for alias in others if alias != name),
        )

    def __repr__(self) -> str:
        shown = [f"{k}={getattr(self, k)!r}" for k in ("name", "shape", "dtype", "layout", "quant")]
        shown += [f"element={self.element.__name__}"] if self.element else []
        shown += [f"aliases={self.aliases}"] if self.aliases else []
        return f"TensorSpec({', '.join(shown)})"


class Signature(NamedTuple):
    """What a model takes and gives, in order."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


def type_name(spec: TensorSpec) -> str:
    """Return the name of a tensor's type on the wire, such as "float32" or "str"."""
    return spec.element.__name__ if spec.element else spec.dtype.name


def to_wire(spec: TensorSpec) -> Spec:
    return Spec(spec.name, spec.shape, type_name(spec), spec.layout, spec.quant, spec.aliases)


def from_wire(spec: Spec) -> TensorSpec:
    dtype = ELEMENTS.get(spec.dtype) or EDGE_DTYPES[spec.dtype]
    return TensorSpec(spec.name, spec.shape, dtype, spec.layout, spec.quant, aliases=spec.aliases)


def signature_from_wire(inputs: Iterable[Spec], outputs: Iterable[Spec]) -> Signature:
    return Signature(tuple(map(from_wire, inputs)), tuple(map(from_wire, outputs)))


def selectors(specs: Sequence[TensorSpec]) -> dict[str, int]:
    """Map each alias to the index of the tensor that it selects.

    A tensor's name is never an alias, and of two tensors with one alias the first has it.
    """
    names = {spec.name for spec in specs}
    pairs = [(alias, index) for index, spec in enumerate(specs) for alias in spec.aliases]
    return {alias: index for alias, index in reversed(pairs) if alias not in names}


def as_checked(spec: TensorSpec, device: str) -> TensorSpec:
    """Return the spec that an input is held to, since the engines take more than a file declares.

    onnxruntime takes any shape for a scalar, and LiteRT resizes the inputs of a signature.
    """
    if device == "onnxruntime" and spec.shape == ():
        return replace(spec, shape=None)
    if device == "litert" and spec.aliases and spec.layout in (None, "NHWC", "NCHW"):
        return replace(spec, shape=spec.shape and (None,) * len(spec.shape))
    return spec


def undeclared(side: str, index: int, dtype: DTypeLike) -> TensorSpec:
    """Make up a spec for one request's tensor, for a model that declares none."""
    return TensorSpec(f"{side}_{index}", None, dtype)


def static_size(spec: TensorSpec) -> int | None:
    """Return the tensor's size in bytes, or ``None`` if that depends on the request."""
    if spec.shape is None or None in spec.shape or spec.element:
        return None
    return math.prod(size or 0 for size in spec.shape) * spec.dtype.itemsize


@lru_cache(maxsize=256)
def fits(wanted: tuple[int | None, ...] | None, shape: tuple[int, ...]) -> bool:
    """Whether a shape matches a declared one, in which ``None`` matches anything."""
    return wanted is None or (
        len(wanted) == len(shape)
        and all(size is None or size == got for size, got in zip(wanted, shape, strict=True))
    )


def check_shape(model: str, spec: TensorSpec, shape: tuple[int, ...], remedy: str = "") -> None:
    """Refuse an input of the wrong shape. A common mistake gets its own remedy."""
    if spec.shape == shape or fits(spec.shape, shape):
        return
    if fits(spec.shape, (1, *shape)):
        remedy = " Add the batch axis with array[None]."
    elif len(shape) == 4 and fits(spec.shape, (shape[0], shape[3], shape[1], shape[2])):
        remedy = " Put the channels first with array.transpose(0, 3, 1, 2)."
    raise InvalidDataError(
        f"input {spec.name!r} of {model!r} needs shape {spec.shape}, got {shape}.{remedy}"
    )


def zeros_of(spec: TensorSpec) -> Array:
    """Return real zeros, as a view of one element. A dynamic axis has the size 1."""
    zero = np.array(spec.quant.zero_point if spec.quant else 0).astype(spec.dtype)
    return np.broadcast_to(zero, [1 if size is None else size for size in spec.shape or ()])


def to_variable(spec: TensorSpec, initial: Array) -> Variable:
    first = initial.flat[:1].tobytes()
    data = initial.tobytes() if any(initial.strides) else first
    is_uniform = data == first * (len(data) // initial.itemsize)
    return Variable(to_wire(spec), initial.shape, first if is_uniform else data)


def initial_value(variable: Variable) -> Array:
    """Return a read-only array. It is a view of one element if all are the same."""
    elements = np.frombuffer(variable.initial, DTYPES[variable.spec.dtype])
    if len(elements) == 1:
        return np.broadcast_to(elements[0], variable.shape)
    return elements.reshape(variable.shape)


def without_hidden(signature: Signature, variables: Variables | None) -> Signature:
    """Return a program's signature as callers see it."""
    count = len(variables.hidden) if variables else 0
    return Signature(*(specs[: len(specs) - count] for specs in signature))
