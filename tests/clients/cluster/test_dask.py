"""A real Dask cluster on loopback: two workers of one thread, each with a one-core daemon."""

import os
import tempfile

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

import trilane
import trilane.dask
from tests.clients.models.test_notes import onnx_file
from tests.support import edge_models, models, signatures
from tests.support.models import ENDLESS, QUICK, X
from tests.support.tflite_files import pack
from tests.support.waiting import until

pytestmark = [
    pytest.mark.daemon,
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs 2 cores"),
]


def local_cluster():
    """It binds loopback only, and has no dashboard."""
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        protocol="tcp",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs=quiet,
        silence_logs=100,
    )


@pytest.fixture(scope="module")
def dask():
    with local_cluster() as cluster, Client(cluster) as dask:
        yield dask


@pytest.fixture
def folder(dask):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield folder
        dask.unregister_worker_plugin("trilane")


def stats_at(address):
    with trilane.connect(address, wait_ms=30_000) as client:
        return client.stats()


def pids(dask):
    return sorted(dask.run(os.getpid).values())


def test_strings_scalars_aliases_and_metadata_cross_the_cluster(dask, folder):
    settings = edge_models.installing("repeat")
    settings["import_path"] = [str(settings["import_path"])]
    settings["model"] = dict(entry.split("=") for entry in settings["model"])
    with trilane.dask.connect(dask, f"{folder}/d", cores=1, **settings) as cluster:
        repeat = cluster.model("repeat", timeout_ms=None)
        assert repeat.inputs[0].element is str
        results = repeat.map([("é\0", 2.0), {"w": np.array(["a", ""]), "count": 3}])
        assert [result["l"].tolist() for result in results] == [["é\0é\0"], ["aaa", ""]]
        assert cluster.load(onnx_file({"stride": "32"})).metadata == {"stride": "32"}
        file = pack(signatures.several())
        signatures.check(cluster.load(file, signature="decode"), "decode")


def test_work_reaches_both_and_high_preempts_low_through_dask(dask, folder):
    addresses = {name: f"{folder}/{name}" for name in (0, 1)}

    def totals(key):
        return [stats_at(address)["totals"][key] for address in addresses.values()]

    with pytest.raises(trilane.InvalidArgumentError, match="no address for the worker"):
        trilane.dask.connect(dask, {"typo": folder})
    with trilane.dask.connect(dask, addresses, cores=1, low_yields=False) as cluster:
        add, work = cluster.load(models.add()), cluster.load(models.work(), device="core")
        assert add.inputs[0].shape == (4,)
        reused = X.copy()
        results = add.map(np.add(X, n, out=reused) for n in range(40))
        assert [result[0][0] for result in results] == list(range(1, 41))
        assert min(totals("finished")) > 0 and sum(totals("finished")) == 40

        flood = [work.submit(*ENDLESS, priority="low", timeout_ms=None) for _ in range(6)]
        until(lambda: sum(totals("open")) == 6)
        assert min(totals("open")) > 0
        urgent = work.run({"x": QUICK[0], "shape": QUICK[1]}, priority="high", timeout_ms=None)
        assert urgent.priority is trilane.Priority.HIGH and sum(totals("preemptions")) == 1
        with pytest.raises(trilane.RequestTimeoutError, match="timeout of 50 ms"):
            work.run(*QUICK, priority="low", timeout_ms=50)
        assert not any(future.done() for future in flood)
        dask.cancel(flood)
        until(lambda: sum(totals("cancelled")) == 6)

        kinds = [type(r) for r in add.map([X, X[:2], X], return_exceptions=True)]
        assert kinds == [trilane.Result, trilane.InvalidDataError, trilane.Result]
        with pytest.raises(trilane.InvalidArgumentError, match="'low', 'mid', 'high'"):
            add.submit(X, priority="urgent")
        results = add.map(X * (1 // n) for n in (1, 1, 0))
        assert [next(results)[0][1] for _ in range(2)] == [2, 2]
        with pytest.raises(ZeroDivisionError):
            next(results)
        with pytest.raises(trilane.InvalidModelError, match="HTML"):
            cluster.load(b"<html>")
        assert [len(stats_at(address)["models"]) for address in addresses.values()] == [2, 2]
    until(lambda: not any(stats_at(address)["models"] for address in addresses.values()))


def test_max_batch_reaches_the_daemon_and_batch_size_comes_back(dask, folder):
    address = f"{folder}/d"
    with trilane.dask.connect(dask, address, cores=1) as cluster:
        add = cluster.load(models.add(1, [None]), max_batch=12, timeout_ms=None)
        work = cluster.load(models.work(), device="core", timeout_ms=None)
        blocker = work.submit(*ENDLESS, priority="high")
        until(lambda: stats_at(address)["totals"]["open"] == 1)
        futures = [add.submit(X + n) for n in range(3)]
        until(lambda: stats_at(address)["queues"]["mid"] == 3)
        blocker.cancel()
        assert [(r[0][0], r.batch_size) for r in dask.gather(futures)] == [(1, 3), (2, 3), (3, 3)]


@pytest.mark.parametrize("daemons", [2, 1])
def test_a_map_finishes_with_right_results_after_a_worker_is_killed(dask, folder, daemons):
    """Where they share a daemon, it is the worker that started it."""
    dask.wait_for_workers(2)
    items = [models.job_of(96, seed) for seed in range(60)]
    with trilane.embedded(cores=1) as here:
        expected = [r[0].tobytes() for r in here.load(models.work(), device="core").map(items)]
    with trilane.dask.connect(
        dask, lambda worker: f"{folder}/{worker.name % daemons}", cores=1
    ) as cluster:
        assert len(os.listdir(folder)) == daemons
        results = cluster.load(models.work(), device="core").map(items)
        first = [next(results) for _ in range(10)]
        owner = psutil.Process(stats_at(f"{folder}/0")["pid"]).parent()
        assert owner.pid in pids(dask)
        owner.kill()
        assert [result[0].tobytes() for result in (*first, *results)] == expected
        dask.wait_for_workers(2)
