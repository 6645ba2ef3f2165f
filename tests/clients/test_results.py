"""Results, buffers, and the shared memory behind them."""

import pickle

import numpy as np
import pytest

import trilane
from tests.support import models
from tests.support.daemon import memfds
from tests.support.models import QUICK, X
from tests.support.waiting import until
from trilane import InvalidArgumentError, InvalidDataError
from trilane.clients.memory.pool import MAX_IDLE_BYTES, block_size_for


def held_bytes(client):
    app = next(app for app in client.stats()["apps"] if app["status"] in ("pending", "started"))
    return app["allocated_bytes"] - app["freed_bytes"]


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


def test_a_buffer_is_zeroed_and_used_in_place(daemon, client, add, work):
    source, target = client.buffer(4, np.float32), client.buffer([4], "float32")
    assert source.array.tolist() == [0] * 4
    blocker = daemon.start_endless(work)
    plain = X.copy()
    copied, shared = add.submit(plain), add.submit(source, out=[target])
    plain[:] = source.array[:] = 10
    blocker.cancel()
    assert copied.result()[0].tolist() == [1, 2, 3, 4]
    assert shared.result()[0].tolist() == target.array.tolist() == [11] * 4
    assert np.shares_memory(shared.result()[0], target.array)
    assert add.run(target)[0].tolist() == [12] * 4


def test_out_may_be_roomy_or_partly_left_to_trilane(client):
    model = client.load(models.sum_and_difference(), device="core")
    roomy = client.buffer(10, np.float32)
    total, difference = model.run(X, X, out=[roomy, None])
    assert total.tolist() == [0, 2, 4, 6] == roomy.array[:4].tolist()
    assert difference.tolist() == [0] * 4


def test_a_buffer_that_is_too_small_gets_the_needed_shape(client, add):
    small = client.buffer(3, np.float32)
    with pytest.raises(InvalidDataError, match=r"output 'y'.*shape \(4,\)"):
        add.submit(X, out=[small])
    with pytest.raises(InvalidDataError, match=r"output 'y'.*shape \(2, 5\)"):
        client.load(models.repeat(), device="core").run([1.0], [2, 5], out=[small])


def test_buffers_that_cannot_serve_are_refused(daemon, client, add):
    good, closed = client.buffer(4, np.float32), client.buffer(4, np.float32)
    closed.close()
    with pytest.raises(InvalidDataError, match="overlaps"):
        add.run(good, out=[good])
    with pytest.raises(InvalidDataError, match="buffer of float32, got one of float64"):
        add.run(client.buffer(4, float))
    with pytest.raises(InvalidDataError, match=r"1 output.*out has 2"):
        add.run(X, out=[good, None])
    with pytest.raises(InvalidArgumentError, match="closed"):
        add.run(closed)
    with daemon.connect() as other, pytest.raises(InvalidArgumentError, match="another client"):
        add.run(other.buffer(4, np.float32))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, -1), "f4"), ((2, None), "f4"), (2.5, "f4"), (2, object), (2, ">f4"), (2, "nonsense")],
)
def test_a_buffer_needs_a_real_shape_and_type(client, shape, dtype):
    with pytest.raises(InvalidArgumentError, match="a buffer's"):
        client.buffer(shape, dtype)


def test_closing_waits_for_the_request_and_for_views(daemon, client, add, work):
    def buffers():
        return sum("trilane-buffer" in memfds(process) for process in daemon.processes())

    blocker = daemon.start_endless(work)
    source = client.buffer(4, np.float32)
    view = source.array
    view[:] = 5
    job = add.submit(source)
    source.close()
    add.close()
    with pytest.raises(InvalidArgumentError, match="closed"):
        add.run(X)
    blocker.cancel()
    assert job.result()[0].tolist() == [6] * 4
    until(lambda: len(daemon.stats()["models"]) == 1)
    assert buffers() == 2 and view.tolist() == [5] * 4
    del view
    until(lambda: buffers() == 0)


def test_a_model_that_is_dropped_is_unregistered(daemon, client):
    client.load(models.add(), device="core").run(X)
    until(lambda: not daemon.stats()["models"])


def test_memory_is_reused_and_what_is_idle_is_bounded(client):
    add = client.load(models.add(shape=[None]), device="core", timeout_ms=None)
    for _ in range(2):
        add.run(X)
    before = client.stats()["apps"][0]["allocated_bytes"]
    for _ in range(200):
        add.run(X)
    assert client.stats()["apps"][0]["allocated_bytes"] == before
    for size in range(1_000_000, 4_000_000, 200_000):
        add.run(np.zeros(size, np.float32))
    until(lambda: held_bytes(client) <= MAX_IDLE_BYTES)


def test_a_long_queue_of_large_requests_needs_few_descriptors(daemon, client, work):
    add = client.load(models.add(shape=[50_000]), device="core", timeout_ms=None)
    blocker = daemon.start_endless(work)
    jobs = [add.submit(np.full(50_000, i, np.float32)) for i in range(500)]
    until(lambda: daemon.stats()["queues"]["mid"] == 500)
    assert memfds(daemon.processes()[0]).count("trilane-request") < 16
    blocker.cancel()
    assert all((job.result()[0] == i + 1).all() for i, job in enumerate(jobs))
    assert isinstance(work.run(*QUICK), trilane.Result)


@pytest.mark.parametrize("size", [0, 1, 256, 257, 5000, 602_112, 2**30 + 1])
def test_a_block_is_aligned_and_wastes_little(size):
    block = block_size_for(size)
    assert block % 256 == 0 and max(size, 1) <= block <= max(size * 1.25, size + 256)
