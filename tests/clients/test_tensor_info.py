"""The caller's layout and type for each tensor."""

import numpy as np
import pytest

import trilane
from tests.support import models
from tests.workers.compute.models import Builder, integers, noise
from trilane import InvalidArgumentError, InvalidDataError, TensorInfo

QUANT = 0.5, 10
PIXELS = integers(np.int8, 2, 3, 5, 70)


def mirror(shape=(None, 3, 5, 70), dtype="int8", quant=QUANT):
    """Gives its image back, by way of an operator that shows it to be one."""
    graph = trilane.Graph()
    graph.output("y", graph.max_pool(graph.input("x", shape, dtype, quant=quant), 1))
    return graph


def tiled(image, zero):
    result = np.full((len(image), 2, 3, 5, 64), zero, image.dtype)
    for channel in range(70):
        result[:, channel // 64, :, :, channel % 64] = image[..., channel]
    return result


REAL = (PIXELS.astype(np.float32) - 10) / 2
SIDES = {
    "model": (TensorInfo(layout="MODEL", dtype="model"), PIXELS),
    "nchw": (TensorInfo(layout="nchw"), PIXELS.transpose(0, 3, 1, 2)),
    "triv": (TensorInfo(layout="TRIV"), tiled(PIXELS, 10)),
    "triv2 float": (TensorInfo(layout="TRIV2", dtype=np.float32), tiled(REAL, 0)),
    "float16": (TensorInfo(dtype="float16"), REAL.astype(np.float16)),
    "nchw float64": (
        TensorInfo(layout="NCHW", dtype=float),
        REAL.astype(float).transpose(0, 3, 1, 2),
    ),
    "qasymm8": (TensorInfo(dtype="QASYMM8"), (PIXELS.astype(int) + 128).astype(np.uint8)),
    "srnpu": (
        TensorInfo(layout="srnpu", dtype="srnpu"),
        tiled((PIXELS.astype(int) + 128).astype(np.uint8), 138),
    ),
    "qsymm16": (TensorInfo(dtype="qsymm16"), PIXELS.astype(np.int16) - 10),
    **{
        name: (TensorInfo(dtype=name, quant=(0.25, 300)), (REAL * 4 + 300).astype(name))
        for name in ("int16", "uint16", "int32", "uint32", "int64", "uint64")
    },
}


@pytest.mark.parametrize("side", SIDES)
def test_each_way_in_and_out(client, side):
    info, array = SIDES[side]
    entering, leaving = (
        client.load(mirror(), **{key: info}) for key in ("input_info", "output_info")
    )
    np.testing.assert_array_equal(entering.run(array)[0], PIXELS, strict=True)
    np.testing.assert_array_equal(leaving.run(PIXELS)[0], array, strict=True)
    for spec in (entering.inputs[0], leaving.outputs[0]):
        assert (spec.shape, spec.dtype) == ((None, *array.shape[1:]), array.dtype)


def test_a_camera_frame_goes_straight_into_a_channels_first_float_model(client):
    b, frame = Builder(), integers(np.uint8, 1, 6, 8, 3)
    source = b.build(b.Relu(b.Conv(b.input("image", (1, 3, 6, 8)), noise(4, 3, 3, 3))))
    (expected,) = client.load(source).run(frame.transpose(0, 3, 1, 2) / 255)
    info = TensorInfo(layout="NHWC", dtype="uint8", quant=(1 / 255, 0))
    model = client.load(source, input_info={"image": info}, output_info=[TensorInfo(layout="NHWC")])
    assert model.inputs[0] == trilane.TensorSpec(
        "image", frame.shape, frame.dtype, "NHWC", (1 / 255, 0)
    )
    out = client.buffer((1, 4, 6, 4), np.float32)
    model.run(frame, out=[out])
    np.testing.assert_allclose(out.array, expected.transpose(0, 2, 3, 1), atol=1e-5)


def test_raw_is_flat_and_a_layout_can_be_told(client):
    x = noise(1, 2, 3, 4)
    told = TensorInfo(layout="NHWC", model_layout="NCHW")
    model = client.load(
        models.add(0, x.shape), input_info=TensorInfo(layout="raw"), output_info=told
    )
    assert (model.run(x.reshape(-1))[0] == x.transpose(0, 2, 3, 1)).all()


def test_quantising_saturates_but_plain_integers_must_fit(client):
    floats = client.load(mirror((1, 1, 1, 3)), input_info=TensorInfo(dtype="float32"))
    assert floats.run([[[[-1e9, 0.26, np.inf]]]])[0].tolist() == [[[[-128, 11, 127]]]]
    with pytest.raises(InvalidDataError, match="'x' has values from nan"):
        floats.run([[[[0, 0, np.nan]]]])
    narrow = client.load(models.add(), output_info=TensorInfo(dtype="uint8"))
    assert narrow.run([0.4, 1.6, 2, 254])[0].tolist() == [1, 3, 3, 255]
    with pytest.raises(InvalidDataError, match=r"'y' has values from 1.0 to 256.0.*uint8"):
        narrow.run([0.0, 0, 0, 255])


def test_the_conversion_outlives_a_restart(serve):
    daemon = serve()
    model = daemon.connect().load(mirror(), input_info=TensorInfo(dtype="float32"))
    daemon.kill()
    daemon.start()
    assert (model.run(REAL, timeout_ms=None)[0] == PIXELS).all()


@pytest.mark.parametrize(
    ("source", "info", "complaint"),
    [
        (mirror(), {"image": TensorInfo()}, r"entry for 'image', but the inputs are \['x'\]"),
        (mirror(), [None, TensorInfo()], "entry for 1"),
        (mirror(), {"layout": "NCHW"}, "must be a trilane.TensorInfo"),
        (mirror(), TensorInfo(dtype="uint8"), r"real values or .* stored .*quant=\(0.5, 10\)"),
        (mirror(), TensorInfo(dtype="float32", quant=(1, 0)), "quant needs an integer dtype"),
        (mirror(), TensorInfo(dtype="uint8", quant=(1, -1)), "does not fit uint8"),
        (mirror(), TensorInfo(dtype="qsymm16", quant=(1, 1)), "has no zero point"),
        (mirror(), TensorInfo(layout="raw"), "dynamic shape"),
        (mirror(), TensorInfo(model_layout="NCHW"), "has it as NHWC"),
        (mirror((1, 2, 2, None)), TensorInfo(layout="TRIV"), "fixed number of channels"),
        (
            mirror(quant=None),
            TensorInfo(quant=(1 / 255, 0)),
            "plain int8, which holds no fractions",
        ),
        (models.add(), TensorInfo(dtype="qasymm8"), "needs quant="),
        (models.add(), TensorInfo(layout="NHWC"), r"4 axes, and it has shape \(4,\)"),
        (models.add(shape=(1, 2, 3, 4)), TensorInfo(layout="NHWC"), "Add model_layout="),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_converted_is_refused_at_load(client, source, info, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        client.load(source, input_info=info)


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "HWC"},
        {"dtype": "complex64"},
        {"quant": (0, 0)},
        {"quant": 0.5},
        {"model_layout": "TRIV"},
    ],
)
def test_a_bad_info_raises_where_it_is_made(options):
    with pytest.raises(InvalidArgumentError, match=f"{next(iter(options))} must be"):
        TensorInfo(**options)
