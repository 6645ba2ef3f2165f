"""Old opsets' forms and awkward values, which the onnx package's cases leave out."""

import math

import numpy as np
import pytest

from tests.workers.compute.models import Builder, Core, check, noise
from trilane.runtime.errors import InvalidDataError

HUGE = 2**63 - 1

FORMS = [
    (7, "Softmax", [], {}),
    (11, "Softmax", [], {"axis": -2}),
    (11, "Softmax", [], {"axis": 3}),
    (13, "Softmax", [], {"axis": 1}),
    (9, "Slice", [], {"starts": [1, -2], "ends": [HUGE, -1], "axes": [3, 1]}),
    (9, "Slice", [], {"starts": [1], "ends": [2]}),
    (13, "Slice", [[-1], [-HUGE], [3], [-2]], {}),
    (13, "Slice", [[-100], [-200], [3], [-1]], {}),
    (13, "Slice", [[100], [1], [1], [-1]], {}),
    (13, "Slice", [[2], [1], [1]], {}),
    (7, "Squeeze", [], {}),
    (11, "Squeeze", [], {"axes": [-2]}),
    (11, "Unsqueeze", [], {"axes": [5, 0]}),
    (7, "Clip", [], {"min": -0.5}),
    (7, "Clip", [], {"min": -0.5, "max": 0.25}),
    (13, "Clip", ["", 0.25], {}),
    (11, "ReduceSum", [], {"axes": [0, -1], "keepdims": 0}),
    (13, "ReduceMean", [], {}),
    (18, "ReduceMax", [[1]], {"keepdims": 0}),
    (7, "Flatten", [], {"axis": 4}),
    (7, "Reshape", [[0, -1, 5]], {}),
    (7, "Dropout", [], {"ratio": 0.3}),
    (7, "BatchNormalization", [*np.abs(noise(4, 3))], {"spatial": 1, "epsilon": 0.1}),
    (13, "Gather", [np.int32([[-1, 0], [2, 2]])], {"axis": 1}),
    (13, "Gather", [-1], {"axis": -1}),
    (17, "LayerNormalization", [noise(1, 5)], {"axis": 2}),
    (7, "LogSoftmax", [], {}),
    (7, "Pad", [], {"pads": [0, 1, 0, -1, 0, 0, 2, 1], "value": 1.5}),
    (13, "Pad", [[0, 0, 0, 2, 0, 0, 0, -1]], {"mode": "reflect"}),
    (19, "Pad", [[0, 1, 2, 0, 0, 2, 0, 4]], {"mode": "wrap"}),
    (7, "Upsample", [], {"scales": [1.0, 1.0, 2.0, 1.5]}),
    (9, "Upsample", [np.float32([1, 1, 3, 2])], {"mode": "linear"}),
    (10, "Resize", [np.float32([1, 1, 2, 0.6])], {"mode": "linear"}),
    (11, "Resize", [np.float32([]), np.float32([]), [2, 3, 2, 7]], {}),
    (9, "TopK", [], {"k": 2, "axis": 1}),
    (7, "ArgMin", [], {"axis": 3, "keepdims": 0}),
    (7, "ReduceL2", [], {"axes": [1, 3]}),
    (7, "LRN", [], {"size": 5, "alpha": 0.5}),
    (7, "InstanceNormalization", [*noise(2, 3)], {"epsilon": 0.1}),
    (21, "GroupNormalization", [*noise(2, 3)], {"num_groups": 1}),
    (7, "PRelu", [noise(3, 1, 1)], {}),
    (11, "LpPool", [], {"kernel_shape": [1, 3], "p": 3, "pads": [0, 1, 0, 1]}),
    (12, "Einsum", [noise(5, 4)], {"equation": "c...j, jb"}),
    (13, "GatherElements", [[[[[4, -1]]]]], {"axis": 3}),
    (13, "GatherND", [[[[2, 0]], [[-1, 0]]]], {"batch_dims": 1}),
    (14, "CumSum", [np.int32(-3)], {"exclusive": 1, "reverse": 1}),
]


@pytest.mark.parametrize("declared", [(2, 3, 1, 5), (None,) * 4], ids=["static", "dynamic"])
@pytest.mark.parametrize(("opset", "op_type", "operands", "attributes"), FORMS)
def test_form(opset, op_type, operands, attributes, declared):
    b = Builder(opset)
    count = 2 if op_type == "TopK" else 1
    y = getattr(b, op_type)(b.input("x", declared), *operands, **attributes, outputs=count)
    check(b.build(*y) if count > 1 else b.build(y), noise(2, 3, 1, 5))


def test_old_split():
    b = Builder(opset=11)
    check(b.build(*b.Split(b.input("x", (2, 6)), axis=1, split=[1, 5], outputs=2)), noise(2, 6))


@pytest.mark.parametrize("op_type", ["Relu", "Sigmoid", "Erf", "Gelu", "Transpose", "ReduceSum"])
def test_a_scalar(op_type):
    b = Builder(opset=20)
    check(b.build(getattr(b, op_type)(b.input("x", ()))), np.array(0.7, np.float32))


def test_integer_division_rounds_towards_zero_and_refuses_zero():
    b = Builder()
    core = Core(b.build(b.Div(b.input("a", (4,), np.int64), b.input("b", (4,), np.int64))))
    a = np.int64([7, -7, 7, -HUGE])
    assert core.run(a, np.int64([2, 2, -2, 1]))[0].tolist() == [3, -3, -3, -HUGE]
    with pytest.raises(InvalidDataError, match="by zero"):
        core.run(a, np.int64([1, 0, 1, 1]))


def test_erf_and_gelu_are_accurate_everywhere():
    b = Builder(opset=20)
    name = b.input("x", (None,))
    sizes = np.concatenate([np.linspace(0, 25, 50_001), np.geomspace(1e-30, 3e38, 500)])
    x = np.concatenate([sizes, -sizes, [np.inf, np.nan]]).astype(np.float32)
    erf, gelu = Core(b.build(b.Erf(name), b.Gelu(name))).run(x)
    np.testing.assert_allclose(erf, [math.erf(value) for value in x], rtol=1e-6)
    exact = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    np.testing.assert_allclose(gelu, exact, rtol=1e-5, atol=1e-6)


def test_a_long_mean_along_an_outer_axis_stays_accurate():
    b = Builder()
    core = Core(b.build(b.ReduceMean(b.input("x", (None, 2)), axes=[0])))
    np.testing.assert_allclose(core.run(np.full((2_000_000, 2), 0.1, np.float32))[0], 0.1, 1e-6)
