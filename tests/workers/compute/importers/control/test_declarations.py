"""Sparse initialisers and named dimensions, against onnxruntime."""

import numpy as np
import onnx
import pytest

from tests.workers.compute.importers.control.models import parsed
from tests.workers.compute.models import check, noise


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initialiser(indices):
    model = onnx.load_from_string(parsed("main (float[2, 3] x) => (y) { y = Add (x, w) }"))
    parts = (
        onnx.numpy_helper.from_array(noise(2), "w"),
        onnx.numpy_helper.from_array(np.array(indices)),
    )
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 3]))
    check(model.SerializeToString(), noise(2, 3))


@pytest.mark.parametrize("rows", [(1, 3), (3, 1), (3, 3)])
@pytest.mark.parametrize("columns", [(1, 20), (20, 1), (20, 20)])
def test_dimensions_of_one_name_may_differ(rows, columns):
    model = parsed("""
        main (float[n, m] a, float[n, m] b) => (y, z) {
            s = Add (a, b)  y = Relu (s)  z = Shape (b)
        }""")
    check(model, *map(noise, rows, columns))
