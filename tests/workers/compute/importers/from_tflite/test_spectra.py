"""TFLite's Fourier transform and complex tensors."""

import numpy as np
import pytest

from tests.support.tflite_files import Writer, result
from tests.workers.compute.importers.from_tflite import programs
from tests.workers.compute.importers.from_tflite.comparing import check, refusal
from tests.workers.compute.models import noise
from trilane.workers.backends.core import is_mostly_native
from trilane.workers.backends.source import ModelSource

TESTED = ["RFFT2D", "REAL", "IMAG", "COMPLEX_ABS"]


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [((2, 1, 12), (1, 16)), ((2, 3, 1, 40), (1, 32)), ((2, 5, 8), (4, 8)), ((2, 3, 6), (8, 8))],
)
def test_a_transform_pads_or_cuts_its_input(shape, lengths):
    check(programs.spectrum(shape, lengths), [noise(*shape)])


def test_auto_gives_a_spectrogram_to_the_core():
    assert is_mostly_native(ModelSource(memoryview(programs.spectrum((98, 1, 400), (1, 512)))))


def test_complex_constants_and_casts():
    w = Writer()
    z = w.CAST(w.input(noise(2, 3)), to=[result(np.complex64)])
    z = w.MUL(z, (noise(3) + 1j * noise(3, seed=1)).astype(np.complex64))
    check(w.build(w.IMAG(z, to=[result()]), w.CAST(z, to=[result()])), w.inputs)


def test_a_complex_output_is_refused():
    w = Writer()
    z = w.RFFT2D(w.input(noise(1, 8)), [1, 8], to=[result(np.complex64)])
    assert "type complex64 (output" in refusal(w.build(z))
