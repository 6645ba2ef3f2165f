"""``trilane run``: run a model once, and summarise or save its outputs."""

from __future__ import annotations

import argparse
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from trilane.cli.connecting import one_request
from trilane.cli.files import write_atomically
from trilane.cli.render.tables import print_json, print_table
from trilane.clients.result import Result
from trilane.runtime.errors import NotSupportedError
from trilane.runtime.strings import element_of
from trilane.runtime.tensors import Array, TensorSpec

_SHOWN_ITEMS, _SHOWN_CHARS = 5, 200


def main(arguments: argparse.Namespace) -> int:
    with one_request(arguments) as (model, inputs):
        result = model.run(*inputs)
    if arguments.output is not None:
        _save(result, arguments.output)
    _report(result, model.outputs, model.device, arguments.json)
    return 0


def _save(result: Result, path: str) -> None:
    """Write the outputs as an .npz file.

    ``numpy.savez`` would change the file's name, and cannot save an output named "file".
    """
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in result.as_dict().items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _without_objects(name, array))


def _without_objects(name: str, array: Array) -> Array:
    """Give strings one of numpy's own types, since a file of objects would be a pickle."""
    if array.dtype.kind != "O":
        return array
    fixed = array.astype(element_of(array))
    if fixed.tolist() != array.tolist():
        raise NotSupportedError(
            f"output {name!r} has an item that ends in NUL, which an .npz file cannot hold. "
            "Run the model from Python instead."
        )
    return fixed


def _describe(name: str, array: Array, spec: TensorSpec | None) -> dict[str, Any]:
    if element := spec.element if spec else element_of(array):
        figures = dict.fromkeys(("min", "max", "argmax", "not_finite"))
        first = [_as_text(item[:_SHOWN_CHARS]) for item in array.flat[:_SHOWN_ITEMS]]
        about = {"name": name, "dtype": element.__name__, "shape": list(array.shape)}
        return about | figures | {"first": first}
    values = np.abs(array) if array.dtype.kind == "c" else array
    finite = values[np.isfinite(values)]
    return {
        "name": name,
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        "min": finite.min().item() if finite.size else None,
        "max": finite.max().item() if finite.size else None,
        "argmax": int(values.argmax()) if array.size else None,
        "not_finite": array.size - finite.size,
    }


def _as_text(item: str | bytes) -> str:
    return item if isinstance(item, str) else item.decode(errors="backslashreplace")


def _report(result: Result, specs: Sequence[TensorSpec], device: str, as_json: bool) -> None:
    declared = {spec.name: spec for spec in specs}
    outputs = [_describe(name, x, declared.get(name)) for name, x in result.as_dict().items()]
    if as_json:
        times = {"run_ms": result.run_ms, "queue_ms": result.queue_ms, "total_ms": result.total_ms}
        print_json({"device": device, "outputs": outputs, **times})
        return
    headers = list({header: None for output in outputs for header in output})
    cells = ([output.get(header) for header in headers] for output in outputs)
    rows = ([f"{v:.6g}" if isinstance(v, float) else v for v in row] for row in cells)
    print_table(headers, rows, labels=3)
    print(f"{result.total_ms:.2f} ms in all, {result.run_ms:.2f} ms running on {device}")
