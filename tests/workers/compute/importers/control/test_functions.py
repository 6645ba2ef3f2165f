"""A file's own functions, and operators that are defined as functions."""

import numpy as np
import pytest

from tests.workers.compute.importers.control.models import FUNCTIONS, parsed
from tests.workers.compute.models import Core, assert_close, check, noise
from trilane.runtime.errors import (
    InvalidModelError,
    NotSupportedError,
)
from trilane.workers.compute.importers.refusals import UnsupportedNodesError


@pytest.mark.parametrize("truth", [True, False])
def test_functions_pass_on_attributes_defaults_and_absent_inputs(truth):
    x, top = noise(4, 3), np.array(0.1, np.float32)

    def inner(x, alpha, top):
        return np.where(x > 0, x, np.float32(alpha) * x) if truth else np.minimum(x, top)

    y = inner(x, 0.5, top)
    z = inner(inner(y, 0.01, top), 0.25, np.inf)
    w = inner(inner(z, 3, np.inf), 0.01, np.inf)
    assert_close(Core(FUNCTIONS).run(x, top, np.array(truth)), [y, z, w])


def test_a_functions_body_is_fused_like_any_other_nodes():
    model = parsed("""
        main (float[n, 2] x) => (float[?, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
            y = own.Dense (x, w)
        }
        FUNCTION Dense (x, w) => (y) { product = MatMul (x, w)  y = Relu (product) }""")
    assert check(model, noise(5, 2)).operators() == ["Linear"]


def test_a_refusal_within_a_function_names_both_nodes():
    model = parsed("""
        main (float[2] x) => (float[2] y) { [call] y = own.F (x) }
        FUNCTION F (x) => (y) { [odd] y = ai.onnx.ml.Binarizer (x) }""")
    with pytest.raises(UnsupportedNodesError, match=r"Binarizer.*node 'call/odd'") as caught:
        Core(model)
    assert list(caught.value.reasons) == ["call"]


def chain(length, calls, last):
    body = " ".join(f"y{i + 1} = own.NEXT (y{i})" for i in range(calls))
    functions = [
        f"FUNCTION F{n} (y0) => (y{calls}) {{ {body} }}".replace("NEXT", f"F{n + 1}")
        for n in range(length)
    ]
    end = f"FUNCTION F{length} (x) => (y) {{ y = {last} (x) }}"
    return parsed("main (float[2] x) => (float[2] y) { y = own.F0 (x) }" + "".join(functions) + end)


@pytest.mark.parametrize(
    ("model", "error", "words"),
    [
        (chain(2, 1, "own.F1"), InvalidModelError, "function 'F1' calls itself"),
        (chain(40, 2, "Relu"), NotSupportedError, "limit is 100,000"),
        (chain(2000, 1, "Relu"), NotSupportedError, "64 deep"),
    ],
    ids=["recursive", "exponential", "deep"],
)
def test_functions_without_bounds_are_refused(model, error, words):
    with pytest.raises(error, match=words):
        Core(model)


@pytest.mark.parametrize(
    "node",
    [
        "ReduceL1 <axes = [1]>",
        "ReduceSumSquare <keepdims = 0>",
        "Selu <gamma = 2.0>",
        "Softsign",
        "Shrink",
    ],
)
def test_an_operator_that_is_older_than_its_function(node):
    check(parsed(f"main (float[n, 3] x) => (y) {{ y = {node} (x) }}", opset=11), noise(2, 3))
