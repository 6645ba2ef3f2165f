"""Repeated work and needless arithmetic on shapes are dropped, and results stay the same."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.workers.compute.models import Builder, Core, check, noise


def size(b, x, axis):
    """One size as a list, in the three nodes that PyTorch exports for it."""
    return b.Unsqueeze(b.Gather(b.Shape(x), np.int64(axis)), [0])


def test_equal_nodes_are_computed_once():
    b = Builder()
    x = b.input("x", ("n", 6))
    results = [b.Softmax(b.Mul(x, factor), axis=axis) for factor, axis in [(2.0, 1)] * 2]
    results += b.Softmax(b.Mul(x, 3.0), axis=1), b.Softmax(b.Mul(x, 2.0), axis=0)
    assert check(b.build(*results), noise(4, 6)).operators().count("Softmax") == 3


def test_equal_random_nodes_stay_apart():
    b = Builder()
    x = b.input("x", ("n",))
    first, second = Core(b.build(b.RandomNormalLike(x), b.RandomNormalLike(x))).run(noise(9))
    assert (first != second).all()


def test_the_nodes_for_shapes_do_not_grow_with_the_layers():
    def steps(layers):
        b = Builder()
        x = y = b.input("x", ("n", "m"))
        for _ in range(layers):
            ones = b.Expand(1.0, b.Concat(size(b, y, 1), size(b, y, 0), axis=0))
            y = b.Tanh(b.Add(y, b.Transpose(ones)))
        operators = check(b.build(b.Add(x, y)), noise(3, 5)).operators()
        return sum(map(operators.count, ["Shape", "Gather", "Concat", "Unsqueeze"]))

    assert steps(6) == steps(1)


@pytest.mark.parametrize("last", [-1, 1, 4])
def test_an_expand_as_pytorch_exports_it(last):
    b = Builder()
    x = b.input("x", ("n", 4))
    wanted = b.Concat([2], size(b, x, 0), [last], axis=0)
    wanted = b.Where(b.Equal(wanted, [-1, -1, -1]), [1, 1, 1], wanted)
    check(b.build(b.Expand(x, wanted)), noise(3, 4))


@pytest.mark.parametrize("number", [-1, 3])
def test_a_computed_number_may_be_negative(number):
    b = Builder()
    numbers = b.Add(b.input("x", (1,), np.int64), [0])
    check(b.build(b.Equal(numbers, [-1])), np.array([number]))


def test_a_number_that_passes_through_int32_is_cut_short():
    b = Builder()
    wide = b.Mul(b.input("x", (1,), np.int64), [3])
    again = b.Cast(b.Cast(wide, to=TensorProto.INT32), to=TensorProto.INT64)
    check(b.build(again, b.Concat(wide, wide, axis=0)), np.array([2**32 + 5]))


@pytest.mark.parametrize(
    ("start", "end", "step"), [(0, 2**63 - 1, 1), (1, 2**63 - 1, 1), (0, 3, 1), (0, 2**63 - 1, 2)]
)
def test_only_a_slice_of_everything_is_dropped(start, end, step):
    b = Builder()
    y = b.Slice(b.input("x", ("n", 2)), [start], [end], [0], [step])
    check(b.build(b.Relu(y)), noise(5, 2))


@pytest.mark.parametrize("rows", [1, 3])
def test_an_expand_that_an_operator_would_do_by_broadcasting(rows):
    b = Builder()
    x, y = b.input("x", ("n", 4)), b.input("y", ("m", 4))
    model = b.build(b.Sub(b.Expand(noise(4), b.Shape(x)), x), b.Sub(b.Expand(2.0, b.Shape(x)), y))
    check(model, noise(3, 4), noise(rows, 4))


@pytest.mark.parametrize("shape", [(2, 8, 50), (1, 5, 6, 7)])
def test_instance_normalisation_between_convolutions_needs_no_transposes(shape):
    b, channels, window = Builder(), shape[1], (3,) * len(shape[2:])
    x = b.Conv(b.input("x", shape), noise(channels, channels, *window))
    y = b.InstanceNormalization(b.Add(x, 30.0), noise(channels), noise(channels, seed=1))
    core = check(b.build(b.Conv(y, noise(4, channels, *window))), noise(*shape))
    assert core.operators().count("Transpose") <= 2


def test_rms_normalisation_after_a_transpose_subtracts_no_mean():
    b = Builder()
    x = b.Transpose(b.input("x", (2, 8, 5)), perm=[0, 2, 1])
    power = b.ReduceMean(b.Mul(x, x), axes=[-1])
    check(b.build(b.Div(x, b.Sqrt(b.Add(power, 1e-5)))), noise(2, 8, 5) + 1)


def test_normalisations_of_two_widths_share_their_constants():
    b = Builder()
    scale, factor = b.Identity(np.float32([3])), b.Identity(2.0)
    ys = [b.Mul(b.LayerNormalization(b.input(f"x{n}", (2, n)), scale), factor) for n in (4, 6)]
    check(b.build(*ys), noise(2, 4), noise(2, 6))
