"""Fourier transforms and spectrograms, against onnxruntime."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.workers.compute.models import Builder, Core, assert_close, check, noise, run_onnxruntime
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
    if kind == "inverse onesided":  # onnxruntime is right only if the length suits the bins.
        forms = [(), (12, 1), (15, -2), (5, 0)]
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


@pytest.mark.parametrize("points", [5, 16])
def test_inverse_onesided_dft_cuts_or_pads_the_bins(points):
    b = Builder(opset=20)
    model = b.build(b.DFT(b.input("x", (2, 6, 2)), points, inverse=1, onesided=1))
    x = noise(2, 6, 2)
    assert_close(Core(model).run(x), ReferenceEvaluator(model).run(None, {"x": x}))


@pytest.mark.parametrize("onesided", [0, 1])
@pytest.mark.parametrize("parts", [(), (1,)], ids=["rank 2", "rank 3"])
@pytest.mark.parametrize("points", [20, 300])
def test_stft_with_a_window_a_length_or_both(points, parts, onesided):
    b = Builder()
    x = b.input("x", (None, None, *parts))
    forms = [(7, noise(points)), (3, "", points), (400, noise(points), points)]
    model = b.build(*(b.STFT(x, *form, onesided=onesided) for form in forms))
    core = check(model, noise(2, 331, *parts))
    check(model, noise(1, points, *parts))
    assert ("DFT" in core.operators()) == (points == 300)
    with pytest.raises(InvalidDataError, match="cannot fit"):
        core.run(noise(1, points - 1, *parts))


@pytest.mark.parametrize("onesided", [0, 1])
@pytest.mark.parametrize("parts", [1, 2])
def test_stft_with_everything_from_the_request(parts, onesided):
    b = Builder()
    inputs = b.input("x", (2, None, None)), b.input("step", (), np.int64), b.input("w", (None,))
    x, window = noise(2, 50, parts), noise(12)
    core = Core(b.build(b.STFT(*inputs, onesided=onesided)))
    signal = x.view(np.complex64) if parts == 2 else x
    spectra = np.fft.fft([signal[:, i : i + 12, 0] * window for i in range(0, 39, 5)]).swapaxes(
        0, 1
    )
    expected = np.stack([spectra.real, spectra.imag], -1)[:, :, : 7 if onesided else 12]
    assert_close(core.run(x, np.array(5), window), [expected])
    with pytest.raises(InvalidDataError, match="frame step"):
        core.run(x, np.array(0), window)


@pytest.mark.parametrize("dtype", [1, 7, 11])
def test_mel_weights(dtype):
    b = Builder()
    edges = b.input("low", ()), b.input("high", ())
    sizes = [(80, 400, 16000), (8, 16, 16000), (128, 2048, 22050), (40, 31, 16001)]
    model = b.build(*(b.MelWeightMatrix(*row, *edges, output_datatype=dtype) for row in sizes))
    for low, high in (0, 7600), (20, 7000), (125.5, 3800):
        core = check(model, np.array(low, np.float32), np.array(high, np.float32))
    with pytest.raises(InvalidDataError, match="needs edges"):
        core.run(np.array(0, np.float32), np.array(20_000, np.float32))


def test_stft_of_silence_has_the_phases_that_onnxruntime_gives():
    """Most of those are the phases of rounding errors, and a vocoder's sound depends on them."""
    b = Builder()
    model = b.build(b.STFT(b.input("x", (1, 20)), 5, np.float32(np.hanning(21)[:20])))
    x = np.full((1, 20), -0.03, np.float32)
    (ours,), (theirs,) = Core(model).run(x), run_onnxruntime(model, x)
    assert ours[0, 0, 0, 1] > 0 and theirs[0, 0, 0, 1] > 0
    errors = [spectrum[0, 0, 2:].ravel() for spectrum in (ours, theirs)]
    assert np.corrcoef(errors)[0, 1] > 0.9
