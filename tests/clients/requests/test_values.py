"""Inputs as people have them, with onnxruntime as the judge of what is acceptable."""

import array
import ctypes
from decimal import Decimal
from fractions import Fraction

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper
from PIL import Image

from tests.support import models
from tests.support.engine import assert_same
from trilane import InvalidDataError, TensorInfo


def identity(dtype, shape):
    tensors = ([models.tensor(name, dtype, shape)] for name in "xy")
    return models.build([helper.make_node("Identity", ["x"], ["y"])], *tensors)


def engine(source, **inputs):
    return onnxruntime.InferenceSession(source).run(None, inputs)[0]


@pytest.fixture(scope="module")
def mirror(shared_daemon):
    with shared_daemon.connect() as client:
        loaded = {}

        def load(dtype, shape=(None, None), device="core"):
            if (key := (dtype, shape, device)) not in loaded:
                loaded[key] = client.load(identity(dtype, shape), device=device, timeout_ms=None)
            return loaded[key]

        yield load


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float32", [[5, 1, 2, 3]]),
        ("float32", [[True, False]]),
        ("float32", [[2**70, np.int8(3)]]),
        ("float32", [[None, Decimal("0.1"), Fraction(1, 3), "1.5"]]),
        ("float32", [[np.array(1), np.array(2)]]),
        ("int32", [["7", Decimal(2)]]),
        ("int64", [[2.0, 2**53 + 1, True]]),
        ("uint64", [[2**64 - 1, 1]]),
        ("int64", [[1.5, -1.5]]),
        ("bool", [[0, 1, 1.0, 2, 0.5]]),
        ("float32", [np.array([5, 1], np.uint8), [2, 3]]),
        ("float32", [[2, 3], np.array([5, 1])]),
        ("uint8", [np.float32([255.5, 1])]),
    ],
)
def test_a_list_converts_by_its_values_as_in_the_engine(mirror, dtype, value):
    expected = engine(identity(dtype, (None, None)), x=value)
    np.testing.assert_array_equal(mirror(dtype).run(value)[0], expected, strict=True)


@pytest.mark.parametrize(
    ("dtype", "value", "complaint"),
    [
        ("int64", 1.5, "the value 1.5, which that type cannot hold"),
        ("uint8", [np.float32([1, 300])], "the value 300"),
        ("int64", [[float("nan")]], "the value nan"),
        ("int64", [[1, 2**70]], f"the value {2**70}"),
        ("uint64", [[np.float64(-1)]], r"the value .*-1\.0"),
        ("bool", 2, "the value 2"),
        ("int64", [[1, None]], "the value None"),
        ("float32", [[1, "picture.png"]], "the value 'picture.png'"),
        ("float32", [[1, {}]], "the value {}"),
        ("float32", [[np.complex64(1j)]], "complex64, which does not hold numbers"),
        ("float32", np.array([[5, 1]]), "int64. An array is not converted .* scaled"),
        ("float32", Image.new("L", (2, 2)), "uint8.*input_info"),
    ],
)
def test_what_would_lose_or_change_its_meaning_is_refused(mirror, dtype, value, complaint):
    with pytest.raises(InvalidDataError, match=f"needs {dtype}, got .*{complaint}"):
        mirror(dtype).run(value)


GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


class WithInterface:
    __array_interface__ = GRID.__array_interface__


class WithDlpack:
    __dlpack__, __dlpack_device__ = GRID.__dlpack__, GRID.__dlpack_device__


class WithGradient:
    """It refuses numpy as a torch tensor with ``requires_grad`` does."""

    dtype = "torch.float32"

    def __init__(self, values):
        self.values = values

    def __array__(self, *_, **__):
        raise RuntimeError("Can't call numpy() on Tensor that requires grad.")

    def detach(self):
        return self.values

    def numpy(self, *, force=False):
        return self.values if force else self.__array__()


@pytest.mark.parametrize(
    "value",
    [
        WithInterface(),
        WithDlpack(),
        WithGradient(GRID),
        [WithGradient(row) for row in GRID],
        [[WithGradient(number) for number in row] for row in GRID],
        onnxruntime.OrtValue.ortvalue_from_numpy(GRID),
        (ctypes.c_float * 3 * 2).from_buffer(GRID),
        [array.array("d", row) for row in GRID],
        (range(3), range(3, 6)),
    ],
)
def test_whatever_numpy_can_view_will_do(mirror, value):
    np.testing.assert_array_equal(mirror("float32").run(value)[0], GRID, strict=True)


