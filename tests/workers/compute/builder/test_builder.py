"""``trilane.Graph`` as its users meet it."""

import copy
import random
import re
from pathlib import Path

import numpy as np
import pytest

from tests.support.real_models import shared_file
from tests.support.scripts import output_of
from tests.workers.compute.models import (
    Builder,
    Core,
    assert_close,
    integers,
    noise,
    run_onnxruntime,
    run_unoptimised,
)
from trilane import (
    Graph,
    InvalidArgumentError,
    InvalidDataError,
    InvalidModelError,
    NotSupportedError,
    Op,
)


def run(build, *inputs, quant=None):
    """Also holds each result to the shape and type that its tensor promised."""
    graph = Graph()
    given = [graph.input(f"x{i}", x.shape, x.dtype, quant=quant) for i, x in enumerate(inputs)]
    tensors = build(graph, *given)
    tensors = tensors if isinstance(tensors, tuple) else (tensors,)
    for index, tensor in enumerate(tensors):
        graph.output(f"y{index}", tensor)
    results = Core(graph).run(*inputs)
    assert [(y.shape, y.dtype) for y in results] == [(t.shape, t.dtype) for t in tensors]
    return results


def small():
    graph = Graph()
    x = graph.input("image", (None, 4, 4, 1), "uint8", quant=(0.5, 128))
    weights = graph.constant(np.int8([[[[2]]], [[[-3]]]]), quant=([0.5, 0.25], 0))
    y = graph.conv(x, weights, np.int32([4, 8]), stride=2, activation="ReLU6", quant=(0.25, 0))
    graph.output("mean", graph.mean(graph.dequantize(y), [1, 2]) + 1)
    return graph


def test_the_first_33_are_numbered_as_in_the_header():
    header = shared_file("../interfaces/nnapi-hal.txt").read_text().partition("OperatorType")[2]
    numbers = {name: int(n) for name, n in re.findall(r"(\w+)_FLOAT32 = (\d+)", header)}
    assert len(numbers) == 33 and numbers == {op.name: op.value for op in Op if op < 100}


def test_the_dump_has_a_line_for_each_call():
    assert str(small()).splitlines() == [
        "t0 = input('image'): uint8[?, 4, 4, 1] quant=(0.5, 128)",
        "t1 = constant(...): int8[2, 1, 1, 1] quant by channel",
        "t2 = constant([4, 8]): int32[2]",
        "t3 = conv(x=t0, weights=t1, bias=t2, stride=2, activation='relu6', quant=(0.25, 0)): "
        "uint8[?, 2, 2, 2] quant=(0.25, 0)",
        "t4 = dequantize(x=t3): float32[?, 2, 2, 2]",
        "t5 = constant([1, 2]): int64[2]",
        "t6 = mean(x=t4, axes=t5): float32[?, 2]",
        "t7 = constant(1.): float32[]",
        "t8 = add(a=t6, b=t7): float32[?, 2]",
        "output('mean', t8)",
    ]


def test_a_graph_that_the_first_release_saved_still_loads():
    """The file is ``bytes(small())``, and must never be written again."""
    core = Core(Path(__file__).with_name("version1.graph").read_bytes())
    assert core.signature.inputs[0].quant == (0.5, 128)
    assert core.run(np.full((1, 4, 4, 1), 130, np.uint8))[0].tolist() == [[3, 1.25]]


def test_operators_by_number_or_name_and_as_arithmetic():
    x, matrix = noise(2, 3), noise(3, 3)

    def build(graph, t):
        return (
            graph.apply(19, t),
            graph.apply("Relu", t),
            1 - np.float64([2, 3, 4]) * t / 2 @ matrix,
        )

    assert_close(run(build, x), [x.clip(0), x.clip(0), 1 - np.float32([2, 3, 4]) * x / 2 @ matrix])
    with pytest.raises(InvalidArgumentError, match="no operator 33"):
        Graph().apply(33)


