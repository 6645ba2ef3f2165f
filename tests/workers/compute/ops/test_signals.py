"""Fourier transforms and spectrograms, against onnxruntime."""

import numpy as np
import pytest

from tests.workers.compute.models import Builder, Core, check, noise
from trilane.runtime.errors import InvalidDataError, ResourceExhaustedError

KINDS = {
    "real": (1, {}),
    "complex": (2, {}),
    "onesided": (1, {"onesided": 1}),
    "inverse": (2, {"inverse": 1}),
    "inverse of real": (1, {"inverse": 1}),
    "inverse onesided": (2, {"inverse": 1, "onesided": 1}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_dft_of_any_length_along_any_axis(kind):
    parts, attributes = KINDS[kind]
    b = Builder(opset=20)
    x = b.input("x", (None, None, 8, parts))
    forms = [(), (7, 1), (5, -2), (16, 1), (13, 0), (4, -3)]
    check(b.build(*(b.DFT(x, *form, **attributes) for form in forms)), noise(3, 7, 8, parts))


def test_dft_before_opset_20_takes_the_second_axis():
    b = Builder(opset=17)
    x = b.input("x", (2, 6, 5, 1), np.float64)
    check(b.build(b.DFT(x), b.DFT(x, axis=2)), np.float64(noise(2, 6, 5, 1)))


def test_dft_with_a_length_and_an_axis_from_the_request():
    b = Builder(opset=20)
    inputs = b.input("x", (None,) * 4), b.input("n", (), np.int32), b.input("axis", (), np.int64)
    x, model = noise(300, 4, 500, 2), b.build(b.DFT(*inputs))
    for axis in range(3):
        core = check(model, x, np.array(256 if axis != 1 else 4, np.int32), np.array(axis))
    for length, axis in (0, 1), (4, 3), (4, -5):
        with pytest.raises(InvalidDataError):
            core.run(x, np.array(length, np.int32), np.array(axis))
    with pytest.raises(ResourceExhaustedError):
        core.run(x[:1, :1, :1], np.array(2**26 + 1, np.int32), np.array(0))
