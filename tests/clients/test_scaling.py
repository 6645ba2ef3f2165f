"""A mean and a deviation for each channel, and zero points that are no integers."""

import pickle

import numpy as np
import pytest

from tests.clients.requests.test_values import identity
from tests.clients.test_tensor_info import mirror
from tests.workers.compute.models import integers
from trilane import InvalidArgumentError, TensorInfo

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
PIXELS = integers(np.uint8, 2, 4, 3, 3)
NORMAL = (PIXELS / 255 - MEAN) / STD
FLOATS = mirror((None, 4, 3, 3), "float32", None)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"quant": (1 / 255, 0), "mean": MEAN, "std": STD.reshape(3, 1, 1)}, NORMAL),
        ({"quant": (1 / (255 * STD), list(255 * MEAN))}, NORMAL),
        ({"quant": (1 / 127.5, 127.5)}, PIXELS / 127.5 - 1),
        ({"mean": [1, 2, 3]}, PIXELS - [1.0, 2, 3]),
    ],
)
def test_pixels_go_in_normalised_and_come_out_again(client, options, expected):
    info = TensorInfo(dtype="uint8", **options)
    entering, leaving = (client.load(FLOATS, **{k: info}) for k in ("input_info", "output_info"))
    np.testing.assert_allclose(entering.run(PIXELS)[0], expected, atol=1e-6)
    np.testing.assert_array_equal(leaving.run(expected)[0], PIXELS, strict=True)
    assert (leaving.run(expected * 0 + 1e4)[0] == 255).all()


@pytest.mark.parametrize(
    ("shape", "options", "order"),
    [
        ((2, 3, 4, 3), {"layout": "NHWC", "model_layout": "NCHW"}, (0, 3, 1, 2)),
        ((None,) * 4, {"layout": "NHWC", "model_layout": "NCHW"}, (0, 3, 1, 2)),
        ((2, 4, 3, 3), {"layout": "RAW", "model_layout": "NHWC"}, (0, 1, 2, 3)),
    ],
)
def test_the_channels_are_found_in_any_layout(client, shape, options, order):
    info = TensorInfo(mean=MEAN, std=STD, **options)
    model = client.load(identity("float32", shape), input_info=info)
    given = (PIXELS / 255).reshape(-1) if options["layout"] == "RAW" else PIXELS / 255
    np.testing.assert_allclose(model.run(given)[0], NORMAL.transpose(order), atol=1e-6)


def test_features_need_no_layout_and_other_figures_make_another_model(client):
    rows = PIXELS[0, :, 0].astype(np.float32)
    models = [
        client.load(identity("float32", (None, 3)), input_info=TensorInfo(mean=mean))
        for mean in (MEAN, STD)
    ]
    for model, mean in zip(models, (MEAN, STD), strict=True):
        np.testing.assert_allclose(model.run(rows)[0], rows - mean, rtol=1e-6)


def test_a_quantised_model_gets_them_quantised(client):
    info = TensorInfo(dtype="uint8", mean=[100, 101, 102], std=4)
    model = client.load(mirror((None, 4, 3, 3), quant=(0.25, 10)), input_info=info)
    expected = np.clip(PIXELS.astype(int) - [100, 101, 102] + 10, -128, 127)
    np.testing.assert_array_equal(model.run(PIXELS)[0], expected)


def test_an_info_has_a_hash_and_a_pickle():
    info = TensorInfo(quant=[STD, 0.5], mean=MEAN, std=np.float32(2))
    same = TensorInfo(quant=(tuple(STD), 0.5), mean=list(MEAN), std=2)
    assert len({info, same, pickle.loads(pickle.dumps(info)), TensorInfo(mean=MEAN)}) == 2


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (mirror(), r"figures for 3 channels, and the shape is \(None, 3, 5, 70\)"),
        (identity("float32", (1, 3, 3)), "Add model_layout="),
        (identity("int32", (3,)), "plain int32, which holds no fractions"),
    ],
    ids=range(3),
)
def test_figures_that_suit_no_axis_are_refused_at_load(client, source, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        client.load(source, input_info=TensorInfo(mean=MEAN))


@pytest.mark.parametrize(
    "options",
    [
        {"std": [1, 0]},
        {"mean": float("nan")},
        {"mean": "1"},
        {"mean": []},
        {"mean": [[1, 2], [3, 4]]},
        {"quant": ([1, -1], 0)},
        {"mean": [1, 2], "std": [1, 2, 3]},
    ],
)
def test_bad_figures_raise_where_they_are_given(options):
    with pytest.raises(InvalidArgumentError, match=f"{list(options)[-1]} must be"):
        TensorInfo(**options)