IMAGE, WEIGHTS = (1, 8, 8, 3), noise(4, 3, 3, 3)
MISTAKES = {
    r"conv needs 5 input channels, got 3. It was given x: float32\[1, 8, 8, 3\]": lambda g, x: (
        g.conv(x, noise(4, 3, 3, 5))
    ),
    "conv cannot fit a window of 9": lambda g, x: g.conv(x, noise(4, 9, 1, 3)),
    "conv needs weights with 4 axes": lambda g, x: g.conv(x, noise(4, 3)),
    r"conv needs a bias of shape \(4,\)": lambda g, x: g.conv(x, WEIGHTS, noise(3)),
    "conv needs padding as .*'same_caffe'.*got 'mirror_reflect'": lambda g, x: g.conv(
        x, WEIGHTS, padding="mirror_reflect"
    ),
    "conv has a bad option.*strides": lambda g, x: g.conv(x, WEIGHTS, stride=0),
    "conv needs activation as .*got 'swish'": lambda g, x: g.conv(x, WEIGHTS, activation="swish"),
    "conv takes no quant": lambda g, x: g.conv(x, WEIGHTS, quant=(1, 0)),
    "add cannot broadcast": lambda g, x: x + noise(5),
    "add needs operands of one type": lambda g, x: x + np.int32([1]),
    "add needs a tensor of this graph": lambda g, x: x + Graph().constant(1.0),
    "needs one of the types": lambda g, x: x + "one",
    "needs an array of numbers": lambda g, x: g.constant([[1], [1, 2]]),
    "add needs an array of numbers": lambda g, x: x + [[1], [1, 2]],  # noqa: RUF005
    "has values that float16 cannot hold": lambda g, x: g.constant(1e5, "float16"),
    "has values that uint8 cannot hold": lambda g, x: g.constant([256], "uint8"),
    "needs 2 scales": lambda g, x: g.constant(np.int8([1, 2]), quant=([1, 2, 3], 0)),
    "needs a zero point that fits int8": lambda g, x: g.quantize(x, "int8", (1, 128)),
    "needs a scale above 0": lambda g, x: g.quantize(x, "int8", (0, 0)),
    "reshape cannot reshape": lambda g, x: g.reshape(x, [5, -1]),
    "split cannot split 8 into 3": lambda g, x: g.split(x, 3, axis=1),
    "softmax has no axis 4": lambda g, x: g.softmax(x, axis=4),
    "lookup needs distinct keys in ascending": lambda g, x: g.lookup([1], noise(2, 2), keys=[2, 1]),
    "lstm needs 4 weights": lambda g, x: g.lstm(noise(1, 2), [noise(2, 2)], []),
    "input 'x' needs a name of its own": lambda g, x: g.input("x", [1]),
    "input 'n' has a negative size": lambda g, x: g.input("n", [-1, 3]),
    "output 'y' needs a tensor of this graph, got tuple": lambda g, x: g.output("y", (x,)),
}


@pytest.mark.parametrize("complaint", MISTAKES)
def test_the_call_that_is_wrong_raises_and_changes_nothing(complaint):
    graph = Graph()
    x = graph.input("x", IMAGE)
    before = bytes(graph)
    with pytest.raises(InvalidArgumentError, match=complaint):
        MISTAKES[complaint](graph, x)
    assert bytes(graph) == before


def test_a_quantised_result_needs_its_quant():
    graph = Graph()
    q = graph.input("q", IMAGE, "int8", quant=(1, 0))
    before = bytes(graph)
    with pytest.raises(InvalidArgumentError, match="add needs quant="):
        graph.add(q, q)
    assert bytes(graph) == before


def test_a_graph_and_its_tensors_can_be_copied():
    graph = Graph()
    x = graph.input("x", IMAGE)
    twin, twins_x = copy.deepcopy((graph, x))
    graph.output("y", copy.copy(x) + 1)
    twin.output("y", twins_x + 1)
    assert bytes(twin) == bytes(graph)