def test_a_list_of_tensors_with_gradients_converts_by_its_values(mirror):
    rows = [WithGradient(row) for row in GRID]
    assert mirror("int64").run(rows)[0].tolist() == GRID.tolist()


def test_bytes_are_numbers_for_an_input_of_numbers(mirror):
    assert mirror("uint8", (None,)).run(b"\0\xff")[0].tolist() == [0, 255]


def test_a_scalar_gets_the_axes_that_it_needs(mirror):
    assert mirror("float32").run(5)[0].tolist() == [[5.0]]
    for value in (5, np.int8(5), [5], np.float32([[5]])):
        assert mirror("float32", ()).run(value)[0].item() == 5.0
    with pytest.raises(InvalidDataError, match=r"needs shape \(\), got \(2,\)"):
        mirror("float32", ()).run([1, 2])


def test_one_element_for_a_scalar_gives_the_shapes_that_onnxruntime_does(client):
    source = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 18]>
        main (float[2] x, float s, int64 n) => (scaled, clipped, next, mixed, size) {
            scaled = Mul (x, s)  clipped = Clip (x, s)  next = Add (n, n)
            real = Cast <to = 1> (n)  sum = Sum (s, real)  mixed = Tanh (sum)  size = Size (s)
        }""").SerializeToString()
    model, session = client.load(source, device="core"), onnxruntime.InferenceSession(source)
    for s, n in (((1,), ()), ((), ()), ((), (1, 1)), ((1,), (1,))):
        feed = {"x": GRID[0, :2], "s": np.full(s, 0.5, np.float32), "n": np.full(n, 3)}
        for result in (model.run(feed), model.run(*feed.values())):
            assert_same(result, session.run(None, feed), rtol=1e-6)


def test_onnxruntime_gets_any_shape_for_a_scalar_as_it_does_bare(mirror):
    for value in (GRID, GRID[0, :1], np.array(1, np.float32)):
        (answer,) = mirror("float32", (), "onnxruntime").run(value)
        np.testing.assert_array_equal(answer, engine(identity("float32", ()), x=value), strict=True)


def test_onnxruntime_spells_a_tables_missing_values_as_it_does_bare(client):
    x, y = (helper.make_tensor_value_info(name, TensorProto.STRING, [None]) for name in "xy")
    source = models.build([helper.make_node("Identity", "x", "y")], [x], [y])
    model, cells = client.load(source, timeout_ms=None), ["a", None, float("nan"), 3]
    for value in (cells, np.array(cells, object)):
        assert model.run(value)[0].tolist() == engine(source, x=value).tolist()
    for value in (np.arange(2), None, [["a"], "b"]):
        with pytest.raises(InvalidDataError, match="needs str, got an item of type"):
            model.run(value)


def test_a_picture_gets_its_batch_axis_and_a_grey_one_its_channel(client, mirror):
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    picture, model = Image.fromarray(pixels), mirror("uint8", (None, 2, 4, None))
    for value in (picture, [picture]):
        np.testing.assert_array_equal(model.run(value)[0], pixels[None])
    np.testing.assert_array_equal(model.run(picture.getchannel(0))[0], pixels[None, ..., :1])
    with pytest.raises(InvalidDataError, match=r"got \(4, 2, 3\).* resize and convert"):
        model.run(picture.resize((2, 4)))
    info = TensorInfo(layout="NHWC", model_layout="NCHW", dtype="uint8", std=255)
    scaled = client.load(identity("float32", (1, 3, 2, 4)), input_info=info).run(picture)[0]
    np.testing.assert_allclose(scaled[0], pixels.transpose(2, 0, 1) / 255, rtol=1e-6)


@pytest.mark.parametrize("device", ["core", "onnxruntime"])
def test_overriding_a_default_is_refused_with_the_reason(client, device):
    x, bias, y = (models.tensor(name, "float32", [4]) for name in ("x", "bias", "y"))
    add = helper.make_node("Add", ["x", "bias"], ["y"])
    model = client.load(models.build([add], [x, bias], [y], bias=models.X), device=device)
    assert model.run({"x": models.X, "bias": None})[0].tolist() == [0, 2, 4, 6]
    for inputs in ([{"x": models.X, "bias": models.X}], [models.X, models.X]):
        with pytest.raises(
            InvalidDataError, match=r"'bias' cannot be overridden, since .*constant"
        ):
            model.run(*inputs)
    with pytest.raises(InvalidDataError, match=r"'bais' is unknown\.$"):
        model.run({"x": models.X, "bais": models.X})
