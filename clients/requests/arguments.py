"""Checking a request's tensors against the model, before anything is sent."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from trilane.clients.buffer import Buffer, memory_of
from trilane.clients.memory.placement import PIECE_ELEMENTS
from trilane.clients.memory.segments import Shared
from trilane.clients.transport.endpoint import Endpoint
from trilane.runtime.errors import InvalidArgumentError, InvalidDataError
from trilane.runtime.protocol.client import MAX_RANK, MAX_TENSORS
from trilane.runtime.tensors import (
    DTYPES,
    Array,
    TensorSpec,
    check_shape,
    fits,
    static_size,
    undeclared,
)

Out: TypeAlias = Sequence[Buffer | None] | None

Buffers: TypeAlias = Sequence[Buffer] | Mapping[str, Buffer] | Buffer

_FAMILY = {"f": "float", "i": "integer", "u": "integer", "b": "bool"}


def bind_inputs(
    endpoint: Endpoint, model: str, specs: Sequence[TensorSpec], given: Sequence[Any]
) -> list[Array | Shared]:
    """Check the inputs, and return an array or a buffer's memory for each, in the model's order.

    An array of another type is not cast here, but when it is copied to shared memory. The
    values of a large one are checked only then too, by ``copy_input``.
    """
    if len(given) == 1 and type(given[0]) is not np.ndarray and isinstance(given[0], Mapping):
        given = in_order(model, specs, given[0])
    if len(given) != len(specs):
        raise InvalidDataError(
            f"{model!r} takes {_count(specs, 'input')}, got {len(given)}. "
            "Pass them as separate arguments, or as one mapping by name."
        )
    bound: list[Array | Shared] = []
    for index, spec in enumerate(specs):
        value = given[index]
        if type(value) is np.ndarray and value.dtype is spec.dtype and _fits(spec, value):
            bound.append(value)
            continue
        if isinstance(value, Buffer):
            tensor: Array | Shared = _share(endpoint, model, "input", spec, value)
        else:
            tensor = _as_array(model, spec, value)
        check_shape(model, spec, tensor.shape)
        bound.append(tensor)
    return bound


def _fits(spec: TensorSpec, array: Array) -> bool:
    return array.shape == spec.shape or (spec.shape is not None and fits(spec.shape, array.shape))


def bind_out(
    endpoint: Endpoint,
    model: str,
    specs: Sequence[TensorSpec],
    out: Out,
    inputs: Sequence[Array | Shared],
) -> list[Shared | None]:
    """Check ``out``, and return a buffer's memory, or ``None``, for each output."""
    if not isinstance(out, Sequence) or not all(isinstance(b, Buffer | None) for b in out):
        raise InvalidArgumentError(
            "out must be a list with a Buffer from client.buffer, or None, for each output."
        )
    if len(out) != len(specs):
        raise InvalidDataError(
            f"{model!r} gives {_count(specs, 'output')}, but out has {len(out)}."
        )
    taken = [tensor for tensor in inputs if isinstance(tensor, Shared)]
    bound: list[Shared | None] = []
    for spec, buffer in zip(specs, out, strict=True):
        shared = None if buffer is None else _share(endpoint, model, "output", spec, buffer)
        if shared is not None:
            _check_output(model, spec, shared, taken)
            taken.append(shared)
        bound.append(shared)
    return bound


def as_buffers(side: str, model: str, specs: Sequence[TensorSpec], given: object) -> list[Buffer]:
    """Turn a list, a mapping by name or a single buffer into a list in the model's order."""
    if isinstance(given, Mapping):
        given = in_order(model, specs, given, side[:-1])
    buffers = [given] if isinstance(given, Buffer) else given
    if not isinstance(buffers, Sequence) or not all(isinstance(b, Buffer) for b in buffers):
        raise InvalidArgumentError(
            f"{side} must be a list with a Buffer for each, or a mapping by name."
        )
    return list(buffers)


def describe_inputs(model: str, given: Sequence[Any]) -> list[TensorSpec]:
    """Make up the input specs of a model that declares no tensors, and so takes each as it is."""
    if len(given) > MAX_TENSORS or any(isinstance(value, Mapping) for value in given):
        raise InvalidDataError(
            f"{model!r} declares no inputs, so pass up to {MAX_TENSORS} arrays as arguments."
        )
    specs = []
    for index, value in enumerate(given):
        with contextlib.suppress(Exception):  # then binding it says what is wrong
            dtype = (value if isinstance(value, Buffer) else np.asarray(value)).dtype
            specs.append(undeclared("input", index, DTYPES[dtype.name]))
        if len(specs) == index:
            specs.append(undeclared("input", index, DTYPES["float32"]))
    return specs