def test_users_see_none_of_the_machinery():
    graph = Graph()
    y = graph.input("x", IMAGE) + 1
    methods = {op.name.lower() for op in Op} | {"apply", "constant", "input", "output"}
    assert {name for name in dir(graph) if name[0] != "_"} == methods
    assert {name for name in dir(y) if name[0] != "_"} == {"dtype", "quant", "shape"}


def test_what_the_daemon_cannot_read_is_named():
    with pytest.raises(InvalidModelError, match="no outputs"):
        Core(Graph())
    with pytest.raises(NotSupportedError, match="'mena'"):
        Core(bytes(small()).replace(b"mean", b"mena"))
    with pytest.raises(NotSupportedError, match="format version 2"):
        Core(bytes(small()).replace(b"version\x01", b"version\x02"))


def test_a_constant_is_copied_when_it_is_given():
    graph, weights = Graph(), np.ones(600, np.float32)
    graph.output("y", graph.input("x", [600]) * weights)
    weights[:] = 0
    assert Core(graph).run(np.ones(600, np.float32))[0].all()


@pytest.mark.parametrize(
    ("padding", "pads"),
    [
        ("valid", [0, 0, 0, 0]),
        ("same", [0, 1, 1, 2]),
        ("same_caffe", [1, 2, 0, 1]),
        (((1, 0), (2, 3)), [1, 2, 0, 3]),
    ],
)
def test_the_paddings_of_a_window(padding, pads):
    x, weights, b = noise(1, 8, 7, 3), noise(4, 3, 4, 3), Builder()
    y = b.Conv(
        b.Transpose(b.input("x", x.shape), perm=[0, 3, 1, 2]),
        weights.transpose(0, 3, 1, 2),
        pads=pads,
        strides=[2, 2],
    )
    expected = run_onnxruntime(b.build(b.Transpose(y, perm=[0, 2, 3, 1])), x)
    assert_close(run(lambda g, x: g.conv(x, weights, stride=2, padding=padding), x), expected)


@pytest.mark.parametrize("mode", ["reflect", "symmetric"])
def test_mirror_padding_is_numpys(mode):
    x, amounts = integers(np.int8, 3, 4), [[2, 0], [1, 3]]
    (y,) = run(lambda g, x: g.pad(x, amounts, padding=f"MIRROR_{mode}"), x, quant=(0.1, 5))
    assert (y == np.pad(x, amounts, mode)).all()


def test_a_shape_that_is_computed_in_int32_keeps_what_is_known_of_it():
    """As converters write a reshape with a dynamic batch."""
    graph = Graph()
    x = graph.input("x", (None, 12))
    batch = graph.slice(graph.cast(graph.shape(x), "int32", saturate=False), [0], [1])
    y = graph.reshape(x, graph.concatenation([batch, np.int32([2, 2, 3])], 0))
    graph.output("y", graph.depthwise_conv(y, np.ones((1, 2, 2, 3))))
    assert y.shape == (None, 2, 2, 3)
    assert Core(graph).run(np.ones((5, 12), np.float32))[0].tolist() == [[[[4] * 3]]] * 5


@pytest.mark.parametrize("bias", [[100], np.int32([100]), [1.0]])
def test_an_integer_bias_counts_steps_and_a_float_one_is_real(bias):
    def build(graph, x):
        weights = graph.constant([[10]], "int8", quant=(0.1, 0))
        return graph.fully_connected(x, weights, bias, quant=(1, 0))

    assert run(build, np.int8([[10]]), quant=(0.1, 0))[0].tolist() == [[2]]


def test_a_quantised_product_may_exceed_int32():
    def build(graph, x):
        weights = graph.constant(np.full((1, 70_000), 127), "int8", quant=(1, 0))
        return graph.fully_connected(x, weights, quant=(70_000 * 127 * 2.55, 0))

    assert run(build, np.full((1, 70_000), 255, np.uint8), quant=(1, 0))[0].tolist() == [[100]]


