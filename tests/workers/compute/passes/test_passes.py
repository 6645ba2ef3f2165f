"""No rewrite changes a result: on random graphs, and on patterns that nearly match."""

import functools
import math

import numpy as np
import pytest

from tests.workers.compute.models import Builder, Core, assert_close, check, noise, run_unoptimised
from trilane import InvalidDataError
from trilane.workers.compute.formats.image import read_image
from trilane.workers.compute.passes import rewrite

CHANNELS = {"axes": [0, 2, 3], "keepdims": 0}


class RandomGraph:
    """Image tensors, made by layers that the passes fuse or move, and often read twice."""

    def __init__(self, seed):
        self.random, self.b = np.random.default_rng(seed), Builder()
        self.shape = (self.pick(1, 2), self.pick(3, 8, 32), *[self.pick(3, 8, 21)] * 2)
        declared = self.pick(self.shape, ("n", *self.shape[1:]), ("n", self.shape[1], "h", "w"))
        self.shapes = {self.b.input("x", declared): self.shape}
        layers = [self.conv, self.conv, self.norm, self.constant, self.join, self.join]
        layers += [self.unary, self.unary, self.pool, self.transpose, self.reduce, self.dense]
        layers += [self.pad, self.resize, self.cut, self.softmax, self.prelu, self.branch]
        for _ in range(10):
            names = list(self.shapes)
            x = self.pick(names[-1], names[-1], self.pick(*names))
            y, shape = self.pick(*layers)(x, self.shapes[x])
            self.shapes[y] = tuple(map(int, shape))
        self.model = self.b.build(*dict.fromkeys([y, self.pick(*self.shapes)]))

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def weights(self, *shape, fan_in=1):
        return np.asarray(self.random.standard_normal(shape) / math.sqrt(fan_in), np.float32)

    def conv(self, x, shape):
        group, kernel = self.pick(1, 1, shape[1]), self.pick(1, 3, 3, 5)
        filters = shape[1] if group > 1 else self.pick(shape[1], 8, 32)
        depth = shape[1] // group
        weights = self.weights(filters, depth, kernel, kernel, fan_in=depth * kernel**2)
        bias = self.pick("", self.weights(filters))
        y = self.b.Conv(x, weights, bias, group=group, pads=[kernel // 2] * 4)
        return y, (shape[0], filters, *shape[2:])

    def norm(self, x, shape):
        scale, bias, mean, spread = self.weights(4, shape[1])
        return self.b.BatchNormalization(x, scale, bias, mean, spread**2 + 1), shape

    def constant(self, x, shape):
        size = self.pick((), (shape[1], 1, 1), shape[3:], shape[1:], (1, shape[1], 1, 1))
        operands = [x, self.weights(*size)][:: self.pick(1, -1)]
        return self.pick(self.b.Add, self.b.Mul, self.b.Sub)(*operands), shape

    def join(self, x, shape):
        if self.pick(True, False, False):
            axis, other = (
                self.pick(1, -1),
                self.pick(*(k for k, s in self.shapes.items() if s == shape)),
            )
            doubled = list(shape)
            doubled[axis] *= 2
            return self.b.Concat(x, other, axis=axis), doubled
        fitting = [k for k, s in self.shapes.items() if s in (shape, (*shape[:2], 1, 1))]
        return self.pick(self.b.Add, self.b.Add, self.b.Max)(self.pick(*fitting), x), shape

    def unary(self, x, shape):
        b = self.b
        plain = [b.Relu, b.Relu, b.Sigmoid, b.Tanh, b.HardSwish, b.HardSigmoid, b.Elu, b.Softplus]
        leaky = functools.partial(b.LeakyRelu, alpha=self.pick(0.1, -0.5, 2.0))
        return self.pick(*plain, leaky, lambda x: b.Clip(x, -1.0, 2.0))(x), shape

    def pad(self, x, shape):
        before, after = ([0, self.pick(0, 0, 1), self.pick(0, 1), self.pick(0, 2)] for _ in "ab")
        mode, value = self.pick(("constant", ""), ("constant", ""), ("constant", 0.5), ("edge", ""))
        return self.b.Pad(x, before + after, value, mode=mode), np.add(shape, before) + after

    def resize(self, x, shape):
        scales = [1, 1, self.pick(1, 2), self.pick(1, 2)]
        y = self.b.Resize(x, "", np.float32(scales), mode=self.pick("nearest", "linear"))
        return y, np.multiply(shape, scales)

    def cut(self, x, shape):
        axis = self.pick(1, 2, -1)
        halved = list(shape)
        halved[axis] = (shape[axis] + 1) // 2
        return self.b.Slice(x, [0], [1000], [axis], [2]), halved

    def softmax(self, x, shape):
        return self.b.Softmax(x, axis=self.pick(1, -1)), shape

    def prelu(self, x, shape):
        return self.b.PRelu(x, self.weights(shape[1], 1, 1)), shape

    def branch(self, x, shape):
        condition = self.b.Greater(self.b.ReduceMax(x, keepdims=0), self.pick(-1e9, 1e9))
        layers = [lambda _: self.norm(x, shape)[0], lambda _: self.pool(x, shape)[0]]
        return self.b.branches(condition, *layers), shape

    def pool(self, x, shape):
        pool = self.pick(self.b.MaxPool, self.b.AveragePool)
        return pool(x, kernel_shape=[3, 3], pads=[1] * 4), shape

    def transpose(self, x, shape):
        order = self.pick([0, 2, 3, 1], [0, 3, 1, 2], [0, 1, 3, 2])
        return self.b.Transpose(x, perm=order), [shape[axis] for axis in order]

    def reduce(self, x, shape):
        axes, keep = self.pick([2, 3], [1], [2]), self.pick(0, 1)
        y = self.pick(self.b.ReduceMean, self.b.ReduceMax)(x, axes=axes, keepdims=keep)
        reduced = [1 if axis in axes else dim for axis, dim in enumerate(shape)]
        return (y if keep else self.b.Unsqueeze(y, axes)), reduced

    def dense(self, x, shape):
        return self.b.MatMul(x, self.weights(shape[3], 8, fan_in=shape[3])), (*shape[:3], 8)


@pytest.mark.parametrize("seed", range(400))
def test_random_graph(seed):
    graph = RandomGraph(seed)
    check(graph.model, noise(*graph.shape))


@pytest.mark.parametrize(
    ("axis", "power", "fused"), [(-1, 2.0, True), (2, 2.0, True), (1, 2.0, False), (-1, 4.0, False)]
)
def test_layer_normalisation(axis, power, fused):
    b = Builder()
    x = b.input("x", ("n", 6, 6))
    centred = b.Sub(x, b.ReduceMean(x, axes=[axis]))
    variance = b.ReduceMean(b.Pow(centred, power), axes=[axis])
    y = b.Add(b.Mul(b.Div(centred, b.Sqrt(b.Add(variance, 0.1))), noise(6)), noise(6, seed=1))
    core = check(b.build(y), noise(2, 6, 6) + 3)
    assert (core.operators() == ["LayerNormalization"]) == fused


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0)])
@pytest.mark.parametrize(
    ("root", "one", "half", "fused"),
    [
        (2**0.5, 1.0, 0.5, True),
        (1.41, 1.0, 0.5, False),
        (2**0.5, 2.0, 0.5, False),
        (2**0.5, 1.0, 0.4, False),
    ],
)
def test_gelu(order, root, one, half, fused):
    b = Builder()
    x = b.input("x", (4, 9))
    factors = [x, b.Add(b.Erf(b.Div(x, root)), one), half]
    first, second, third = (factors[index] for index in order)
    core = check(b.build(b.Mul(b.Mul(first, second), third)), noise(4, 9) * 3)
    assert (core.operators() == ["Gelu"]) == fused


