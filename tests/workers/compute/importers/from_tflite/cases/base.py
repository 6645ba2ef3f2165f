"""What the tables of cases share."""

import numpy as np
import pytest

from tests.support.tflite_files import given
from tests.workers.compute.models import integers, noise

SHAPE = (2, 6, 7, 4)
X, ROW, POSITIVE = given(noise(*SHAPE)), given(noise(4, seed=1)), given(abs(noise(*SHAPE)) + 0.1)
WHOLE = given(integers(np.int8, 3, 4).astype(np.int32))
WINDOW = {"strideH": 2, "strideW": 1, "fusedActivationFunction": 2}
SAME, VALID = 0, 1


FIELDS = ("name", "operands", "to", "options", "fields")


def case(name, *operands, to=None, options=None, **fields):
    """A custom operator's ``options`` is its name."""
    label = options if name == "CUSTOM" else name
    return pytest.param(name, operands, to, options, fields, id=label)
