"""Windows, resizing and recurrent layers where onnxruntime departs from the specification.

Each model is compiled once and run on many sizes, since the differences depend on them.
"""

import itertools

import numpy as np
import pytest

from tests.support.real_models import onnxruntime_session
from tests.workers.compute.models import Builder, Core, assert_close, check, noise, run_session
from trilane.runtime.errors import InvalidDataError, NotSupportedError


def check_all(model, requests):
    core, session = Core(model), onnxruntime_session(model, optimise=False)
    for inputs in requests:
        assert_close(core.run(*inputs), run_session(session, *inputs))


def images(channels, sizes=range(5, 17)):
    return ([noise(2, channels, size, 21 - size)] for size in sizes)


_SKIPPING = [
    {"auto_pad": "SAME_UPPER", "strides": [4, 7]},
    {"auto_pad": "SAME_LOWER", "strides": [7, 5], "ceil_mode": 1},
]
"""These have negative padding, which onnxruntime refuses in a maximum pool."""
_DILATED = [
    {"auto_pad": "SAME_UPPER", "dilations": [2, 2], "strides": [1, 2]},
    {"dilations": [2, 2], "strides": [3, 2], "pads": [1, 0, 1, 1], "ceil_mode": 1},
]
_PLAIN = [
    {"auto_pad": "SAME_LOWER", "pads": [1, 1, 0, 0]},
    {"auto_pad": "VALID", "strides": [2, 3], "ceil_mode": 1},
]


@pytest.mark.parametrize(
    ("op_type", "mode", "windows"),
    [
        ("MaxPool", {}, _DILATED + _PLAIN),
        ("LpPool", {}, _SKIPPING + _DILATED + _PLAIN),
        ("AveragePool", {}, _SKIPPING + _PLAIN),
        ("AveragePool", {"count_include_pad": 1}, _SKIPPING + _PLAIN),
    ],
)
def test_pools(op_type, mode, windows):
    b = Builder(opset=19)
    x = b.input("x", (None, 3, None, None))
    pools = (getattr(b, op_type)(x, kernel_shape=[2, 3], **window, **mode) for window in windows)
    check_all(b.build(*pools), images(3))


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_convolutions_whose_strides_exceed_their_kernels(auto_pad):
    b, attributes = Builder(), {"auto_pad": auto_pad, "strides": [7, 5]}
    x = b.input("x", (None, 4, None, None))
    dense = b.Conv(x, noise(5, 4, 2, 1), **attributes)
    depthwise = b.Conv(x, noise(4, 1, 1, 2), group=4, **attributes)
    transposed = b.ConvTranspose(x, noise(4, 2, 4, 3), **attributes)
    check_all(b.build(dense, depthwise, transposed), images(4))


def test_convolutions_of_nothing_but_padding():
    b = Builder()
    x = b.input("x", (1, 64, None))
    forms = [((8, 64, 1), 1), ((64, 64, 3), 1), ((64, 1, 3), 64)]
    layers = (b.Conv(x, noise(*w), noise(w[0]), group=group, pads=[3, 2]) for w, group in forms)
    check(b.build(*layers), noise(1, 64, 0))


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("image", [(9,), (7, 6), (4, 5, 6)])
def test_the_indices_of_a_maximum_pool(image, dtype, order):
    b, rank = Builder(), len(image)
    x = (noise(2, 3, *image) * 2).round().astype(dtype)  # Many windows have ties.
    window = {"kernel_shape": [3] * rank, "strides": [2] * rank, "pads": [1] * 2 * rank}
    results = b.MaxPool(b.input("x", x.shape, dtype), storage_order=order, outputs=2, **window)
    check(b.build(*results), x)


def unpooling(shape, *output_shape):
    b, window = Builder(), {"kernel_shape": [2, 3], "strides": [2, 2]}
    y, indices = b.MaxPool(b.input("x", shape), outputs=2, **window)
    return b.build(b.MaxUnpool(y, indices, *output_shape, **window))


def test_unpooling():
    check(unpooling((None, 3, None, None)), noise(2, 3, 6, 7))
    check(unpooling((2, 3, 6, 7), [2, 3, 6, 7]), noise(2, 3, 6, 7))
    with pytest.raises(NotSupportedError, match="MaxUnpool with an output_shape"):
        Core(unpooling((2, 3, 7, 8), [2, 3, 7, 8]))


