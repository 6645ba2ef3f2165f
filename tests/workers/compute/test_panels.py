"""Weights in panels, whether or not this machine's BLAS would have them."""

import numpy as np
import pytest

from tests.workers.compute.models import Builder, assert_close, check, noise
from trilane.workers.compute.formats.image import read_image
from trilane.workers.compute.ops.panels import Panels, multiply
from trilane.workers.compute.passes import weights


@pytest.mark.parametrize("rows", [1, 17, 18, 19, 41, 300])
@pytest.mark.parametrize(
    ("depth", "columns"),
    [(1, 64), (768, 128), (770, 192), (2310, 64), (16, 96), (960, 160), (9, 1)],
)
@pytest.mark.parametrize("stack", [(), (2, 3)])
def test_the_product_is_numpys(stack, rows, depth, columns):
    x, matrices = noise(*stack, rows, depth), noise(*stack, depth, columns, seed=1)
    panels, out = Panels.to_suit(depth, columns), np.full((*stack, rows, columns), np.nan, "f")
    multiply(x, panels.arrange(matrices), out, panels)
    assert_close([out], [x @ matrices], 1e-5)


@pytest.mark.parametrize("suits", [False, True])
def test_every_kind_of_product_in_a_model(monkeypatch, suits):
    monkeypatch.setattr(weights, "blas_suits_panels", lambda: suits)
    b = Builder()
    x = b.input("x", (2, 64, 45, 43))
    for kernel, stride in ((3, 1), (1, 1), (3, 2), (1, 2)):
        x = b.Conv(x, noise(64, 64, kernel, kernel), noise(64), strides=[stride] * 2)
    x = b.Conv(x, noise(64, 1, 3, 3), group=64)
    core = check(b.build(b.MatMul(b.Flatten(x), noise(64 * 9 * 8, 128))), noise(2, 64, 45, 43))
    ops = [step.op for step in read_image(core.image).steps]
    in_panels = [op.name for op in ops if getattr(op, "panels", None)]
    assert in_panels == suits * ["WinogradConv", "Conv", "RowWinogradConv", "Conv", "Linear"]
