"""Which of a model's tensors are a session's state, and what they start as."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trilane.clients.models.view import ModelView
from trilane.clients.requests.values import as_input, check_range
from trilane.runtime.errors import InvalidArgumentError, InvalidDataError
from trilane.runtime.tensors import (
    Array,
    TensorSpec,
    as_checked,
    selectors,
    static_size,
    type_name,
)

StateNames: TypeAlias = Mapping[str, str] | None
"""For each output that is state, the input that it becomes in the next step."""
Initial: TypeAlias = Mapping[str, Any] | None


class StateTensor(NamedTuple):
    """One tensor of the state. ``spec`` is its input's, and the other two are indices."""

    output: int
    input: int
    spec: TensorSpec
    initial: Array | None
    """Its first value, where ``None`` stands for zeros in the spec's shape."""


def choose_state(model: ModelView, state: StateNames, initial: Initial) -> list[StateTensor]:
    """Check the arguments of ``model.session``, and return the state in the order of the inputs."""
    if model.is_bare:
        raise InvalidArgumentError(
            f"{model.name!r} declares no tensors, so none can be named as its state. "
            "Have its factory return a trilane.backend.Function."
        )
    pairs = _pairs_of(model, state)
    values = _initial_values(model, pairs, initial)
    return [
        StateTensor(pairs[index], index, model.inputs[index], values.get(index))
        for index in sorted(pairs)
    ]


def _pairs_of(model: ModelView, state: StateNames) -> dict[int, int]:
    """Return the index of each state's output, by that of its input."""
    if not isinstance(state, Mapping) or not state:
        raise InvalidArgumentError(
            f"state must map outputs of {model.name!r} to the inputs that they become, as in "
            f"state={{'h_out': 'h_in'}}, got {state!r:.200}. Its outputs are "
            f"{_names(model.outputs)}, and its inputs {_names(model.inputs)}."
        )
    outputs = _indices(model, "state", "output", list(state.keys()))
    inputs = _indices(model, "state", "input", list(state.values()))
    for output, index in zip(outputs, inputs, strict=True):
        given, taken = model.outputs[output], model.inputs[index]
        if why := _why_unfit(*(as_checked(x, model.device) for x in (given, taken))):
            raise InvalidDataError(
                f"output {given.name!r} of {model.name!r} cannot be the next {taken.name!r}: {why}"
            )
    return dict(zip(inputs, outputs, strict=True))


def _why_unfit(given: TensorSpec, taken: TensorSpec) -> str | None:
    """Say why no value of an output could be passed to an input as it is."""
    if given.element or taken.element:
        return "state holds only numbers, and no text or bytes."
    alike = "Make them alike with input_info or output_info."
    if given.dtype != taken.dtype:
        return f"it is {type_name(given)}, and the input is {type_name(taken)}. {alike}"
    if given.quant and taken.quant and given.quant != taken.quant:
        return f"its quant is {tuple(given.quant)}, and the input's {tuple(taken.quant)}. {alike}"
    if given.layout and taken.layout and given.layout != taken.layout:
        return f"its layout is {given.layout}, and the input's {taken.layout}. {alike}"
    if given.shape is None or taken.shape is None:
        return None
    if len(given.shape) != len(taken.shape) or any(
        a != b and None not in (a, b) for a, b in zip(given.shape, taken.shape, strict=True)
    ):
        return f"it has shape {given.shape}, and the input needs {taken.shape}."
    return None


def _initial_values(
    model: ModelView, pairs: Mapping[int, int], initial: Initial
) -> dict[int, Array]:
    """Return private copies of the values in ``initial``, by the index of their input."""
    if not isinstance(initial, Mapping | None):
        raise InvalidArgumentError(
            f"initial must map the names of inputs to arrays, got a {type(initial).__name__}."
        )
    given, values = dict(initial or {}), {}
    indices = _indices(model, "initial", "input", list(given))
    for index, value in zip(indices, given.values(), strict=True):
        spec = model.inputs[index]
        if index not in pairs:
            raise InvalidDataError(
                f"initial names input {spec.name!r} of {model.name!r}, which is not state. "
                f"The state is {_names([model.inputs[i] for i in sorted(pairs)])}."
            )
        array = as_input(model.name, spec, value, model.device)
        check_range(model.name, spec, array)
        values[index] = np.array(array, spec.dtype, order="C")
    for spec in (model.inputs[index] for index in pairs if index not in values):
        if static_size(spec) is None:
            raise InvalidArgumentError(
                f"the state {spec.name!r} of {model.name!r} has the dynamic shape {spec.shape}, "
                f"so it needs a first value. Pass initial={{{spec.name!r}: array}}."
            )
    return values


def _indices(model: ModelView, option: str, side: str, names: Sequence[object]) -> list[int]:
    """Find the inputs or the outputs that have these names or aliases."""
    specs, others = (model.inputs, model.outputs)[:: 1 if side == "input" else -1]
    known = {**selectors(specs), **{spec.name: index for index, spec in enumerate(specs)}}
    indices: list[int] = []
    for name in names:
        if not isinstance(name, str) or name not in known:
            is_reversed = option == "state" and isinstance(name, str) and name in _names(others)
            raise InvalidDataError(
                f"{option} names the {side} {name!r:.200}, but the {side}s of {model.name!r} are "
                f"{_names(specs)}.{' It maps outputs to inputs.' if is_reversed else ''}"
            )
        if known[name] in indices:
            raise InvalidDataError(
                f"{option} names {side} {specs[known[name]].name!r} of {model.name!r} twice."
            )
        indices.append(known[name])
    return indices


def _names(specs: Sequence[TensorSpec]) -> list[str]:
    return [spec.name for spec in specs]
