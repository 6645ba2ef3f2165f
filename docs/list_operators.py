"""Prints docs/operators.md, from the registries."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Iterable

from trilane import Op
from trilane.workers.compute.builder.registry import DEFINITIONS, Definition
from trilane.workers.compute.importers.from_onnx import node as from_onnx
from trilane.workers.compute.importers.from_tflite import model as from_tflite

PAGE = """\
# Operators

Made by `python docs/list_operators.py > docs/operators.md`.
Some forms of these are [refused](core.md#what-is-refused).

## ONNX

{onnx}

## TFLite

{tflite}

## Graph

Each is a method of [`Graph`](graph.md), and in capitals a member of `Op`.

| `Op` | Method | Does |
|---|---|---|
{graph}"""


def listing(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(sorted(names)) + ".", 110)


def row(definition: Definition) -> str:
    _, *parameters = definition.signature.parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    about = " ".join((definition.function.__doc__ or "").split())
    about = about.replace("``", "`").replace("*", r"\*")
    return f"| {definition.number} | `{definition.name}{bare}` | {about} |"


if __name__ == "__main__":
    print(
        PAGE.format(
            onnx=listing(from_onnx.supported_operators()),
            tflite=listing(from_tflite.supported_operators()),
            graph="\n".join(row(DEFINITIONS[op.name.lower()]) for op in Op),
        )
    )