@pytest.mark.parametrize("spread", [1, 60])
@pytest.mark.parametrize(
    ("q", "k", "mask", "axis"),
    [
        ((2, 3, 5, 4), (2, 3, 4, 7), None, -1),
        ((2, 3, 5, 4), (2, 3, 4, 7), (2, 1, 1, 7), 3),
        ((2, 3, 5, 4), (2, 1, 4, 7), (5, 7), -1),
        ((1, 3, 1, 4), (1, 3, 4, 7), (2, 3, 5, 7), -1),
        ((1, 2, 400, 8), (1, 2, 8, 300), (400, 300), -1),
        ((2, 3, 5, 4), (2, 3, 4, 5), (5,), 2),
    ],
)
def test_attention(q, k, mask, axis, spread):
    """A wide spread of scores overflows exp, and underflows it, unless they are shifted."""
    b, v = Builder(), (*k[:2], k[3], 6)
    inputs = [noise(*q) * spread, noise(*k, seed=1), noise(*v, seed=2)]
    scores = b.Mul(b.MatMul(b.input("q", q), b.input("k", k)), 0.5)
    values = b.input("v", v)
    if mask:
        scores = b.Add(b.input("mask", mask), scores)
        inputs.append(noise(*mask) - 3 * spread)
    core = check(b.build(b.MatMul(b.Softmax(scores, axis=axis), values)), *inputs)
    assert ("FusedAttention" in core.operators()) == (axis != 2)


