"""``trilane run``: run a model once, and summarise or save its outputs."""

from __future__ import annotations

import argparse
import zipfile
from typing import Any

import numpy as np

from trilane.cli.connecting import one_request
from trilane.cli.files import write_atomically
from trilane.cli.render.tables import print_json, print_table
from trilane.clients.result import Result
from trilane.runtime.tensors import Array


def main(arguments: argparse.Namespace) -> int:
    with one_request(arguments) as (model, inputs):
        result = model.run(*inputs)
    if arguments.output is not None:
        _save(result, arguments.output)
    _report(result, model.device, arguments.json)
    return 0


def _save(result: Result, path: str) -> None:
    """Write the outputs as an .npz file.

    ``numpy.savez`` would change the file's name, and cannot save an output named "file".
    """
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in result.as_dict().items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


def _describe(name: str, array: Array) -> dict[str, Any]:
    finite = array[np.isfinite(array)]
    return {
        "name": name,
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        "min": finite.min().item() if finite.size else None,
        "max": finite.max().item() if finite.size else None,
        "argmax": int(array.argmax()) if array.size else None,
        "not_finite": array.size - finite.size,
    }


def _report(result: Result, device: str, as_json: bool) -> None:
    outputs = [_describe(name, array) for name, array in result.as_dict().items()]
    if as_json:
        times = {"run_ms": result.run_ms, "queue_ms": result.queue_ms, "total_ms": result.total_ms}
        print_json({"device": device, "outputs": outputs, **times})
        return
    rows = ([f"{v:.6g}" if isinstance(v, float) else v for v in o.values()] for o in outputs)
    print_table(list(outputs[0]), rows, labels=3)
    print(f"{result.total_ms:.2f} ms in all, {result.run_ms:.2f} ms running on {device}")
