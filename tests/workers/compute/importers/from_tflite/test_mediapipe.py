"""MediaPipe's custom operators. LiteRT has the convolution and the pools, in its default kernels.

The others are compared with what their geometry implies.
"""

import struct

import numpy as np
import pytest

from tests.support.tflite_files import Writer, result
from tests.workers.compute.importers.from_tflite.comparing import check, refusal
from tests.workers.compute.models import Core, assert_close, noise

TESTED = ["Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D", "Resampler"]
TESTED += ["Landmarks2TransformMatrix", "TransformLandmarks", "TransformTensorBilinear"]
SAME, VALID = 1, 2


@pytest.mark.parametrize(
    ("padding", "taps", "size"),
    [(SAME, 2, (10, 12)), (SAME, 3, (10, 12)), (SAME, 4, (9, 11)), (VALID, 3, (11, 13))],
)
def test_the_transposed_convolution(padding, taps, size):
    w = Writer()
    operands = w.input(noise(1, 5, 6, 3)), noise(4, taps, taps, 3), noise(4)
    fields = {"options": TESTED[0], "encoded": struct.pack("<3i", padding, 2, 2)}
    y = w.CUSTOM(*operands, to=[result(shape=(1, *size, 4))], **fields)
    assert "Conv" in check(w.build(y), w.inputs, reference=False).operators()


def pooling(shape=(1, 6, 8, 3), window=(2, 2), padding=VALID):
    """Takes x, and gives its maxima both packed and in their places."""
    w, (height, width) = Writer(), window
    encoded = struct.pack("<10i", padding, width, height, width, height, 0, 0, 0, 0, 0)
    small = [result(shape=(1, shape[1] // height, shape[2] // width, shape[3]))] * 2
    x = w.input(noise(*shape))
    largest, places = w.CUSTOM(x, to=small, options=TESTED[1], encoded=encoded)
    return w.build(largest, w.CUSTOM(largest, places, to=[x], options=TESTED[2], encoded=encoded))


@pytest.mark.parametrize("window", [(2, 2), (3, 2)])
def test_maxima_go_back_to_their_places(window):
    x = noise(1, 6, 8, 3)
    check(pooling(window=window), [x], [x.round()], reference=False)


def plane(x, y):
    """An image's two channels at any point. Bilinear sampling is exact on them."""
    return np.stack([1 + 2 * x + 3 * y, x * y], -1).astype("f")


IMAGE = plane(*np.meshgrid(np.arange(9), np.arange(7)))[None]


def test_the_resampler_takes_pixels_and_fades_to_zero_outside():
    w = Writer()
    points = np.float32([[[[0, 0], [2.25, 4.5], [8, 6], [-0.5, 0], [20, 1]]]])
    model = w.build(w.CUSTOM(w.input(IMAGE), w.input(points), options="Resampler"))
    expected = plane(*np.moveaxis(points.clip(0), -1, 0)) * np.float32([[1], [1], [1], [0.5], [0]])
    assert_close(Core(model).run(*w.inputs), [expected], 1e-6)


def cropping(version=2):
    """Takes an image, landmarks, and points of a crop of 4 by 6 around the first four landmarks."""
    w, size = Writer(), {"output_height": 4, "output_width": 6, "version": version}
    image, landmarks, points = map(w.input, (IMAGE, noise(1, 1, 1, 15), noise(1, 4, 3)))
    region = {"subset_idxs": [0, 1, 2, 3], "left_rotation_idx": 0, "right_rotation_idx": 1}
    matrix = w.CUSTOM(landmarks, options="Landmarks2TransformMatrix", **region, **size)
    crop = w.CUSTOM(image, matrix, options="TransformTensorBilinear", **size)
    return w.build(crop, w.CUSTOM(points, matrix, options="TransformLandmarks", version=version))


def test_a_crop_around_a_turned_rectangle_of_landmarks():
    origin, across, down = np.array([[3, 1], [4, 3], [-1.5, 2]])
    corners = origin + np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) @ [across, down]
    depths = np.arange(5)[:, None]
    landmarks = np.hstack([[*corners, [99, 99]], depths]).astype("f")
    points = np.hstack([[[0, 0], [6, 0], [6, 4], [0, 4]], depths[:4]]).astype("f")
    crop, placed = Core(cropping()).run(IMAGE, landmarks.reshape(1, 1, 1, 15), points[None])
    u, v = np.meshgrid((np.arange(6) + 0.5) / 6, (np.arange(4) + 0.5) / 4)
    x, y = np.moveaxis(origin + u[..., None] * across + v[..., None] * down - 0.5, -1, 0)
    assert_close([crop, placed], [plane(x, y)[None], landmarks[None, :4]], 1e-5)
    assert "'Landmarks2TransformMatrix' with version 1" in refusal(cropping(1))
