"""Checking a request's tensors against the model, before anything is sent."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from trilane.clients.buffer import Buffer, memory_of
from trilane.clients.memory.segments import Shared
from trilane.clients.models.view import ModelView
from trilane.clients.requests.values import as_input, view
from trilane.runtime.errors import InvalidArgumentError, InvalidDataError
from trilane.runtime.protocol.records import MAX_TENSORS
from trilane.runtime.strings import element_of
from trilane.runtime.tensors import (
    DTYPES,
    Array,
    TensorSpec,
    as_checked,
    check_shape,
    fits,
    selectors,
    static_size,
    undeclared,
)

Out: TypeAlias = Sequence[Buffer | None] | None

Buffers: TypeAlias = Sequence[Buffer] | Mapping[str, Buffer] | Buffer


def bind_inputs(
    model: ModelView, specs: Sequence[TensorSpec], given: Sequence[Any]
) -> list[Array | Shared]:
    """Check the inputs, and return an array or a buffer's memory for each, in the model's order.

    The model's own ``specs`` allow whatever shapes its device takes, and any others only their own.
    """
    given = _by_position(model, specs, given)
    if len(given) != len(specs):
        why = _why_no_override(model.notes.defaults) if len(given) > len(specs) else ""
        raise InvalidDataError(
            f"{model.name!r} takes {_count(specs, 'input')}, got {len(given)}. "
            f"Pass them as separate arguments, or as one mapping by name.{why}"
        )
    bound: list[Array | Shared] = []
    device = model.device if specs is model.inputs else ""
    for index, spec in enumerate(specs):
        value = given[index]
        if type(value) is np.ndarray and value.dtype is spec.dtype and _fits(spec, value):
            bound.append(value)
        elif isinstance(value, Buffer):
            bound.append(shared := _share(model, "input", spec, value))
            check_shape(model.name, as_checked(spec, device), shared.shape)
        else:
            bound.append(as_input(model.name, spec, value, device))
    return bound


def _by_position(
    model: ModelView, specs: Sequence[TensorSpec], given: Sequence[Any]
) -> Sequence[Any]:
    if len(given) == 1 and type(given[0]) is not np.ndarray and isinstance(given[0], Mapping):
        return in_order(model.name, specs, given[0], defaults=model.notes.defaults)
    return given


def least_ranks(model: ModelView, given: Sequence[Any]) -> list[int]:
    """Return the fewest axes that each output should have, for inputs that have been checked.

    The compute core drops the axes of one element that is given for a scalar. In onnxruntime they
    reach each output that the scalar is broadcast to.
    """
    values, scalars = _by_position(model, model.inputs, given), model.notes.broadcasts
    ranks = {
        spec.name: view(value).ndim
        for spec, value in zip(model.inputs, values, strict=True)
        if spec.shape == () and not isinstance(value, Buffer)
    }
    return [max([0, *(ranks.get(x, 0) for x in scalars.get(y, ()))]) for y in model.output_names]


def _fits(spec: TensorSpec, array: Array) -> bool:
    """Whether an array of the input's own type can be sent as it is."""
    if spec.shape is None or spec.element:
        return False
    return array.shape == spec.shape or fits(spec.shape, array.shape)


def bind_out(
    model: ModelView, specs: Sequence[TensorSpec], out: Out, inputs: Sequence[Array | Shared]
) -> list[Shared | None]:
    """Check ``out``, and return a buffer's memory, or ``None``, for each output."""
    if not isinstance(out, Sequence) or not all(isinstance(b, Buffer | None) for b in out):
        raise InvalidArgumentError(
            "out must be a list with a Buffer from client.buffer, or None, for each output."
        )
    if len(out) != len(specs):
        raise InvalidDataError(
            f"{model.name!r} gives {_count(specs, 'output')}, but out has {len(out)}."
        )
    taken = [tensor for tensor in inputs if isinstance(tensor, Shared)]
    bound: list[Shared | None] = []
    for spec, buffer in zip(specs, out, strict=True):
        shared = None if buffer is None else _share(model, "output", spec, buffer)
        if shared is not None:
            _check_output(model.name, spec, shared, taken)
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
    if any(isinstance(value, str) for value in given):  # It is more often a file's name.
        raise InvalidDataError(
            f"{model!r} declares no inputs, so pass text as a list or an array, not as a str."
        )
    return [undeclared("input", index, _type_of(value)) for index, value in enumerate(given)]