def test_an_activation_sees_a_concatenation_before_it_is_rounded():
    def build(graph, x):
        return graph.concatenation([x, x], 0, activation="tanh", quant=(1 / 128, 0))

    expected = np.rint(np.tanh([-2, 2, -2, 2]) * 128)
    assert (run(build, np.int8([-2, 2]), quant=(1, 0))[0] == expected).all()


def test_narrow_types_lose_nothing_on_the_way():
    def product(graph, x):
        return graph.constant([[100, 100]], "int8", quant=(1e-8, 0)) @ x

    assert run(product, np.float16([[1000], [1000]]))[0] == np.float16(0.002)
    x = np.int32([[2**24 + 1]])
    assert run(lambda g, x: g.gather(g.reshape(x, [-1]), [0]), x, quant=(1, 0))[0] == x[0]


def test_scales_by_channel_are_refused_where_they_would_be_lost():
    graph = Graph()
    x = graph.input("x", (1, 2), "int8", quant=(1, 0))
    table = graph.constant([[1, 2], [3, 4]], "int8", quant=([0.1, 0.2], 0), axis=1)
    with pytest.raises(NotSupportedError, match="quantised by channel"):
        graph.lookup([5], table, keys=[5, 7])
    with pytest.raises(NotSupportedError, match="one for each filter"):
        graph.fully_connected(x, table, [1, 1], quant=(1, 0))


def test_n_grams():
    tokens = np.int32([[1, 2, 3, 4, 5]])
    pairs, skipping, none = run(
        lambda g, x: (g.n_gram(x, 2), g.n_gram(x, 2, skip=2), g.n_gram(x, 6)), tokens
    )
    assert pairs.tolist() == [[[1, 2], [2, 3], [3, 4], [4, 5]]]
    assert skipping.tolist() == [[[1, 4], [2, 5]]] and none.shape == (1, 0, 6)


def test_a_lookup_refuses_an_id_outside_its_table():
    for index in (-1, 3):
        with pytest.raises(InvalidDataError, match=f"index {index}, out of range for 3"):
            run(lambda g, ids: g.lookup(ids, noise(3, 2)), np.int32([0, index]))


def test_casts_saturate():
    x = np.float32([-3e38, -1.9, 1.9, 3e38])
    small, large = run(lambda g, x: (g.cast(x, "int8"), g.cast(x, "int64")), x)
    assert small.tolist() == [-128, -1, 1, 127] and large.tolist() == [
        -(2**63),
        -1,
        1,
        2**63 - 1024,
    ]


def every_kind(graph, x, to):
    """One use of each of the 33 that take numbers. ``to`` gives the quant of a new range."""
    flat = graph.reshape(x, [-1, 16])
    return (
        graph.average_pool(x, 2),
        graph.max_pool(x, 3, stride=1, padding="same", activation="relu1"),
        graph.l2_pool(x, 2),
        graph.concatenation([x, x], 1, activation="relu"),
        graph.conv(x, noise(2, 2, 2, 4) / 4, noise(2), activation="tanh", **to),
        graph.depthwise_conv(x, noise(1, 2, 2, 8) / 2, activation="sigmoid", **to),
        graph.depth_to_space(x, 2),
        graph.space_to_depth(x, 2),
        graph.local_response_normalization(x, 1, **to),
        graph.softmax(x),
        *graph.split(x, (1, 3), 2),
        graph.add(x, 0.5, **to),
        graph.fully_connected(flat, noise(3, 16) / 4, noise(3), **to),
        graph.mul(x, x, activation="relu1", **to),
        graph.l2_normalization(x),
        graph.logistic(x),
        graph.relu(x),
        graph.relu6(x),
        graph.relu1(x),
        graph.tanh(x),
        graph.dequantize(x),
        graph.floor(x),
        graph.gather(x, [3, 0], 1),
        graph.resize_bilinear(x, [5, 3]),
        graph.lookup([1, 1], flat),
        graph.fake_quant(x, -1, 1),
    )


