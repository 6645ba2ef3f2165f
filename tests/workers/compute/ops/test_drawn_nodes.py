"""What onnxruntime runs, the core runs with the same results; and it survives the rest."""

import numpy as np
import pytest

from tests.workers.compute.models import Builder, Core, check, noise
from tests.workers.compute.ops import drawn_layers  # noqa: F401
from tests.workers.compute.ops.against_engine import compare
from tests.workers.compute.ops.drawn_nodes import DRAWS
from trilane.runtime.errors import InvalidDataError

SEEDS, COMPILED = 100, 4


@pytest.mark.parametrize("draw", DRAWS, ids=lambda draw: draw.__name__)
def test_the_core_agrees_with_onnxruntime(draw):
    if draw.__name__ in ("one_hot", "products", "searches", "reductions"):
        # An earlier one answers otherwise for empty tensors, and for indices with fractions.
        pytest.importorskip("onnxruntime", "1.32")
    ran = [compare(draw, seed, compiled=seed < COMPILED) for seed in range(SEEDS)]
    assert sum(ran) > SEEDS / 3, "too few of the nodes are valid for the comparison to mean much"


@pytest.mark.parametrize(
    ("region", "image", "cause"),
    [
        ([0, 0, 2, 2], 1, "index 1"),
        ([0, 0, 2, 2], -1, "index -1"),
        ([0, np.nan, 2, 2], 0, "NaN"),
        ([-1e30, 0, 1e30, 2], 0, "65,536 pixels"),
    ],
)
def test_a_region_that_cannot_be_pooled_is_explained(region, image, cause):
    b = Builder()
    regions, images = b.input("regions", (1, 4)), b.input("images", (1,), np.int64)
    core = Core(b.build(b.RoiAlign(noise(1, 2, 4, 4), regions, images)))
    with pytest.raises(InvalidDataError, match=cause):
        core.run(np.float32([region]), np.int64([image]))


def test_a_region_far_larger_than_its_image_keeps_the_samples_within():
    b = Builder()
    y = b.RoiAlign(
        b.input("x", (1, 2, 4, 4)), np.float32([[-900, -1, 700, 3]]), [0], output_width=2
    )
    check(b.build(y), noise(1, 2, 4, 4) + 5)


def test_the_padding_of_a_grid_is_zero_beside_an_infinite_pixel():
    b = Builder()
    y = b.GridSample(b.input("x", (1, 1, 1, 1)), np.float32([[[[9, 9], [0.5, 0.5]]]]))
    (result,) = Core(b.build(y)).run(np.full((1, 1, 1, 1), np.inf, np.float32))
    assert result.ravel().tolist() == [0, np.inf]


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_puts_nan_last(largest):
    b = Builder()
    core = Core(b.build(*b.TopK(b.input("x", (2, 900)), [3], largest=largest, outputs=2)))
    x = np.full((2, 900), np.nan, np.float32)
    x[0, [7, 500]], x[1, 100:] = 1, 2
    assert core.run(x)[1].tolist() == [[7, 500, 0], [100, 101, 102]]


def test_one_model_finds_different_numbers_of_elements():
    b = Builder()
    x = b.input("x", (2, 3))
    core = Core(b.build(b.Neg(b.GatherND(x, b.Transpose(b.NonZero(b.Relu(x)))))))
    for values in (noise(2, 3), -abs(noise(2, 3)), abs(noise(2, 3)), noise(2, 3, seed=1)):
        np.testing.assert_array_equal(core.run(values)[0], -values[values > 0])
