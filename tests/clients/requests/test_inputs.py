"""What a model accepts, and how it says no."""

import numpy as np
import pytest

import trilane
from tests.support import models
from tests.support.models import X
from trilane import InvalidArgumentError, InvalidDataError, NotiMode, Priority

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture(scope="module")
def adders(shared_daemon):
    """One model for each type, which adds 1 to a matrix."""
    with shared_daemon.connect() as client:
        yield {
            name: client.load(models.add(1, [None, None], name), device="core", timeout_ms=None)
            for name in ("float32", "int32", "int64")
        }


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "given",
    [
        GRID.T,
        GRID[::-1, ::-1],
        GRID[::2, 1::3],
        np.broadcast_to(GRID[0], (5, 6)),
        np.asfortranarray(GRID),
        read_only(GRID),
        GRID.astype(">f4"),
        GRID.astype(np.float64),
        GRID.astype(np.float16),
        GRID.tolist(),
        memoryview(GRID),
        np.frombuffer(b"\0" + GRID.tobytes(), np.float32, offset=1).reshape(4, 6),
        np.empty((0, 3)),
        [[]],
    ],
)
def test_any_array_like_gives_what_a_contiguous_copy_does(adders, given):
    (answer,) = adders["float32"].run(given)
    np.testing.assert_array_equal(answer, np.array(given, np.float32) + 1, strict=True)


@pytest.mark.parametrize("given", [2.5, np.float64(2.5), np.array(2.5, np.float32)])
def test_a_scalar_stays_without_axes(client, given):
    (answer,) = client.load(models.add(shape=[]), device="core").run(given)
    assert isinstance(answer, np.ndarray) and answer.shape == () and answer == 3.5


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        ("int32", [[-(2**31), 2**31 - 2]]),
        ("int32", np.array([[3, 255]], np.uint8)),
        ("int64", np.array([[0, 2**63 - 2]], np.uint64)),
    ],
)
def test_integers_convert_where_they_fit(adders, dtype, given):
    assert adders[dtype].run(given)[0].tolist() == [[int(n) + 1 for n in given[0]]]


@pytest.mark.parametrize(
    ("dtype", "given", "complaint"),
    [
        ("float32", np.zeros((2, 2), np.uint8), "needs float32, got uint8"),
        ("float32", np.zeros((2, 2), np.int32), "needs float32, got int32"),
        ("float32", np.zeros((2, 2), bool), "needs float32, got bool"),
        ("float32", np.zeros((2, 2), complex), "needs float32, got complex128"),
        ("float32", "picture.png", "needs float32, got a str"),
        ("float32", None, "needs float32, got a NoneType"),
        ("float32", [[1.0, 2.0], [3.0]], "got a list that is none"),
        ("float32", np.zeros(3, np.float32), r"shape \(None, None\), got \(3,\).*array\[None\]"),
        ("int32", GRID, "needs int32, got float32"),
        ("int32", [[2**31]], "from 2147483648 to 2147483648, which do not fit"),
        ("int64", np.array([[2**63]], np.uint64), "do not fit"),
    ],
)
def test_anything_else_is_refused_by_name(adders, dtype, given, complaint):
    for call in (adders[dtype].run, adders[dtype].submit):
        with pytest.raises(InvalidDataError, match=f"input 'x' of 'model' .*{complaint}"):
            call(given)


def test_a_picture_with_its_channels_last_gets_the_remedy(client):
    model = client.load(models.add(shape=[1, 3, 8, 8]), device="core")
    with pytest.raises(InvalidDataError, match=r"transpose\(0, 3, 1, 2\)"):
        model.run(np.zeros((1, 8, 8, 3), np.float32))


def test_inputs_are_positional_or_one_mapping(client):
    model = client.load(models.sum_and_difference(), device="core", timeout_ms=None)
    assert [(s.name, s.shape, s.dtype) for s in model.inputs] == [
        ("a", (None,), np.float32),
        ("b", (None,), np.float32),
    ]
    assert model.run([5.0], [3.0])["difference"] == model.run({"b": [3.0], "a": [5.0]})[1] == 2
    with pytest.raises(InvalidDataError, match=r"takes 2 inputs \('a', 'b'\), got 1"):
        model.run(X)
    with pytest.raises(InvalidDataError, match="'b' is missing and 'c' is unknown"):
        model.run({"a": X, "c": X})
    with pytest.raises(InvalidDataError, match=r"\b4\b.*\b3\b|\b3\b.*\b4\b"):
        model.run(X, X[:3])
    assert model.run(X, X)["sum"].tolist() == [0, 2, 4, 6]


def test_constraints_inherit_from_model_and_client(daemon):
    with daemon.connect(priority="Low") as client:
        plain = client.load(models.add(), device="core")
        assert (plain.priority, plain.timeout_ms) == (Priority.LOW, 3000)
        assert (plain.notimode, plain.device) == (NotiMode.INTERRUPT, "core")
        assert plain.run(X).priority is Priority.LOW
        hasty = client.load(models.add(), device="core", priority="HIGH", timeout_ms=1e-6)
        with pytest.raises(trilane.RequestTimeoutError):
            hasty.run(X, priority="mid")
        assert hasty.run(X, timeout_ms=None).priority is Priority.HIGH
        assert hasty.run(X, timeout_ms=None, priority=Priority.MID).priority is Priority.MID


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"priority": "urgent"}, "one of 'low', 'mid', 'high', got 'urgent'"),
        ({"priority": 1}, "one of 'low', 'mid', 'high', got 1"),
        ({"notimode": "spin"}, "one of 'interrupt', 'polling'"),
        ({"timeout": 5}, "unknown option 'timeout'.*timeout_ms"),
        ({"callback": "print"}, "callback must be"),
        ({"out": np.zeros(4)}, "out must be a list"),
    ],
)
def test_bad_options_raise_at_the_call(add, options, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        add.submit(X, **options)


def test_inputs_that_differ_from_the_last_ones_are_checked_anew(add):
    for wrong in ((X[:3],), (X[None],), (X.astype(np.int32),), (X, X), ()):
        assert add.run(X)[0][0] == 1
        with pytest.raises(InvalidDataError):
            add.run(*wrong)
