"""Reads a portable image back into a graph. A client may have made it, so all of it is checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from trilane.runtime.protocol.records import Variables
from trilane.runtime.tensors import (
    Signature,
    TensorSpec,
    fits,
    from_wire,
    initial_value,
    signature_from_wire,
    without_hidden,
)
from trilane.workers.compute import passes
from trilane.workers.compute.formats import image as images
from trilane.workers.compute.formats import version1
from trilane.workers.compute.ir.emitter import Emitter
from trilane.workers.compute.ir.graph import IrGraph, Value, constant
from trilane.workers.compute.ir.loops import check_loops
from trilane.workers.compute.limits import MAX_NODES
from trilane.workers.compute.ops.base import operator_from
from trilane.workers.compute.shapes import Dim, Unknown, check_limits, differ


def import_image(image: memoryview) -> IrGraph:
    """Read an image's graph, optimised as it would be if it came from the model's own file."""
    version, table = images.read_table(image, images.MAGIC)
    with images.reporting_damage():
        if len(table.steps) > MAX_NODES:
            raise ValueError(f"it has over {MAX_NODES:,} steps")
        inputs, outputs = signature_from_wire(*table.signature)
        given = _inputs(inputs, table.ties)
        slots = [*given, *map(constant, images.constants_of(table, image))]
        for attributes, reads, sources in table.steps:
            emitter = Emitter(sources)
            operands = [None if slot is None else slots[slot] for slot in reads]
            if version == 1:
                slots += version1.emit_step(emitter, attributes, operands)
            else:
                slots += emitter.emit_exactly(operator_from(attributes), operands)
        results = [
            (spec.name, slots[slot]) for spec, slot in zip(outputs, table.outputs, strict=True)
        ]
        for spec in outputs:
            check_limits(tuple(size or 0 for size in spec.shape or ()))
        named = dict(zip((spec.name for spec in inputs), given, strict=True))
        suited = map(_suits, outputs, (value for _, value in results))
        if len(named) < len(given) or not all(suited):
            raise ValueError("its signature does not suit its steps")
        if table.variables:
            _check_variables(table.variables, inputs, outputs)
        graph = IrGraph(named, results, variables=table.variables)
        check_loops(graph.nodes(), [value for _, value in results])
    graph = passes.optimise(graph) if version == 1 else graph
    return replace(graph, signature=Signature(inputs, outputs))


def _inputs(specs: Sequence[TensorSpec], ties: Sequence[tuple[int, Sequence[int]]]) -> list[Value]:
    """Make the input values. The dimensions that an image ties together share one ``Unknown``."""
    shapes: list[list[Dim] | None] = [
        None if spec.shape is None else [Unknown() if n is None else n for n in spec.shape]
        for spec in specs
    ]
    for axis, tied in ties:
        shared = Unknown()
        for shape in (shapes[index] or [] for index in tied):
            if not isinstance(shape[axis], Unknown):
                raise ValueError("it ties a size that is fixed")
            shape[axis] = shared
    for shape in filter(None, shapes):
        check_limits(tuple(shape))
    return [
        Value(spec.dtype, None if shape is None else tuple(shape))
        for spec, shape in zip(specs, shapes, strict=True)
    ]


def _check_variables(
    variables: Variables, inputs: tuple[TensorSpec, ...], outputs: tuple[TensorSpec, ...]
) -> None:
    specs = tuple(from_wire(variable.spec) for variable in variables.hidden)
    own, given = without_hidden(Signature(inputs, outputs), variables)
    if not specs == inputs[len(own) :] == outputs[len(given) :]:
        raise ValueError("its variables are not its last inputs and outputs")
    for spec, variable in zip(specs, variables.hidden, strict=True):
        check_limits(variable.shape)
        if not fits(spec.shape, initial_value(variable).shape):
            raise ValueError(f"the initial value of {spec.name!r} has the wrong shape")
    if any(given[output].dtype != own[index].dtype for output, index in variables.pairs):
        raise ValueError("it pairs tensors of different types")


def _suits(spec: TensorSpec, value: Value) -> bool:
    """Whether an output's declared type and shape agree with the inferred ones."""
    if spec.shape is None or value.shape is None:
        return spec.dtype == value.dtype
    alike = len(spec.shape) == len(value.shape) and not any(map(differ, spec.shape, value.shape))  # type: ignore[arg-type]
    return alike and spec.dtype == value.dtype
