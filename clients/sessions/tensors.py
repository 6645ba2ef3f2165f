"""Which of a model's tensors are a session's state, and what they start as."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trilane.clients.models.view import ModelView
from trilane.clients.requests.values import as_input, check_range
from trilane.runtime.errors import InvalidArgumentError, InvalidDataError, NotSupportedError
from trilane.runtime.protocol.records import Variables
from trilane.runtime.tensors import (
    Array,
    TensorSpec,
    as_checked,
    from_wire,
    initial_value,
    selectors,
    static_size,
    type_name,
    zeros_of,
)

StateNames: TypeAlias = Mapping[str, str] | None
"""For each output that is state, the input that it becomes in the next step."""
Initial: TypeAlias = Mapping[str, Any] | None

_RECOMPILE = " If an earlier release compiled it from a file with variables, compile that again."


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
    variables = _variables_of(model, state)
    specs = (*model.inputs, *(from_wire(variable.spec) for variable in variables.hidden))
    pairs = _pairs_of(model, {} if state is None else state, variables)
    values = {index: zeros_of(specs[index]) for _, index in variables.pairs if index in pairs}
    for number, variable in enumerate(variables.hidden):
        index = len(model.inputs) + number
        pairs[index], values[index] = len(model.outputs) + number, initial_value(variable)
    values |= _initial_values(model, specs, pairs, initial, variables)
    for spec in (specs[index] for index in pairs if index not in values):
        if static_size(spec) is None:
            raise InvalidArgumentError(
                f"the state {spec.name!r} of {model.name!r} has the dynamic shape {spec.shape}, "
                f"so it needs a first value. Pass initial={{{spec.name!r}: array}}."
            )
    return [StateTensor(pairs[i], i, specs[i], values.get(i)) for i in sorted(pairs)]


def _variables_of(model: ModelView, state: StateNames) -> Variables:
    """Return the state that the model's file defines. Refuse a session that would have none."""
    variables = model.notes.variables
    if variables and variables.obstacle:
        raise NotSupportedError(
            f"the device {model.device!r} cannot carry the variables of {model.name!r} from step "
            f"to step: {variables.obstacle}"
        )
    if not isinstance(state, Mapping | None) or not (state or variables):
        lack = "it has no TFLite variables, so " if state is None else ""
        raise InvalidArgumentError(
            f"{lack}state must map outputs of {model.name!r} to the inputs that they become, as in "
            f"state={{'h_out': 'h_in'}}, got {state!r:.200}. Its outputs are "
            f"{_names(model.outputs)}, and its inputs {_names(model.inputs)}."
            + (_RECOMPILE if lack and model.device == "core" else "")
        )
    return variables or Variables()


def _pairs_of(model: ModelView, state: Mapping[str, str], variables: Variables) -> dict[int, int]:
    """Return the index of each declared state's output, by that of its input."""
    outputs = _indices(model, "state", "output", model.outputs, list(state.keys()))
    inputs = _indices(model, "state", "input", model.inputs, list(state.values()))
    pairs = {i: output for output, i in variables.pairs if output not in outputs}
    pairs.update(zip(inputs, outputs, strict=True))
    for index, output in pairs.items():
        given, taken = model.outputs[output], model.inputs[index]
        if why := _why_unfit(*(as_checked(x, model.device) for x in (given, taken))):
            raise InvalidDataError(
                f"output {given.name!r} of {model.name!r} cannot be the next {taken.name!r}: {why}"
            )
    return pairs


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
    model: ModelView,
    specs: Sequence[TensorSpec],
    pairs: Mapping[int, int],
    initial: Initial,
    variables: Variables,
) -> dict[int, Array]:
    """Return private copies of the values in ``initial``, by the index of their input."""
    if not isinstance(initial, Mapping | None):
        raise InvalidArgumentError(
            f"initial must map the names of inputs to arrays, got a {type(initial).__name__}."
        )
    given, values = dict(initial or {}), {}
    if fixed := [
        name for name in given if name in variables.constants and name not in _names(specs)
    ]:
        raise InvalidDataError(
            f"initial names the variable {fixed[0]!r} of {model.name!r}, which no run assigns. "
            "It is compiled as a constant."
        )
    indices = _indices(model, "initial", "input", specs, list(given))
    for index, value in zip(indices, given.values(), strict=True):
        spec = specs[index]
        if index not in pairs:
            raise InvalidDataError(
                f"initial names input {spec.name!r} of {model.name!r}, which is not state. "
                f"The state is {_names([specs[i] for i in sorted(pairs)])}."
            )
        array = as_input(model.name, spec, value, model.device)
        check_range(model.name, spec, array)
        values[index] = np.array(array, spec.dtype, order="C")
    return values


def _indices(
    model: ModelView, option: str, side: str, specs: Sequence[TensorSpec], names: Sequence[object]
) -> list[int]:
    """Find the inputs or the outputs that have these names or aliases."""
    others = model.outputs if side == "input" else model.inputs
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