@pytest.mark.parametrize(
    ("dtype", "quant"),
    [("float16", None), ("uint8", (1 / 32, 120)), ("int8", (1 / 32, -5)), ("int16", (1 / 4096, 0))],
)
def test_each_type_computes_what_float32_does_and_rounds_once(dtype, quant):
    real = (noise(1, 4, 4, 4).clip(-2, 2) * 32).round() / 32
    x = (real if quant is None else real / quant[0] + quant[1]).astype(dtype)
    expected, specs = run(lambda g, x: every_kind(g, x, {}), real), []

    def build(graph, x):
        specs.extend(every_kind(graph, x, {"quant": quant}))
        return tuple(specs)

    for result, tensor, wanted in zip(run(build, x, quant=quant), specs, expected, strict=True):
        if tensor.quant:
            scale, zero = tensor.quant
            steps = (wanted / scale + zero).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
            assert np.abs(result - steps).max() < 0.51
        else:
            np.testing.assert_allclose(result, wanted, rtol=1e-3, atol=1e-3)


def test_a_sequence_is_its_steps_with_the_state_carried():
    x, weights = noise(2, 4, 3), [[noise(5, size, seed=i) for i in range(4)] for size in (3, 5)]

    def build(graph, x):
        state = cell = None
        for step in graph.split(x, 4, 1):
            _, state, cell = graph.lstm(graph.squeeze(step, [1]), *weights, None, state, cell)
        return (state, cell, *graph.lstm(x, *weights)[1:])

    results = run(build, x)
    assert_close(results[:2], results[2:], 1e-6)


@pytest.mark.parametrize("seed", range(150))
def test_no_fusion_changes_a_quantised_layer_by_more_than_its_rounding(seed):
    """Every layer reads the input, since a step's difference would grow in the next."""
    pick, graph = random.Random(seed).choice, Graph()
    dtype, channels, size = pick([np.uint8, np.int8]), pick([3, 32, 64]), pick([5, 9, 22])
    values = integers(dtype, pick([1, 2]), size, size, channels, seed=seed)
    x = graph.input("x", (None, *values.shape[1:]), dtype, quant=(0.02, int(values.flat[0]) // 2))
    x = pick([x, graph.pad(x, [[0, 0], [0, 1], [1, 2], [0, 0]])])

    def weights(*shape, axis=0):
        scales = (
            pick([1, np.linspace(0.5, 1, shape[axis])])
            * 0.01
            / np.sqrt(np.prod(shape) / shape[axis])
        )
        bias = pick([None, np.int32(noise(shape[axis]) * 999)])
        return graph.constant(integers(np.int8, *shape), quant=(scales, 0), axis=axis), bias

    kernel, ending = (
        pick([1, 3]),
        {"activation": pick([None, "relu", "relu6", "relu1"]), "quant": (0.03, pick([0, 70]))},
    )
    window = {"stride": pick([1, 2]), "padding": pick(["same", "valid"]), **ending}
    graph.output("conv", graph.conv(x, *weights(64, kernel, kernel, channels), **window))
    graph.output(
        "depthwise", graph.depthwise_conv(x, *weights(1, 3, 3, channels, axis=3), **window)
    )
    graph.output("dense", graph.fully_connected(x, *weights(64, channels), **ending))
    graph.output("pool", graph.average_pool(x, 2, **window))
    for fused, plain in zip(Core(graph).run(values), run_unoptimised(graph, values), strict=True):
        gaps = np.abs(fused.astype(int) - plain)
        assert gaps.max() <= 1 and gaps.sum() <= 1 + gaps.size / 500


def test_building_a_graph_loads_no_parser():
    code = """
        graph = trilane.Graph()
        graph.output("y", graph.relu(graph.input("x", [1])))
        print(bool(bytes(graph)), {"onnx", "tflite", "zmq"} & set(sys.modules))
    """
    assert output_of(code) == "True set()\n"