@pytest.mark.parametrize("index", [-1, 4])
def test_unpooling_to_a_place_outside_the_result(index):
    b = Builder()
    x, indices = b.input("x", (1, 1, 2)), b.input("indices", (1, 1, 2), np.int64)
    core = Core(b.build(b.MaxUnpool(x, indices, kernel_shape=[2], strides=[2])))
    with pytest.raises(InvalidDataError, match="index outside"):
        core.run(noise(1, 1, 2), np.array([[[0, index]]]))


_SCALES = [0.3, 1 / 3, 0.6, 0.7, 1, 1.1, 1.5, 3]


def scalings():
    for size, (index, scale) in itertools.product((5, 20, 21, 28), enumerate(_SCALES)):
        yield noise(1, 1, size, 41 - size), np.float32([1, 1, scale, _SCALES[index - size % 3]])


@pytest.mark.parametrize(
    "places",
    [
        *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
        *("asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
    ],
)
def test_resizing_takes_the_same_pixels(places):
    b, region = Builder(opset=19), np.float32([0, 0, -0.1, 0.2, 1, 1, 0.8, 0.9])
    x, scales = b.input("x", (1, 1, None, None)), b.input("scales", (4,))
    roundings = "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    modes = [*({"nearest_mode": name} for name in roundings), {"mode": "linear"}, {"mode": "cubic"}]
    results = [
        b.Resize(x, region, scales, coordinate_transformation_mode=places, **mode) for mode in modes
    ]
    check_all(b.build(*results), scalings())


def test_resizing_before_opset_11():
    b = Builder(opset=10)
    check_all(b.build(b.Resize(b.input("x", [None] * 4), b.input("scales", (4,)))), scalings())


def recurrent(op_type, lengths=False, **attributes):
    b, ways = Builder(), 1 + (attributes.get("direction") == "bidirectional")
    gates, count = {"RNN": (1, 1), "GRU": (3, 1), "LSTM": (4, 2)}[op_type]
    weights = [noise(ways, 9 * gates, size) / 3 for size in (3, 9)]
    results = getattr(b, op_type)(
        b.input("x", (None, 2, 3)),
        *weights,
        noise(ways, 18 * gates),
        b.input("lengths", (2,), np.int32) if lengths else "",
        *(noise(ways, 2, 9, seed=seed) for seed in range(count)),
        hidden_size=9,
        outputs=1 + count,
        **attributes,
    )
    return b.build(*results)


@pytest.mark.parametrize("op_type", ["RNN", "GRU", "LSTM"])
def test_a_sequence_of_length_0_ends_in_zeros(op_type):
    cases = (3, [0, 2]), (3, [0, 0]), (0, [0, 0]), (3, [3, 1])
    requests = [(noise(times, 2, 3), np.int32(lengths)) for times, lengths in cases]
    check_all(recurrent(op_type, lengths=True, direction="bidirectional"), requests)


@pytest.mark.parametrize("op_type", ["RNN", "GRU", "LSTM"])
def test_an_input_without_time_steps_ends_in_zeros(op_type):
    """onnxruntime does so if it is given lengths. Without, it gives stale memory or aborts."""
    x, lengths = noise(0, 2, 3), np.int32([0, 0])
    session = onnxruntime_session(recurrent(op_type, lengths=True), optimise=False)
    assert_close(Core(recurrent(op_type)).run(x), run_session(session, x, lengths))


@pytest.mark.parametrize("parameters", [{}, {"activation_alpha": [0.3], "activation_beta": [0.6]}])
@pytest.mark.parametrize("name", ["Affine", "ThresholdedRelu", "ScaledTanh", "Softsign"])
def test_the_rarer_activations(name, parameters):
    model = recurrent("LSTM", activations=["Sigmoid", name, "Tanh"], **parameters)
    check(model, noise(4, 2, 3))


def test_a_forget_gate_that_is_coupled_to_the_input_gate():
    check(recurrent("LSTM", input_forget=1), noise(4, 2, 3))


def test_a_negative_clip_clips_nothing():
    check(recurrent("RNN", clip=-1.0), noise(4, 2, 3))


def test_the_mean_of_no_rows_is_zero():
    b = Builder()
    check(b.build(b.ReduceMean(b.input("x", [None, 3]), axes=[0])), noise(0, 3))
