"""The parts of a language model as PyTorch spells them out, and forms that nearly match."""

import numpy as np
import pytest

from tests.workers.compute.models import Builder, Core, assert_close, check, noise, run_onnxruntime
from trilane import InvalidDataError

LAST = 2**63 - 1


def turned(b, x, first=(0, 4), second=(4, LAST), axis=-1, negated=0):
    halves = [b.Slice(x, [start], [end], [axis], [1]) for start, end in (second, first)]
    halves[negated] = b.Neg(halves[negated])
    return b.Concat(*halves, axis=axis)


def rotated(b, x, cos, sin, **form):
    return b.Add(b.Mul(x, cos), b.Mul(turned(b, x, **form), sin))


@pytest.mark.parametrize("inverse", ["Div", "Reciprocal", "one over"])
@pytest.mark.parametrize(("axis", "fused"), [(-1, True), (1, False)])
def test_root_mean_square_normalisation(inverse, axis, fused):
    b = Builder()
    x = b.input("x", ("n", 6, 6))
    root = b.Sqrt(b.Add(b.ReduceMean(b.Pow(x, 2.0), axes=[axis]), 0.1))
    factor = b.Reciprocal(root) if inverse == "Reciprocal" else b.Div(1.0, root)
    y = b.Mul(noise(6), b.Div(x, root) if inverse == "Div" else b.Mul(x, factor))
    core = check(b.build(y), noise(2, 6, 6) + 3)
    assert (core.operators() == ["RMSNormalization"]) == fused


@pytest.mark.parametrize(
    ("form", "angles", "fused"),
    [
        ({}, (2, 1, 8, 8), True),
        ({"axis": 3, "second": (4, 8)}, (8,), True),
        ({}, (8, 1), False),
        ({"axis": 2}, (8,), False),
        ({"negated": 1}, (8,), False),
        ({"first": (0, 3), "second": (3, 8)}, (8,), False),
        ({"first": (4, 8), "second": (0, 4)}, (8,), False),
    ],
)
def test_rotary_embedding(form, angles, fused):
    b = Builder()
    x, cos, sin = b.input("x", ("n", 3, 8, 8)), b.input("cos", angles), b.input("sin", angles)
    inputs = noise(2, 3, 8, 8), noise(*angles, seed=1), noise(*angles, seed=2)
    core = check(b.build(rotated(b, x, cos, sin, **form)), *inputs)
    assert (core.operators() == ["Rotate"]) == fused


def decoder(repeat_axis=2):
    """One layer's attention, with 6 heads of queries that share 2 heads of a cache."""
    b = Builder(18)
    q, k, v = (
        b.input(name, ("n", "new", heads, 8)) for name, heads in zip("qkv", (6, 2, 2), strict=True)
    )
    pasts = [b.input(name, ("n", 2, "past", 8)) for name in ("keys", "values")]
    cos, sin, mask = (
        b.input("cos", ("new", 8)),
        b.input("sin", ("new", 8)),
        b.input("m", ("n", 1, "new", "total")),
    )
    q, k, v = (b.Transpose(x, perm=[0, 2, 1, 3]) for x in (q, k, v))
    q, k = rotated(b, q, cos, sin), rotated(b, k, cos, sin)
    presents = [b.Concat(past, x, axis=2) for past, x in zip(pasts, (k, v), strict=True)]
    batch, total = b.Shape(q, end=1), b.Shape(presents[0], start=2, end=3)
    counts, sizes = [2, 3] if repeat_axis == 2 else [3, 2], b.Concat(batch, [6], total, [8], axis=0)
    spread = b.Concat(batch, counts, total, [8], axis=0)
    k, v = (b.Reshape(b.Expand(b.Unsqueeze(x, [repeat_axis]), spread), sizes) for x in presents)
    batch, total = b.Shape(k, end=1), b.Shape(k, start=2, end=3)
    stack = b.Transpose(b.Reshape(k, b.Concat([-1], total, [8], axis=0)), perm=[0, 2, 1])
    k = b.Reshape(stack, b.Concat(batch, [6, 8], total, axis=0))
    weights = b.Softmax(b.Add(b.MatMul(b.Mul(q, 0.6), b.Mul(k, 0.6)), mask))
    y = b.MatMul(b.Where(b.IsNaN(weights), 0.0, weights), v)
    return b.build(b.Transpose(y, perm=[0, 2, 1, 3]), *presents)


