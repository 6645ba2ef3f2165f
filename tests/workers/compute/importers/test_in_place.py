"""Large weights are read from the file's own bytes, and mean what protobuf would make of them."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support import models
from trilane import InvalidModelError
from trilane.workers.compute.importers.from_onnx.in_place import with_itself, without_weights
from trilane.workers.compute.importers.from_onnx.model import external_file_names, parse
from trilane.workers.compute.importers.from_onnx.tensors import read_tensor

A, B, C = np.random.default_rng(0).random((3, 200, 100), np.float32)


def weights_everywhere():
    y = models.tensor("y", np.float32, None)
    branch = helper.make_graph([], "branch", [], [y], [numpy_helper.from_array(C, "y")])
    nodes = [
        helper.make_node("Constant", [], ["b"], value=numpy_helper.from_array(B)),
        helper.make_node("If", ["flag"], ["y"], then_branch=branch),
    ]
    return memoryview(models.build(nodes, [], [y], flag=True, a=A))


def test_initialisers_constants_and_branches_keep_their_weights_in_the_file():
    data = weights_everywhere()
    assert len(without_weights(data)) < 1000
    model = parse(data, 16)
    assert external_file_names(model) == []
    constant, branch = (node.attribute[0] for node in model.graph.node)
    tensors = model.graph.initializer[1], constant.t, branch.g.initializer[0]
    for tensor, expected in zip(tensors, (A, B, C), strict=True):
        array = read_tensor(tensor, with_itself(data, {}))
        np.testing.assert_array_equal(array, expected)
        assert np.shares_memory(array, np.frombuffer(data, np.uint8))


def test_a_tensor_that_is_external_stays_so_despite_its_raw_data():
    model = onnx.load_from_string(bytes(weights_everywhere()))
    onnx.external_data_helper.set_external_data(model.graph.initializer[1], "other")
    assert external_file_names(parse(memoryview(model.SerializeToString()), 16)) == ["other"]


@pytest.mark.parametrize("kept", [70_000, 170_000, -1])
def test_a_truncated_file_is_refused(kept):
    with pytest.raises(InvalidModelError, match="truncated"):
        parse(weights_everywhere()[:kept], 16)
