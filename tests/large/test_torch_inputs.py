"""Real torch tensors as inputs."""

import numpy as np
import pytest
import torch

from tests.clients.requests.test_values import identity
from tests.support import edge_models
from trilane import InvalidDataError, TensorInfo

SETTINGS = edge_models.installing("echo", "conjugate")
GRID = torch.arange(6.0).reshape(2, 3)
FLOATS = {
    "plain": GRID,
    "strided": GRID.T.contiguous().T,
    "gradient": GRID.clone().requires_grad_() * 1,
    "parameter": torch.nn.Parameter(GRID),
    "double": GRID.double(),
    "half": GRID.half(),
    "bfloat16": GRID.bfloat16().requires_grad_(),
    "lazily negated": torch.complex(GRID, -GRID).conj().imag,
    "rows": list(GRID.clone().requires_grad_()),
    "elements": [list(row) for row in GRID.clone().requires_grad_()],
}


@pytest.fixture(scope="module")
def client(shared_daemon):
    with shared_daemon.connect() as client:
        yield client


@pytest.fixture(scope="module")
def floats(client):
    return client.load(identity("float32", (None, None)), timeout_ms=None)


@pytest.mark.parametrize("name", FLOATS)
def test_a_tensor_of_floats_arrives_as_its_values(client, floats, name):
    np.testing.assert_array_equal(floats.run(FLOATS[name])[0], GRID.numpy(), strict=True)
    assert client.model("echo").run(FLOATS[name])[0].tolist() == GRID.tolist()


def test_map_takes_the_rows_of_a_tensor(floats):
    assert [result[0][0].tolist() for result in floats.map(GRID[:, None])] == GRID.tolist()


def test_other_types_arrive_too(client):
    for tensor in (GRID.long(), GRID > 2, GRID.byte()[:0], torch.tensor(7)):
        (answer,) = client.model("echo").run(tensor)
        np.testing.assert_array_equal(answer, tensor.numpy(), strict=True)
    assert client.model("conjugate").run(torch.tensor([1j]).conj())[0].tolist() == [1j]


@pytest.mark.parametrize(
    ("tensor", "complaint"),
    [
        (GRID.long(), "int64. An array is not converted"),
        (GRID.to("meta"), "meta"),
        (GRID.to_sparse(), "to_dense"),
    ],
)
def test_what_has_no_such_values_is_refused(floats, tensor, complaint):
    with pytest.raises(InvalidDataError, match=f"needs float32, got .*{complaint}"):
        floats.run(tensor)


def test_tensors_give_a_mean_and_a_deviation():
    info = TensorInfo(mean=torch.tensor([1.0, 2, 3]).view(3, 1, 1), std=torch.tensor(2))
    assert info == TensorInfo(mean=[1, 2, 3], std=2)
