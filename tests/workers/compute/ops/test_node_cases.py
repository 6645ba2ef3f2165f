"""The onnx package's own operator cases: each one passes or is refused, and none is wrong."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

from tests.support.real_models import LIGHT
from tests.workers.compute.models import Core
from trilane.runtime.errors import NotSupportedError
from trilane.workers.compute.importers.from_onnx.node import supported_operators
from trilane.workers.compute.ops.base import ALL_TYPES

FEWEST_PASSES = 1333
"""Of the 1,383 cases that are not function bodies, and take and give tensors of numpy's types."""
TESTED_ELSEWHERE = {
    *("Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "MaxRoiPool", "Optional"),
    *("ConcatFromSequence", "SplitToSequence", "SimplifiedLayerNormalization"),
    *(f"Sequence{x}" for x in ("At", "Construct", "Empty", "Erase", "Insert", "Length")),
}
"""The package has no case of these operators that takes and gives only tensors."""


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def as_array(value):
    return numpy_helper.to_array(value) if hasattr(value, "raw_data") else np.asarray(value)


def with_constant_operands(case):
    """All inputs but the first as initialisers, which is what sets the compiler to work."""
    model = type(case.model)()
    model.CopyFrom(case.model)
    for info, value in list(zip(model.graph.input, case.data_sets[0][0], strict=True))[1:]:
        model.graph.initializer.append(numpy_helper.from_array(as_array(value), info.name))
    return model


def is_plain(case):
    plain = {onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in ALL_TYPES}
    edges = *case.model.graph.input, *case.model.graph.output
    return all(info.type.tensor_type.elem_type in plain for info in edges)


def check_case(case, core):
    inputs, expected = case.data_sets[0]
    if re.match("test_logsoftmax_small_log_probability_(?!float16).*_expanded", case.name):
        # These expect log(1 + tiny) to be exact, as LogSoftmax can make it, but Log cannot.
        expected = ReferenceEvaluator(case.model).run(None, {"x": inputs[0]})
    results = core.run(*map(as_array, inputs[: len(core.signature.inputs)]))
    for result, wanted in zip(results, map(as_array, expected), strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        if case.name.startswith("test_bernoulli"):  # These expect one generator's very numbers.
            assert set(result.flat) <= {0, 1}
        elif wanted.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, rtol=case.rtol, atol=case.atol)
        else:
            np.testing.assert_array_equal(result, wanted)


@pytest.mark.timeout(600)
def test_every_case_passes_or_is_refused(cases):
    passed, wrong = [], {}
    for case in cases:
        try:
            check_case(case, Core(case.model.SerializeToString()))
            check_case(case, Core(with_constant_operands(case).SerializeToString()))
            passed.append(case)
        except NotSupportedError as error:
            if not re.search(r"\((node|input|output|tensor) '|opset \d", str(error)):
                wrong[case.name] = f"The refusal names nothing: {error}"
        except Exception as error:
            wrong[case.name] = repr(error)[:300]
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())
    assert sum("_expanded" not in case.name and is_plain(case) for case in passed) >= FEWEST_PASSES
    standard = {name for name in supported_operators() if "." not in name}
    tested = {node.op_type for case in passed for node in case.model.graph.node}
    assert standard - tested <= TESTED_ELSEWHERE


@pytest.mark.parametrize("path", sorted(LIGHT.glob("*.onnx")), ids=lambda path: path.stem)
def test_light_model(path):
    """With the input that the onnx package's own runner makes up.

    The stored outputs are the softmax of equal logits as large as 1e31, so they hold only if every
    class is summed in the same order.
    """
    core = Core(path.read_bytes())
    (spec,) = core.signature.inputs
    size = np.prod(spec.shape)
    (result,) = core.run((np.arange(size).reshape(spec.shape) / size).astype(np.float32))
    expected = numpy_helper.to_array(onnx.load_tensor(LIGHT / f"{path.stem}_output_0.pb"))
    np.testing.assert_allclose(result, expected, rtol=2e-3, atol=1e-7)
