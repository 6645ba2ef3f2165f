"""Preparing workers ahead never gets in a request's way."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from onnx import helper

import trilane
from tests.support import devices, models
from tests.support.daemon import memfds
from tests.support.models import X
from tests.support.waiting import until

SETTINGS = {"cache_mb": 0}


def slow_to_warm():
    """Its trial run is one call to numpy of many seconds, which no checkpoint interrupts."""
    nodes = [
        helper.make_node("Expand", ["x", "shape"], ["m"]),
        helper.make_node("Einsum", ["m", "m"], ["p"], equation="ij,jk->ik"),
        helper.make_node("Einsum", ["p", "m"], ["q"], equation="ij,jk->ik"),
        helper.make_node("ReduceMean", ["q"], ["y"]),
    ]
    io = [models.tensor("x", "float32", [1])], [models.tensor("y", "float32", [1, 1])]
    return models.build(nodes, *io, shape=[8192, 8192])


def warm_lanes(stats):
    (model,) = stats["models"]
    return sorted(w["priority"] for w in stats["workers"] if model["id"] in w["models"])


@pytest.mark.parametrize(
    ("options", "lanes"),
    [
        ({}, ["mid"]),
        ({"priority": "high"}, ["high"]),
        ({"warm": ["low", trilane.Priority.HIGH]}, ["high", "low"]),
        ({"warm": []}, []),
    ],
)
def test_on_an_idle_daemon_the_lanes_are_warm_when_load_returns(daemon, client, options, lanes):
    with client.load(models.add(), device="core", **options):
        assert warm_lanes(daemon.stats()) == lanes


def test_a_busy_daemon_does_not_hold_load_up_and_warms_later(daemon, client, work):
    blocker = daemon.start_endless(work, priority="low")
    with client.load(models.add(), device="core", priority="high"):
        assert blocker.running()
        blocker.cancel()
        work.close()
        until(lambda: len((stats := daemon.stats())["models"]) == 1 and warm_lanes(stats))
        assert warm_lanes(daemon.stats()) == ["high"]


def test_a_replacement_worker_is_warmed_again(daemon, work):
    job = daemon.start_endless(work)
    pid = daemon.worker_of(job)["pid"]
    high = daemon.start_endless(work, priority="high")
    assert job.cancel() and high.cancel()
    stats = until(lambda: "mid" in warm_lanes(stats := daemon.settled()) and stats)
    assert pid not in [worker["pid"] for worker in stats["workers"]]


def test_a_request_does_not_wait_for_another_models_warm_up(daemon, client, add, work):
    blocker = daemon.start_endless(work, priority="high")
    slow = client.load(slow_to_warm(), device="core")
    blocker.cancel()

    def warming():
        return [w for w in daemon.stats()["workers"] if w["state"] == "warming"]

    in_the_product = 1.4 * 8192**2 * 4  # its operand is whole, and it has begun on its result
    (before,) = until(lambda: [w for w in warming() if (w["memory_bytes"] or 0) > in_the_product])
    for level in trilane.Priority:
        assert add.run(X, priority=level)[0][0] == 1
    assert [worker["pid"] for worker in until(warming)] == [before["pid"]]

    with pytest.raises(trilane.RequestTimeoutError):
        slow.run([0.0], timeout_ms=50)
    assert [worker["pid"] for worker in until(warming)] == [before["pid"]], "a deadline killed it"

    slow.close()
    lanes = ["high", "low", "mid", "mid"]  # The two models that are left share two workers.
    until(lambda: sorted(w["priority"] for w in daemon.settled()["workers"]) == lanes)


def test_workers_map_one_image_and_drop_it_with_the_model(daemon, client):
    def images():
        return sum("trilane-image" in memfds(process) for process in daemon.processes())

    until(lambda: images() == 0)
    with client.load(models.add(), device="core", warm=list(trilane.Priority)):
        assert until(lambda: images() == 4)  # three workers, and the broker's descriptor
    until(lambda: images() == 0)


def test_a_trial_run_that_never_ends_costs_its_worker_and_no_request(serve):
    daemon = serve(**devices.installing("stuck_on_zeros"))
    client = daemon.connect()
    with ThreadPoolExecutor() as threads:
        loading = threads.submit(client.model, "stuck_on_zeros")
        (stuck,) = until(lambda: [w for w in daemon.stats()["workers"] if w["models"]])
        model = client.model("stuck_on_zeros", warm=[], timeout_ms=None)
        assert model.run(X)[0].tolist() == [1, 2, 3, 4]
        assert loading.result().run(X, timeout_ms=None)[0].tolist() == [1, 2, 3, 4]
    with client.model("stuck_on_zeros", warm=["mid", "high"]):
        stats = daemon.settled()
    assert warm_lanes(stats) == ["high", "mid"]
    assert stuck["pid"] not in [worker["pid"] for worker in stats["workers"]]