def _type_of(value: Any) -> DTypeLike:
    """Return the type in which a value is sent. If it has none, binding it says what is wrong."""
    with contextlib.suppress(Exception):
        if element := element_of(value):
            return element
        array = value if isinstance(value, Buffer) else view(value)
        return element_of(array) or DTYPES[array.dtype.name]
    return DTYPES["float32"]


def describe_out(out: Out) -> list[TensorSpec]:
    """Make up the output specs of a model that declares no tensors, from the buffers in ``out``."""
    buffers = out if isinstance(out, Sequence) else ()
    dtypes = (b.dtype if isinstance(b, Buffer) else DTYPES["float32"] for b in buffers)
    return [undeclared("output", *item) for item in enumerate(dtypes)]


def _count(specs: Sequence[TensorSpec], noun: str) -> str:
    names = ", ".join(" or ".join(map(repr, (spec.name, *spec.aliases))) for spec in specs)
    return f"{len(specs)} {noun}{'' if len(specs) == 1 else 's'} ({names})"


def in_order(
    model: str,
    specs: Sequence[TensorSpec],
    given: Mapping[Any, Any],
    side: str = "input",
    defaults: Sequence[str] = (),
) -> list[Any]:
    """Return a mapping's values in the model's order. Its keys are the tensors' names or aliases.

    Any other key is ignored if its value is ``None``, as onnxruntime does.
    """
    names = [spec.name for spec in specs]
    if given.keys() == set(names):
        return [given[name] for name in names]
    aliases = selectors(specs)
    keys = [[name] if name in given else [] for name in names]
    for alias in aliases.keys() & given.keys():
        keys[aliases[alias]].append(alias)
    known = {*names, *aliases}
    others = [key for key, value in given.items() if key not in known and value is not None]
    problems = [f"{name!r} is missing" for name, its in zip(names, keys, strict=True) if not its]
    problems += [f"{sorted(its)} are one tensor" for its in keys if len(its) > 1]
    problems += [f"{k!r} {'has a default' if k in defaults else 'is unknown'}" for k in others]
    if not problems:
        return [given[key] for (key,) in keys]
    why = _why_no_override([key for key in others if key in defaults])
    verb = "takes" if side == "input" else "gives"
    raise InvalidDataError(
        f"{model!r} {verb} {_count(specs, side)}, but {' and '.join(problems)}.{why}"
    )


def _why_no_override(defaults: Sequence[str]) -> str:
    if not defaults:
        return ""
    return (
        f" The default of an input such as {defaults[0]!r} cannot be overridden, since the model "
        "is compiled with it as a constant. Remove that initialiser from the file to pass it."
    )


def _share(model: ModelView, side: str, spec: TensorSpec, buffer: Buffer) -> Shared:
    """Check that a buffer suits a tensor, and return its memory."""
    shared = memory_of(buffer, model.endpoint)
    if shared.dtype == spec.dtype and (side == "input" or buffer.writable):
        return shared
    subject = f"{side} {spec.name!r} of {model.name!r}"
    if spec.element:
        raise InvalidDataError(
            f"{subject} has items of {spec.element.__name__}, and a buffer holds only numbers."
        )
    if shared.dtype != spec.dtype:
        raise InvalidDataError(
            f"{subject} needs a buffer of {spec.dtype}, got one of {buffer.dtype}."
        )
    raise InvalidDataError(f"the buffer for {subject} is read-only.")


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