def step_inputs(cache, new, total=None):
    batch, _, past, _ = cache[0].shape
    qkv = [noise(batch, new, heads, 8, seed=3 * past + i) for i, heads in enumerate((6, 2, 2))]
    angles = noise(new, 8, seed=past)
    return [*qkv, *cache, np.cos(angles), np.sin(angles), noise(batch, 1, new, total or past + new)]


@pytest.mark.parametrize("batch", [1, 2])
def test_a_cache_that_grows_is_read_in_place(batch):
    core, cache = Core(model := decoder()), [noise(batch, 2, 0, 8)] * 2
    for new in (5, 1, 1, 2, 1, 30, 1):
        inputs = step_inputs(cache, new)
        y, *cache = core.run(*inputs)
        assert_close([y, *cache], run_onnxruntime(model, *inputs))
    operators = core.operators()
    assert [operators.count(name) for name in ("FusedAttention", "Rotate", "Transpose")] == [
        1,
        2,
        2,
    ]


def test_heads_that_repeat_in_another_order_are_not_shared():
    check(decoder(repeat_axis=1), *step_inputs([noise(2, 2, 4, 8), noise(2, 2, 4, 8, seed=1)], 3))


def test_a_mask_of_the_wrong_length_is_refused():
    with pytest.raises(InvalidDataError, match="broadcast"):
        Core(decoder()).run(*step_inputs([noise(1, 2, 4, 8)] * 2, 1, total=3))


def test_one_token_moves_no_keys_but_into_the_cache():
    """At that size the transposes and the broadcasts move nothing, so they are views."""
    core, cache = Core(decoder()), [noise(2, 2, 4, 8)] * 2
    for new, expected in ((1, set()), (3, {"Transpose"})):
        (timings,) = core.executable.profile(step_inputs(cache, new), lambda: None, 1)
        assert {"Transpose", "Expand"} & {timing.operator for timing in timings} == expected


def test_a_batch_that_a_reshape_works_out_is_known_to_be_the_same():
    """So the sum becomes an epilogue, and the reshape that changes nothing is dropped."""
    b = Builder()
    x = b.input("x", ("n", 5, 12))
    heads = b.Transpose(b.Reshape(x, [-1, 5, 3, 4]), perm=[0, 2, 1, 3])
    joined = b.Reshape(b.Transpose(b.Reshape(heads, [-1, 3, 5, 4]), perm=[0, 2, 1, 3]), [-1, 5, 12])
    core = check(b.build(b.Add(b.MatMul(joined, noise(12, 12)), x)), noise(2, 5, 12))
    assert set(core.operators()) <= {"Reshape", "Linear"}


@pytest.mark.parametrize(("dropped_bits", "share"), [(16, 0.5), (13, 0.5), (12, 1)])
def test_weights_that_fit_16_bits_take_half_the_space(dropped_bits, share):
    b, weights = Builder(), 1 + abs(noise(512, 512))
    weights = (weights.view(np.uint32) >> dropped_bits << dropped_bits).view(np.float32)
    core = check(b.build(b.MatMul(b.input("x", ("n", 512)), weights)), noise(1, 512))
    assert len(core.image) == pytest.approx(share * weights.nbytes, rel=0.1)


@pytest.mark.parametrize("mask_first", [False, True])
def test_attention_with_a_bias_and_a_mask(mask_first):
    b, shapes = Builder(), [(2, 3, 5, 4), (2, 3, 4, 7), (2, 3, 7, 6), (3, 5, 7), (2, 1, 1, 7)]
    q, k, v, bias, mask = (b.input(f"x{i}", shape) for i, shape in enumerate(shapes))
    terms = b.Add(bias, b.Div(b.MatMul(q, k), 2.0)), mask
    y = b.MatMul(b.Softmax(b.Add(*terms[:: -1 if mask_first else 1])), v)
    core = check(b.build(y), *(noise(*shape) for shape in shapes))
    assert "FusedAttention" in core.operators()


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize(("keys", "depth"), [(0, 4), (3, 0), (20_000, 4)])
def test_attention_at_the_extremes(queries, keys, depth):
    b, shapes = Builder(), [(1, 2, queries, depth), (1, 2, depth, keys), (1, 2, keys, 6)]
    q, k, v = (b.input(name, [None] * 4) for name in "qkv")
    core = check(b.build(b.MatMul(b.Softmax(b.MatMul(q, k)), v)), *(noise(*x) for x in shapes))
    assert "FusedAttention" in core.operators()