def test_a_computed_reshape_that_swaps_sizes_is_left_alone():
    b = Builder()
    x = b.input("x", ("n", "m"))
    core = check(b.build(b.Reshape(x, b.Gather(b.Shape(x), [1, 0]))), noise(2, 3))
    assert core.run(noise(5, 4))[0].shape == (4, 5)


def test_a_large_constant_is_left_to_run_time():
    b = Builder()
    ones = b.Expand(1.0, [3000, 3000])
    core = Core(b.build(b.Add(b.input("x", (1,)), b.ReduceSum(ones, keepdims=0))))
    assert sum(x.nbytes for x in read_image(core.image).constants.values()) < 10_000
    assert core.run(np.float32([1]))[0] == 9_000_001


def test_layers_that_share_weights_and_biases_keep_one_copy():
    b = Builder()
    x, weights, bias = (
        b.input("x", (1, 256)),
        b.Identity(noise(256, 256) / 16),
        b.Identity(noise(256)),
    )
    for _ in range(12):
        x = b.Tanh(b.Add(b.MatMul(x, weights), bias))
    model = b.build(x)
    assert len(check(model, noise(1, 256)).image) < 2 * len(model)


@pytest.mark.parametrize("layer", ["MatMul", "Conv", "ConvTranspose"])
def test_reused_weights_do_not_multiply_without_bound(monkeypatch, layer):
    monkeypatch.setattr(rewrite, "BUDGET_BYTES", 0)
    b, pixel = Builder(), (1, 1) * (layer != "MatMul")
    x, weights = b.input("x", (1, 256, *pixel)), b.Identity(noise(256, 256, *pixel) / 16)
    for _ in range(100):
        x = b.Tanh(b.Mul(getattr(b, layer)(x, weights), 0.9))
    model = b.build(x)
    assert len(check(model, noise(1, 256, *pixel)).image) < 10 * len(model)


@pytest.mark.parametrize(
    ("build", "wrong"),
    [
        (lambda b, x: b.LayerNormalization(x, noise(4, 1, 1), axis=1), 1),
        (lambda b, x: b.Conv(x, noise(8, 1, 3, 3), group=4), 5),
        (lambda b, x: b.QuantizeLinear(x, abs(noise(4)), np.zeros(4, "i1")), 1),
        (lambda b, x: b.DequantizeLinear(b.Cast(x, to=3), abs(noise(4))), 1),
        (lambda b, x: b.Conv(noise(1, 2, 3, 3), noise(4, 2, 1, 1), b.ReduceMax(x, **CHANNELS)), 1),
    ],
)
def test_a_rewritten_node_still_refuses_a_size_that_would_broadcast(build, wrong):
    b = Builder()
    model = b.build(build(b, b.input("x", (1, "channels", 5, 5))))
    core, x = Core(model), noise(1, 4, 5, 5) * 9
    assert_close(core.run(x), run_unoptimised(model, x))
    with pytest.raises(InvalidDataError):
        core.run(noise(1, wrong, 5, 5))


@pytest.mark.parametrize("declared", [(2, 0, 3, 4), (2, "n", 3, 4)])
@pytest.mark.parametrize("kind", ["ReduceSum", "ReduceMax", "ReduceMin"])
@pytest.mark.parametrize("axes", [[3], [0, 2]])
def test_a_reduction_that_keeps_an_empty_axis(declared, kind, axes):
    b, x = Builder(opset=18), noise(2, 0, 3, 4)
    (result,) = Core(b.build(getattr(b, kind)(b.input("x", declared), axes))).run(x)
    assert result.shape == x.sum(tuple(axes), keepdims=True).shape


def test_a_result_that_is_known_to_be_empty():
    b = Builder()
    nothing = b.Slice(b.input("x", (2, 6)), [3], [3], [1])
    check(b.build(b.Relu(nothing), b.Softmax(nothing), b.MatMul(noise(3, 2), nothing)), noise(2, 6))


def test_a_shared_result_is_computed_once():
    b = Builder()
    y = b.MatMul(b.input("x", (2, 3)), noise(3, 4))
    model = b.build(b.Relu(y), b.Add(y, noise(4)))
    assert check(model, noise(2, 3)).operators().count("Linear") == 1
