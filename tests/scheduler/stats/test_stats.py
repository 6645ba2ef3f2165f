"""The stats socket, read with plain pyzmq and msgpack."""

import os

import msgpack
import psutil
import pytest
import zmq

import trilane
from tests.support import devices, models
from tests.support.daemon import memfds
from tests.support.models import QUICK, X
from tests.support.raw import RawClient
from tests.support.waiting import until
from trilane.runtime.system import linux
from trilane.scheduler.state import Client
from trilane.scheduler.stats import counters
from trilane.scheduler.stats.report import MAX_OPEN_REQUESTS

OUTCOMES = ("finished", "timed_out", "cancelled", "failed", "rejected")


def test_the_map_shows_who_runs_who_is_suspended_and_who_waits(serve):
    daemon = serve(low_yields=False)
    assert daemon.stats()["status"] == "idle"
    client = daemon.connect(name="mapper")
    assert daemon.stats()["apps"][0]["status"] == "pending"
    work = client.load(models.work(), device="core", timeout_ms=None)
    done = work.run(*QUICK)
    low, high = (daemon.start_endless(work, priority=level) for level in ("low", "high"))
    queued = work.submit(*QUICK)
    report = until(lambda: (report := daemon.stats())["queues"]["mid"] and report)

    assert (report["status"], report["cores"]) == ("ready", 1)
    assert (report["pid"], report["version"]) == (daemon.process.pid, trilane.__version__)
    assert report["queues"] == {"low": 0, "mid": 1, "high": 0}
    counts = {"submitted": 4, "finished": 1, "preemptions": 1, "open": 3}
    assert report["totals"] == dict.fromkeys(OUTCOMES, 0) | counts
    assert [(w["priority"], w["state"], w["core"], w["request"]) for w in report["workers"]] == [
        ("high", "running", report["cpus"][0], high.id),
        ("mid", "idle", None, None),
        ("low", "paused", None, low.id),
    ]
    assert all(w["memory_bytes"] > 2**20 and w["cpu_percent"] >= 0 for w in report["workers"])
    (app,), (model,) = report["apps"], report["models"]
    assert (app["name"], app["uid"], app["pid"]) == ("mapper", os.geteuid(), os.getpid())
    assert (app["status"], app["total_requests"], app["active_requests"]) == ("started", 4, 3)
    assert [(r["id"], r["status"]) for r in report["requests"]] == [
        (high.id, "running"),
        (low.id, "paused"),
        (queued.id, "pending"),
        (done.id, "finished"),
    ]
    assert {(r["app"], r["model"]) for r in report["requests"]} == {(app["id"], model["id"])}
    assert model["device"] == "core"

    client.close()
    until(lambda: (app := daemon.stats()["apps"][0])["allocated_bytes"] == app["freed_bytes"] > 0)
    report = daemon.settled()
    (app,) = report["apps"]
    assert app["status"] == "terminated"
    usage = {row["priority"]: row for row in report["usage"]}
    assert (usage["mid"]["finished"], usage["mid"]["cancelled"]) == (1, 1)
    assert usage["high"]["preemptions_caused"] == 1 and usage["low"]["paused_ms"] > 0


def test_every_list_is_bounded(daemon, add, work):
    for number in range(counters.RECENT + 5):
        daemon.connect(name=f"visitor {number}").close()
    for _ in range(counters.RECENT + 5):
        add.run(X)
    daemon.start_endless(work)
    jobs = [add.submit(X) for _ in range(3 * MAX_OPEN_REQUESTS)]
    report = until(lambda: (report := daemon.stats())["queues"]["mid"] == len(jobs) and report)
    assert len(report["apps"]) == 1 + counters.RECENT
    assert len(report["requests"]) == MAX_OPEN_REQUESTS + counters.RECENT


def test_another_question_gets_an_error(daemon):
    with zmq.Context() as context, context.socket(zmq.REQ) as sock:
        sock.connect(f"ipc://{daemon.address}/stats")
        sock.send(b"status?")
        assert "stats" in msgpack.unpackb(sock.recv())["error"]


@pytest.mark.parametrize("end", ["resumes", "is killed"])
def test_memory_is_counted_until_a_suspended_worker_has_unmapped_it(serve, end):
    daemon = serve(low_yields=False)
    work = devices.load(daemon.connect(name="stays"), "work", "core")
    with daemon.connect(name="leaves") as leaver:
        buffer = leaver.buffer(4, "float32")
        devices.load(leaver, "add", "core").run(buffer, priority="low")
        low = daemon.start_endless(work, priority="low")
        high = daemon.start_endless(work, priority="high")
        worker = psutil.Process(daemon.worker_of(low, "paused")["pid"])
    for _ in range(counters.RECENT + 1):
        daemon.connect().close()

    def unfreed():
        (app,) = (app for app in daemon.stats()["apps"] if app["name"] == "leaves")
        assert app["status"] == "terminated"
        return app["allocated_bytes"] - app["freed_bytes"]

    assert unfreed() >= buffer.nbytes and "trilane-buffer" in memfds(worker)
    assert (high if end == "resumes" else low).cancel()
    until(lambda: not unfreed())
    until(lambda: "trilane-buffer" not in memfds(worker))


def test_the_rows_of_streams_are_bounded_and_so_are_their_counts(daemon):
    with RawClient(daemon.address) as client:
        client.hello()
        for number in range(counters.MAX_STREAM_ROWS + 10):
            client.send(["frames", f"stream {number}", "model", 1, 1, 0])
        for _ in range(5):
            client.send(["frames", "huge", "model", 1, 2**62, 2**62])
        client.send(["devices", 1])
        assert [client.receive()[0] for _ in range(2)] == ["welcome", "informed"]
    rows = daemon.stats()["streams"]
    assert len(rows) == counters.MAX_STREAM_ROWS
    assert (rows[0]["name"], rows[0]["dropped"]) == ("huge", 2**62)


def test_a_client_that_left_long_ago_is_forgotten_once_its_memory_is_free():
    record, peer = counters.Counters(), linux.Peer(1, 1)
    clients = [
        Client(number, "", b"", peer, None, trilane.Priority.LOW, allocated_bytes=1)
        for number in range(2 * counters.MAX_LINGERING)
    ]
    for client in clients:
        record.record_departure(client)
    assert (len(record.departed), len(record.lingering)) == (32, counters.MAX_LINGERING)
    for client in clients:
        client.freed_bytes = 1
    for client in clients:
        record.record_departure(client)
    assert not record.lingering
