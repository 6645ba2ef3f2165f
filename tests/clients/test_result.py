"""Results, and the arrays in them."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import trilane.aio
from tests import compatibility
from tests.support import models
from tests.support.daemon import memfds
from tests.support.models import X
from tests.support.waiting import until
from trilane import InvalidDataError


def test_a_result_is_a_sequence_that_also_indexes_by_name(client):
    result = client.load(models.sum_and_difference(), device="core").run(X, X + 1)
    total, difference = result
    assert len(result) == 2 and result.names == ("sum", "difference")
    assert result["sum"] is result[0] is total and result[-1] is difference
    assert result.as_dict() == {"sum": total, "difference": difference}
    assert "sum" in result and "product" not in result
    with pytest.raises(KeyError, match="'sum', 'difference'"):
        result["product"]
    with pytest.raises(InvalidDataError, match="2 outputs"):
        np.asarray(result)
    assert 0 < result.run_ms + result.queue_ms <= result.total_ms and result.paused_ms == 0

    twin = pickle.loads(pickle.dumps(result))
    assert twin["sum"].tolist() == [1, 3, 5, 7]
    assert (twin.id, twin.priority, twin.run_ms) == (result.id, result.priority, result.run_ms)


async def test_a_result_gives_the_cores_that_its_request_held(serve, add):
    assert add.run(X).cores == 1
    daemon = serve(cores=2, cores_per_worker=2)
    wide = daemon.connect().load(models.add(), device="core", timeout_ms=None)
    results = [wide.run(X), wide.submit(X).result(), *wide.map([X] * 40)]
    async with trilane.aio.connect(daemon.address) as client:
        results.append(await (await client.load(models.add(), device="core")).run(X))
    assert {result.cores for result in pickle.loads(pickle.dumps(results))} == {2}


def test_a_result_of_the_first_release_held_one_core():
    pickled = Path(compatibility.__file__).parent / "release1/pickles/Result.pickle"
    assert pickle.loads(pickled.read_bytes()).cores == 1


def test_the_arrays_are_the_callers_for_ever(client, add):
    first = add.run(X)
    add.run(X * 100)
    client.close()
    assert np.asarray(first).tolist() == [1, 2, 3, 4]
    assert first[0].flags.writeable and first[0].flags.owndata


def test_outputs_of_unforeseen_size_come_whole_and_the_model_runs_once(daemon, client):
    repeat = client.load(models.repeat(), device="core", timeout_ms=None)
    before = daemon.stats()["totals"]["submitted"]
    shapes = [(2, 3), (900, 700), (900, 700), (0, 5), (1, 1), (2000, 1000)]
    for value, shape in enumerate(shapes):
        for result in (repeat.run([value / 2], shape), repeat.submit([value / 2], shape).result()):
            np.testing.assert_array_equal(result[0], np.full(shape, value / 2, "f4"), strict=True)
    assert daemon.stats()["totals"]["submitted"] == before + 2 * len(shapes)
    until(lambda: not any("trilane-outputs" in memfds(p) for p in daemon.processes()))
