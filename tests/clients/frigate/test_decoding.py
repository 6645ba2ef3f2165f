"""From a frame to a model's input, and from its outputs to rows, without a daemon."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.detectors import TENSORFLOW_1, TENSORFLOW_2, noise, yolo_rows
from tests.support.frigate import AXES
from trilane import InvalidDataError, NotSupportedError, TensorSpec
from trilane.clients.frigate.boxes import Decoder
from trilane.clients.frigate.frames import ImageInput

BOXES = np.float32([[[0.1, 0.2, 0.3, 0.4], [0.5, 0.6, 0.7, 0.8], [0, 0, 1, 1], [0, 0, 1, 1]]])
SSD = BOXES, np.float32([[1, 16, 2, 7]]), np.float32([[0.5, 0.9, 0.3, 0.95]]), np.float32([3])
SSD_ROWS = [[16, 0.9, 0.5, 0.6, 0.7, 0.8], [1, 0.5, 0.1, 0.2, 0.3, 0.4]]


def decode(model_type, *outputs, quants=None):
    pairs = zip(outputs, quants or [None] * len(outputs), strict=True)
    specs = [TensorSpec("output", x.shape, x.dtype, quant=quant) for x, quant in pairs]
    return Decoder(model_type, specs).decode(outputs, 240, 320)


def candidates(seed, boxes, classes):
    chance = np.random.default_rng(seed)
    geometry = chance.random((boxes, 4)) * [320, 240, 200, 200]
    return np.hstack([geometry, chance.random((boxes, classes)) ** classes]).astype("f")


@pytest.mark.parametrize(("boxes", "classes"), [(2100, 80), (40, 1), (21, 80), (9, 5), (2, 3)])
def test_yolo_gives_what_onnxruntime_keeps_in_either_orientation(boxes, classes):
    for seed in range(20):
        table = candidates(seed, boxes, classes)
        table[-1, -1] = 0.5
        for output in (table[None], table.T[None], table.T):
            assert_allclose(decode("yologeneric", output), yolo_rows(table, 240, 320), atol=1e-6)


def test_yolo_boxes_may_be_fractions():
    table = candidates(0, 300, 3)
    fractions = table / np.float32([320, 240, 320, 240, 1, 1, 1])
    assert_allclose(decode("yologeneric", fractions.T[None]), yolo_rows(table, 240, 320), atol=1e-6)


def test_a_box_that_is_not_finite_costs_no_other():
    table = candidates(0, 300, 3)
    bad = np.float32([[9, 9, 9, 9, x, 0, 0] for x in (np.nan, np.inf)] + [[9, np.inf] + [1] * 5])
    rows = decode("yologeneric", np.vstack([bad, table]).T[None])
    assert_allclose(rows, yolo_rows(table, 240, 320), atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 84, 2100), (1, 84, 1)])
def test_yolo_may_find_nothing(shape):
    assert decode("yologeneric", np.zeros(shape, "f")).shape == (0, 6)


def test_rows_that_end_in_a_class_are_not_taken_for_scores():
    """As YOLOv10 gives them. Each would be a detection of class 1, with a score of 56."""
    rows = np.tile(np.float32([10, 20, 30, 40, 0.1, 56]), (1, 300, 1))
    with pytest.raises(InvalidDataError, match=r"scores up to 1.*\(1, 300, 6\)"):
        decode("yologeneric", rows)


@pytest.mark.parametrize("shape", [(), (7,), (1, 4, 4), (2, 84, 100), (1, 255, 10, 10)])
def test_yolo_refuses_other_shapes(shape):
    with pytest.raises(InvalidDataError, match="4 \\+ classes"):
        decode("yologeneric", np.zeros(shape, "f"))


def test_ssd_is_sorted_and_cut_at_its_count_in_any_order_of_outputs():
    for outputs in itertools.permutations(SSD):
        assert_allclose(decode("ssd", *outputs), SSD_ROWS, rtol=1e-6)


@pytest.mark.parametrize("order", [TENSORFLOW_1, TENSORFLOW_2])
def test_the_order_decides_where_a_score_is_a_whole_number_too(order):
    outputs = BOXES[:, :1], np.float32([[5]]), np.float32([[1]]), np.float32([1])
    assert_array_equal(decode("ssd", *(outputs[at] for at in order)), [[5, 1, *BOXES[0, 0]]])


@pytest.mark.parametrize("order", [TENSORFLOW_1, TENSORFLOW_2])
def test_ssd_outputs_may_be_quantised(order):
    quants = [(1 / 200, -100), (0.35, -128), (1 / 250, -128), (0.1, 0)]
    stored = [
        (x / s + zero).round().astype(np.int8) for x, (s, zero) in zip(SSD, quants, strict=True)
    ]
    rows = decode("ssd", *(stored[at] for at in order), quants=[quants[at] for at in order])
    assert_allclose(rows, SSD_ROWS, rtol=1e-6)


@pytest.mark.parametrize(("count", "rows"), [(0, 0), (-1, 0), (np.nan, 0), (2.98, 3), (1e30, 4)])
def test_any_count_is_safe(count, rows):
    assert len(decode("ssd", *SSD[:2], np.full((1, 4), 0.5, "f"), np.float32([count]))) == rows


def test_ssd_gives_its_best_twenty():
    scores = np.linspace(0.5, 0.9, 100, dtype="f")
    outputs = np.zeros((1, 100, 4), "f"), np.ones((1, 100), "f"), scores[None], np.float32([100])
    assert_array_equal(decode("ssd", *outputs)[:, 1], scores[::-1][:20])


@pytest.mark.parametrize(
    ("model_type", "outputs", "error", "remedy"),
    [
        ("ssd", SSD[:1], NotSupportedError, "set `model_type: yolo-generic`"),
        ("yologeneric", SSD, NotSupportedError, "set `model_type: ssd`"),
        ("yologeneric", SSD[:3], NotSupportedError, "has 3. Export"),
        ("ssd", [BOXES] * 4, InvalidDataError, "boxes, classes, scores and their count"),
    ],
)
def test_outputs_of_another_form_are_refused(model_type, outputs, error, remedy):
    with pytest.raises(error, match=remedy):
        decode(model_type, *outputs)


def image_input(shape, dtype=np.uint8):
    return ImageInput([TensorSpec("image", shape, dtype)])


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_frame_of_any_layout_suits_a_model_of_any_other(is_dynamic):
    picture = noise(0)[None]
    for ours, theirs in itertools.product(AXES.values(), repeat=2):
        wanted = picture.transpose(ours)
        shape = [None if is_dynamic and size > 3 else size for size in wanted.shape]
        pixels, *size = image_input(shape).fit(picture.transpose(theirs))
        assert_array_equal(pixels, wanted)
        assert size == [8, 16]


@pytest.mark.parametrize("shape", [None, [None] * 4])
def test_a_model_that_shows_no_layout_gets_frigates(shape):
    for axes in AXES.values():
        frame = noise(0)[None].transpose(axes)
        assert_array_equal(image_input(shape).fit(frame)[0], frame)


@pytest.mark.parametrize(
    ("shape", "dtype", "frame_dtype", "remedy"),
    [
        ((1, 3, 240, 320), "f", "f", "set `width: 320` and `height: 240`"),
        ((1, 16, 8, 3), "B", "B", "set `width: 8` and `height: 16`"),
        ((1, 3, 8, 16), "f", "B", "set `input_dtype: float`"),
        ((1, 9, 16, 3), "b", "f", "set `height: 9` and `input_dtype: int`"),
    ],
)
def test_a_frame_that_does_not_suit_names_the_settings(shape, dtype, frame_dtype, remedy):
    with pytest.raises(InvalidDataError, match=remedy):
        image_input(shape, dtype).fit(noise(0)[None].astype(frame_dtype))
