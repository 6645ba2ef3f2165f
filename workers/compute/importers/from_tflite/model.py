"""Reads a TFLite file into an ``IrGraph``, or reports all that the core lacks for it."""

from __future__ import annotations

import dataclasses
from functools import partial

from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.builder.graph import InternalGraph
from trilane.workers.compute.builder.tensor import Tensor
from trilane.workers.compute.importers.from_tflite.file import File
from trilane.workers.compute.importers.from_tflite.node import TRANSLATORS, Context, quant_of
from trilane.workers.compute.importers.from_tflite.operators import (  # noqa: F401
    arithmetic,
    control,
    detection,
    indexing,
    layers,
    mediapipe,
    movement,
    recurrent,
)
from trilane.workers.compute.importers.from_tflite.parser import parse
from trilane.workers.compute.importers.from_tflite.ports import ports_of, state_pairs
from trilane.workers.compute.importers.from_tflite.scope import Scope
from trilane.workers.compute.importers.from_tflite.state import Specs, Translation, with_state
from trilane.workers.compute.importers.from_tflite.walk import Made, Walk
from trilane.workers.compute.importers.from_tflite.weights import Weights, dtype_of
from trilane.workers.compute.ir.graph import IrGraph


def supported_operators() -> set[str]:
    """Name the operators that have translators, the custom ones by their bare names."""
    return {name.removeprefix("custom operator ").strip("'") for name in TRANSLATORS}


def import_model(data: memoryview, max_nesting: int) -> IrGraph:
    """Read the first subgraph, which is what LiteRT's interpreter runs."""
    file = parse(data, max_nesting)
    return with_state(partial(_translate, file, Weights(file.size)), state_pairs(file))


def _translate(file: File, weights: Weights, blank: Specs, hidden: Specs) -> Translation:
    main, graph, (inputs, outputs) = file.main, InternalGraph(), ports_of(file)
    walk = Walk(file, weights, graph, Scope(graph, blank, hidden))
    blame = walk.refusals.blame
    made: Made = {}
    for index, name, _ in inputs:
        graph.recorder.source, made[index], tensor = name, None, main.tensors[index]
        with blame("input", name):
            shape = [None if size == -1 else size for size in tensor.signature]
            made[index] = graph.input(name, shape, dtype_of(tensor), quant=quant_of(tensor))
    walk.run(main, made, Context())
    for index, name, _ in outputs:
        graph.recorder.source = name
        with blame("output", name):
            if isinstance(result := walk.find(main, made, index), Tensor):
                graph.output(name, result)
            elif result:
                raise NotSupportedError(f"type {main.tensors[index].type}")
    walk.refusals.raise_any()
    ir = dataclasses.replace(
        graph.recorder.ir_graph(),
        input_aliases={port.name: port.aliases for port in inputs},
        output_aliases={port.name: port.aliases for port in outputs},
    )
    return Translation(ir, graph, walk.variables)
