"""``trilane run``."""

from __future__ import annotations

import argparse
import os
import zipfile
from typing import Any

import numpy as np

from trilane.cli.inputs import random_inputs, read_inputs
from trilane.cli.tables import print_json, print_table
from trilane.cli.text import note
from trilane.clients.blocking import Client, connect, embedded
from trilane.clients.result import Result
from trilane.runtime.errors import InvalidArgumentError, UnavailableError
from trilane.runtime.tensors import Array


def main(arguments: argparse.Namespace) -> int:
    with _connect_or_embed(arguments.address, arguments.priority) as client:
        model = client.load(
            arguments.model, device=arguments.device, timeout_ms=arguments.timeout_ms
        )
        if arguments.input:
            inputs = read_inputs(model.inputs, arguments.input)
        else:
            inputs = random_inputs(model.inputs)
            note("No --input was given, so the inputs are random.")
        result = model.run(inputs)
    if arguments.output is not None:
        _save(result, arguments.output)
    _report(result, model.device, arguments.json)
    return 0


def _connect_or_embed(address: str | None, priority: str) -> Client:
    """A daemon that was asked for by its address is never replaced by another."""
    try:
        return connect(address, name="trilane run", priority=priority)
    except UnavailableError:
        if address is not None:
            raise
    note("No daemon is up, so this run has an embedded one.")
    return embedded(name="trilane run", priority=priority, cores=1)


def _save(result: Result, path: str) -> None:
    """Not ``numpy.savez``, which changes the file's name and cannot save an output named "file"."""
    try:
        with zipfile.ZipFile(os.path.expanduser(path), "w") as archive:
            for name, array in result.as_dict().items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path!r}: {error.strerror}.") from None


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
