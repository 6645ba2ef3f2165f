"""Makes a model's variables hidden inputs and outputs, so that a session can carry them.

The model is translated several times. The first translations start from the initial values, as a
request without state does. The later ones take each variable that a run assigns as an input, and
loosen its shape until that also fits what the run leaves in it.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from trilane.runtime.errors import NotSupportedError, TrilaneError
from trilane.runtime.protocol.records import MAX_TENSORS, StatePairs, Variables
from trilane.runtime.tensors import Array, Signature, TensorSpec, to_variable, zeros_of
from trilane.workers.compute import passes
from trilane.workers.compute.builder.graph import InternalGraph
from trilane.workers.compute.executor.runner import Runner
from trilane.workers.compute.importers.from_tflite.ports import Names
from trilane.workers.compute.importers.from_tflite.scope import Handle, Scope
from trilane.workers.compute.ir.graph import IrGraph, Value
from trilane.workers.compute.ir.lower import lower, signature_of

_MAX_TRANSLATIONS = 8
_MAX_INITIALISER_S = 10
_CHAINED = "too many of them in a row decide the next one's shape, or whether it is used."

Specs: TypeAlias = Mapping[Handle, TensorSpec]


class Translation(NamedTuple):
    """A model with only its declared inputs and outputs, and what became of its variables."""

    ir: IrGraph
    graph: InternalGraph
    scope: Scope

    def value(self, tensor: object) -> Value:
        return self.graph.recorder.ir_tensor(tensor).stored


Translate: TypeAlias = Callable[[Specs, Specs], Translation]
"""Translates the model, given the ``blank`` and the ``hidden`` variables of its ``Scope``."""


def with_state(translate: Translate, pairs: StatePairs) -> IrGraph:
    """Translate a model. If its variables cannot be carried, it still serves single requests."""
    plain = _complete(translate)
    if not plain.scope.current and not pairs:
        return plain.ir
    try:
        return _carrying(translate, plain, pairs)
    except TrilaneError as error:
        return replace(plain.ir, variables=Variables(obstacle=str(error)))


def _complete(translate: Translate) -> Translation:
    blank: Specs = {}
    for _ in range(_MAX_TRANSLATIONS):
        if (plain := translate(blank, {})).scope.is_complete:
            return plain
        blank = plain.scope.blank
    raise NotSupportedError(f"the core does not support variables where {_CHAINED}")


def _carrying(translate: Translate, plain: Translation, pairs: StatePairs) -> IrGraph:
    declared = signature_of(passes.refine_shapes(plain.ir))
    names = Names(x for side in declared for spec in side for x in (spec.name, *spec.aliases))
    latest, specs, initial = plain, dict[Handle, TensorSpec](), dict[Handle, Array]()
    for _ in range(_MAX_TRANSLATIONS):
        scope = latest.scope
        if scope.tangled:
            raise NotSupportedError(f"CALL_ONCE uses {scope.tangled.name!r} after the run has.")
        found = [handle for handle in scope.assigned if handle not in specs]
        if len(specs) + len(found) + max(map(len, declared)) > MAX_TENSORS:
            raise NotSupportedError(f"with them it has over {MAX_TENSORS} inputs or outputs.")
        initial |= _initial_values(latest, found)
        for handle in found:
            array, final = initial[handle], scope.current.get(handle)
            quant = final.quant if final and final.dtype == array.dtype else None
            specs[handle] = TensorSpec(
                names.add(_name(handle)), array.shape, array.dtype, None, quant
            )
        given, specs = specs, _loosened(specs, latest)
        if not found and specs == given and scope.is_complete:
            break
        latest = translate(scope.blank, specs)
    else:
        raise NotSupportedError(_CHAINED)
    hidden = tuple(to_variable(spec, initial[handle]) for handle, spec in specs.items())
    constants = tuple(_name(handle) for handle in scope.current if handle not in specs)
    inputs = {spec.name: latest.value(scope.inputs[handle]) for handle, spec in specs.items()}
    return replace(
        latest.ir,
        inputs=latest.ir.inputs | inputs,
        outputs=latest.ir.outputs + _finals(specs, latest),
        signature=Signature(*((*side, *specs.values()) for side in declared)),
        variables=Variables(hidden, pairs, constants),
    )


def _name(handle: Handle) -> str:
    name = "/".join(filter(None, [handle.container, handle.name]))
    return name if name and name.isprintable() else "variable"


def _finals(specs: Specs, translation: Translation) -> list[tuple[str, Value]]:
    current = translation.scope.current
    return [(x.name, translation.value(current[h])) for h, x in specs.items() if current.get(h)]


def _loosened(specs: Specs, translation: Translation) -> dict[Handle, TensorSpec]:
    """Make each size dynamic in which a variable's final value may differ from its first."""
    graph = replace(translation.ir, outputs=_finals(specs, translation))
    finals, loosened = dict(passes.refine_shapes(graph).outputs), dict(specs)
    for handle, spec in specs.items():
        if (final := finals.get(spec.name)) is None:
            continue
        if final.dtype != spec.dtype:
            raise NotSupportedError(f"{spec.name!r} changes from {spec.dtype} to {final.dtype}.")
        shape = None
        if spec.shape is not None and final.shape is not None and len(spec.shape) == final.rank:
            shape = tuple(
                a if a == b else None for a, b in zip(spec.shape, final.shape, strict=True)
            )
        loosened[handle] = replace(spec, shape=shape)
    return loosened


def _initial_values(translation: Translation, handles: Iterable[Handle]) -> dict[Handle, Array]:
    """Compute what the initialisers assign, which takes no input."""
    scope, arrays, computed = translation.scope, {}, {}
    for handle in handles:
        if handle in scope.blank and scope.initial.get(handle) is scope.zeros.get(handle):
            arrays[handle] = zeros_of(scope.blank[handle])
        else:
            computed[handle] = translation.value(scope.initial[handle])
    deadline = time.process_time() + _MAX_INITIALISER_S

    def checkpoint() -> None:
        if time.process_time() > deadline:
            raise NotSupportedError(f"CALL_ONCE takes over {_MAX_INITIALISER_S} s.")

    runner = Runner(lower(IrGraph({}, [(h.name, value) for h, value in computed.items()])))
    try:
        values = [array.copy() for array in runner.run([], checkpoint)]
    finally:
        runner.close()
    return arrays | dict(zip(computed, values, strict=True))
