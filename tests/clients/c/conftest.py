import contextlib
import os
from pathlib import Path

import onnx
import pytest

from tests.support import c_programs, models

CASES = Path(__file__).with_name("cases")


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    """Every case, under AddressSanitizer and UBSan."""
    sources, output = sorted(CASES.glob("*.c")), tmp_path_factory.mktemp("c") / "cases"
    flags = ["-std=c99", "-pthread", *c_programs.SANITIZED]
    return c_programs.build("cc", *flags, *sources, output=output)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The cases' working folder, with their models."""
    folder = tmp_path_factory.mktemp("c-models")
    makers = {"add": models.add, "work": models.work, "repeat": models.repeat}
    for name, make in (makers | {"sums": models.sum_and_difference}).items():
        (folder / f"{name}.onnx").write_bytes(make())
    nodes = [
        onnx.helper.make_node("Add", ["a", "b"], ["sum"]),
        onnx.helper.make_node("Mul", ["sum", "factor"], ["product"]),
    ]
    a, b, *outputs = (models.tensor(name, "f", ["n"]) for name in ("a", "b", "sum", "product"))
    model = onnx.load_from_string(models.build(nodes, [a, b], outputs, factor=models.X[3:]))
    options = {"save_as_external_data": True, "location": "factor.bin", "size_threshold": 0}
    onnx.save(model, folder / "external.onnx", **options)
    return folder


@pytest.fixture
def start(program, folder):
    """Starts a case, for a daemon or whatever else has an ``address``."""
    with contextlib.ExitStack() as stack:

        def start(daemon, *arguments, program=program, cwd=folder, **variables):
            address = {"TRILANE_ADDRESS": daemon.address} if daemon else {}
            env = os.environ | address | variables
            return stack.enter_context(c_programs.running(program, *arguments, cwd=cwd, env=env))

        yield start


@pytest.fixture
def run(start):
    """Runs a case to its end, and gives its output."""
    return lambda *arguments, **options: c_programs.finish(start(*arguments, **options))