def describe_out(out: Out) -> list[TensorSpec]:
    """Make up the output specs of a model that declares no tensors, from the buffers in ``out``."""
    buffers = out if isinstance(out, Sequence) else ()
    dtypes = (b.dtype if isinstance(b, Buffer) else DTYPES["float32"] for b in buffers)
    return [undeclared("output", *item) for item in enumerate(dtypes)]


def _count(specs: Sequence[TensorSpec], noun: str) -> str:
    names = ", ".join(repr(spec.name) for spec in specs)
    return f"{len(specs)} {noun}{'' if len(specs) == 1 else 's'} ({names})"


def in_order(
    model: str, specs: Sequence[TensorSpec], given: Mapping[Any, Any], side: str = "input"
) -> list[Any]:
    """Return a mapping's values in the model's order. Its keys must be the tensors' names."""
    names = [spec.name for spec in specs]
    if given.keys() == set(names):
        return [given[name] for name in names]
    problems = [f"{name!r} is missing" for name in names if name not in given]
    problems += [f"{name!r} is unknown" for name in given if name not in names]
    verb = "takes" if side == "input" else "gives"
    raise InvalidDataError(f"{model!r} {verb} {_count(specs, side)}, but {' and '.join(problems)}.")


def _share(endpoint: Endpoint, model: str, side: str, spec: TensorSpec, buffer: Buffer) -> Shared:
    """Check that a buffer suits a tensor, and return its memory."""
    shared = memory_of(buffer, endpoint)
    if shared.dtype != spec.dtype:
        raise InvalidDataError(
            f"{side} {spec.name!r} of {model!r} needs a buffer of {spec.dtype}, "
            f"got one of {buffer.dtype}."
        )
    if side == "output" and not buffer.writable:
        raise InvalidDataError(f"the buffer for output {spec.name!r} of {model!r} is read-only.")
    return shared


def _check_output(model: str, spec: TensorSpec, shared: Shared, taken: list[Shared]) -> None:
    if any(map(shared.overlaps, taken)):
        raise InvalidDataError(
            f"the buffer for output {spec.name!r} of {model!r} overlaps an input or another "
            "output of the same request. Give it a buffer of its own."
        )
    if shared.nbytes < (static_size(spec) or 0):
        raise InvalidDataError(
            f"output {spec.name!r} of {model!r} needs a buffer of shape {spec.shape}, "
            f"got one of {shared.shape}."
        )


def _as_array(model: str, spec: TensorSpec, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except Exception as error:  # other libraries' tensors raise what they like
        raise InvalidDataError(
            f"input {spec.name!r} of {model!r} needs an array of {spec.dtype}, "
            f"got a {type(value).__name__} that is none: {error}"
        ) from None
    if array.ndim > MAX_RANK:
        raise InvalidDataError(
            f"input {spec.name!r} of {model!r} has {array.ndim} axes; the limit is {MAX_RANK}."
        )
    if array.dtype != spec.dtype:
        if not array.size:
            return np.empty(array.shape, spec.dtype)
        _check_cast(model, spec, array, value)
    return array


def _check_cast(model: str, spec: TensorSpec, array: Array, value: Any) -> None:
    """Floats may be cast to floats, and integers to integers if their values fit."""
    needs = f"input {spec.name!r} of {model!r} needs {spec.dtype}"
    family = _FAMILY.get(array.dtype.kind)
    if family is None:
        got = array.dtype if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
        raise InvalidDataError(f"{needs}, got {got}, which does not hold numbers of such a type.")
    if family != _FAMILY[spec.dtype.kind]:
        raise InvalidDataError(
            f"{needs}, got {array.dtype}. Convert it with array.astype({spec.dtype.name!r}), "
            "scaled as the model expects."
        )
    if array.size <= PIECE_ELEMENTS:
        check_range(model, spec, array)


def check_range(model: str, spec: TensorSpec, array: Array) -> None:
    """Refuse integers that do not fit the input's type."""
    if spec.dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, spec.dtype):
        low, high, limits = int(array.min()), int(array.max()), np.iinfo(spec.dtype)
        if low < limits.min or high > limits.max:
            raise InvalidDataError(
                f"input {spec.name!r} of {model!r} needs {spec.dtype}, "
                f"got {array.dtype} values from {low} to {high}, which do not fit."
            )


def check_array(model: str, spec: TensorSpec, array: Array) -> None:
    """Raise what a request would raise for this array as that input."""
    check_shape(model, spec, _as_array(model, spec, array).shape)
    check_range(model, spec, array)
