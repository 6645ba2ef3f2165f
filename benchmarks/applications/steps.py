"""A session's step against a stateless tiny request, with little state and with much left alone."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import helper

import trilane
from benchmarks.support.harness import alternate, options, p50, print_report, yes_or_no
from tests.support import models
from tests.support.daemon import Daemon
from tests.support.models import X, tensor
from trilane.backend import Function

DEVICES = "core", "onnxruntime", "python"
TARGET = 1.2
STATELESS = "stateless"
CASES = {
    "16 bytes, changed": ("changed", 4),
    "16 bytes, left alone": ("small", 4),
    "16 MB, left alone": ("large", 2**22),
}
"""The name of each one's factory, and its floats of state."""


def _function(call: Callable[..., object], floats: int) -> Function:
    def specs(*names: str) -> list[trilane.TensorSpec]:
        return [trilane.TensorSpec(*each, "float32") for each in zip(names, ([4], [floats]))]  # noqa: B905

    return Function(call, specs("x", "state"), specs("y", "next"))


def changed() -> Function:
    return _function(lambda x, state: (y := x + state, y), 4)


def small() -> Function:
    return _function(lambda x, state: (x + 1, state), 4)


def large() -> Function:
    return _function(lambda x, state: (x + 1, state), 2**22)


def onnx_model(name: str, floats: int) -> bytes:
    """Return the same model as the factory of that name. Each has one addition."""
    addend, kept = ("state", "y") if name == "changed" else ("one", "state")
    return models.build(
        [
            helper.make_node("Add", ["x", addend], ["y"]),
            helper.make_node("Identity", [kept], ["next"]),
        ],
        [tensor("x", "f", [4]), tensor("state", "f", [floats])],
        [tensor("y", "f", [4]), tensor("next", "f", [floats])],
        **({} if name == "changed" else {"one": np.float32(1)}),
    )


def contenders(client: trilane.Client, device: str) -> dict[str, Callable[[], object]]:
    def load(name: str, source: bytes) -> trilane.Model:
        return client.model(name) if device == "python" else client.load(source, device=device)

    calls: dict[str, Callable[[], object]] = {STATELESS: partial(load("add", models.add()).run, X)}
    for case, (name, floats) in CASES.items():
        model = load(name, onnx_model(name, floats))
        session = model.session(state={"next": "state"}, initial={"state": np.ones(floats, "f")})
        calls[case] = partial(session.run, X)
    return calls


def main() -> None:
    arguments = options(__doc__, rounds=100, calls=50)
    factories = [f"{name}=benchmarks.applications.steps:{name}" for name, _ in CASES.values()]
    factories.append("add=tests.support.python_models:add")
    rows = []
    with Daemon(model=factories, import_path=".") as daemon:
        for device in DEVICES:
            with daemon.connect() as client:
                calls = contenders(client, device)
                alternate(calls, 2, arguments.calls)
                daemon.settled()
                times = alternate(calls, arguments.rounds, arguments.calls)
            base = p50(times[STATELESS])
            for case in CASES:
                step = p50(times[case])
                figures = f"{base * 1000:.0f}", f"{step * 1000:.0f}", f"{step / base:.2f}x"
                rows.append([device, case, *figures, yes_or_no(step <= TARGET * base)])
    headers = ["Device", "State", "Stateless p50 µs", "Step p50 µs", "Ratio", f"Within {TARGET}x"]
    print_report(headers, rows)


if __name__ == "__main__":
    main()
