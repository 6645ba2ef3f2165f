"""What is particular to accelerators, on a plug-in whose runs end when the test says so."""

import io
import json

import numpy as np
import psutil
import pytest
from prometheus_client import generate_latest
from rich.console import Console

import trilane
from tests.support import models, scripted
from tests.support.accelerators import as_flags
from tests.support.daemon import is_gone
from tests.support.scripted import CRASH, HANG, WAIT, Script, rows
from tests.support.waiting import until
from trilane import RequestStatus as Status
from trilane.cli.commands.trace import save_trace
from trilane.cli.render.screen import screen
from trilane.clients.monitor.activity import Activity
from trilane.clients.monitor.metrics import registry_of
from trilane.clients.monitor.recording import record
from trilane.runtime.config.address import candidates
from trilane.scheduler.policy.turns import SPARE_CALLERS


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


@pytest.fixture
def start(serve, script):
    def start(slots=1, **settings):
        table = as_flags(npu={"backend": "scripted", "slots": slots})
        settings |= scripted.PLUG_INS
        daemon = serve(env=script.env, accelerator=table, low_yields=False, **settings)
        daemon.expects_tracebacks = False
        return daemon, daemon.connect(name="app")

    return start


def on_npu(client, file, **options):
    return client.load(file, device="npu", timeout_ms=None, **options)


def npu_of(daemon):
    return next(row for row in daemon.stats()["accelerators"] if row["name"] == "npu")


def await_queued(daemon, count):
    until(lambda: sum(npu_of(daemon)["queues"].values()) == count, f"{count} are queued")


def test_a_high_request_waits_only_for_the_run_in_progress(start, script):
    daemon, client = start()
    model = on_npu(client, b"model", priority="low")
    flood = [model.submit(rows(n)) for n in (WAIT, 1, 2, 3)]
    await_queued(daemon, 3)
    urgent = model.submit(rows(9), priority="high")
    await_queued(daemon, 4)
    assert flood[0].status is Status.RUNNING
    script.open_gate()
    assert [job.result()[0][0, 0] for job in (*flood, urgent)] == [-2, 2, 4, 6, 18]
    assert script.runs() == [[WAIT], [9], [1], [2], [3]]


def test_apps_and_priorities_share_one_process_and_one_copy_for_each_slot(start):
    daemon, _ = start(slots=2)
    loaded = [on_npu(daemon.connect(priority=p), b"model") for p in trilane.Priority]
    assert all(model.run(rows(1))[0][0, 0] == 2 for model in loaded)
    (model,) = daemon.settled()["models"]
    assert [worker["models"] for worker in npu_of(daemon)["workers"]] == [[model["id"]]] * 2
    assert not any(worker["models"] for worker in daemon.stats()["workers"])


def test_a_cancelled_run_keeps_its_process_and_sees_nothing_of_the_callers_memory(
    start, script, tmp_path
):
    daemon, client = start()
    model = on_npu(client, b"model")
    x, y = client.buffer((1, 2), "f4"), client.buffer((1, 2), "f4")

    def keeps_its_process():
        """A stall of the whole machine may make the run look as if it hung."""
        script.reset()
        x.array[:] = WAIT
        job = model.submit(x, out=[y])
        pid = daemon.worker_of(job)["pid"]
        script.await_runs(1)
        assert job.cancel()
        x.array[:] = 5
        script.open_gate()
        daemon.settled()
        return [worker["pid"] for worker in npu_of(daemon)["workers"]] == [pid]

    assert any(keeps_its_process() for _ in range(3))
    assert json.loads((tmp_path / "seen").read_text()) == [WAIT] and not y.array.any()


@pytest.mark.parametrize("order", [HANG, CRASH])
def test_a_run_that_hangs_or_crashes_costs_its_process_and_no_other_request(start, order):
    daemon, client = start()
    model, other = (on_npu(client, file) for file in (b"model", b"other"))
    process = psutil.Process(npu_of(daemon)["workers"][0]["pid"])
    bad, good = model.submit(rows(order), timeout_ms=1000), other.submit(rows(1))
    assert good.result()[0][0, 0] == 2
    assert bad.status is (Status.TIMED_OUT if order == HANG else Status.FAILED)
    assert is_gone(process) and npu_of(daemon)["lost_workers"] == 1


@pytest.mark.parametrize(
    ("file", "error", "cause"),
    [
        (b"unopenable", trilane.ResourceExhaustedError, "no room"),
        (b"fatal", trilane.OperationFailedError, "exited with status 3"),
    ],
)
def test_load_says_why_the_device_cannot_open_a_model(start, file, error, cause):
    _, client = start(power="save")
    model = on_npu(client, b"model")
    with pytest.raises(error, match=cause):
        on_npu(client, file, warm=())
    assert model.run(rows(1))[0][0, 0] == 2


def test_load_fails_if_only_some_slots_can_open_the_model(start):
    _, client = start(slots=2)
    with pytest.raises(trilane.ResourceExhaustedError, match="no room for two"):
        on_npu(client, b"large")


def test_a_load_takes_its_turn_ahead_of_a_flood_and_returns_beside_a_run_that_never_ends(
    start, script
):
    daemon, client = start()
    model = on_npu(client, b"model", priority="low")
    flood = [model.submit(rows(n)) for n in (WAIT, HANG)]
    await_queued(daemon, 1)
    other = on_npu(client, b"other", priority="low")
    assert len(npu_of(daemon)["workers"][0]["models"]) == 1
    script.open_gate()
    assert len(daemon.worker_of(flood[1])["models"]) == 2
    assert flood[1].cancel() and other.run(rows(1))[0][0, 0] == 2


def test_the_device_is_let_go_with_its_last_model(start):
    daemon, client = start()
    model = on_npu(client, b"model")
    process = psutil.Process(npu_of(daemon)["workers"][0]["pid"])
    model.close()
    until(lambda: is_gone(process))
    assert npu_of(daemon)["workers"] == [] and npu_of(daemon)["lost_workers"] == 0


def test_max_cores_leaves_a_slot_to_others(start, script):
    daemon, client = start(slots=2)
    capped = on_npu(client, b"model", max_cores=1)
    jobs = [capped.submit(rows(WAIT)) for _ in range(2)]
    await_queued(daemon, 1)
    assert on_npu(client, b"model").run(rows(1))[0][0, 0] == 2
    assert [job.status for job in jobs] == [Status.RUNNING, Status.PENDING]


def test_a_burst_is_refused(start):
    _, client = start(cores=2)
    model = client.load(models.add(), device="opaque")
    with pytest.raises(trilane.NotSupportedError, match="runs on an accelerator"):
        model.burst()


def test_a_session_keeps_its_state_through_a_step_that_costs_the_process(start):
    daemon, client = start()
    model = client.load(models.sum_and_difference(), device="opaque", timeout_ms=None)
    with model.session(state={"sum": "a"}, initial={"a": np.float32([1, 2])}) as session:
        session.run(np.float32([10, 10]))
        (row,) = (row for row in daemon.settled()["accelerators"] if row["name"] == "opaque")
        psutil.Process(pid := row["workers"][0]["pid"]).kill()
        until(lambda: str(pid) in daemon.log)
        assert session.run(np.float32([1, 1]))["difference"].tolist() == [10, 11]
        assert session.state["a"].tolist() == [12, 13]


def test_generate_gives_the_one_result(start):
    _, client = start()
    model = on_npu(client, b"model")
    assert [result[0][0, 0] for result in model.generate(rows(4))] == [8]


def test_a_reader_that_stops_reading_does_not_keep_the_slot(start):
    _, client = start()
    other, results = on_npu(client, b"model"), on_npu(client, b"endless").generate(rows(4))
    assert next(results)[0][0, 0] == 4
    assert other.run(rows(1))[0][0, 0] == 2
    with pytest.raises(trilane.RequestTimeoutError, match="a reader may be behind for only 1 s"):
        list(results)


def with_pipeline(tmp_path):
    (tmp_path / "inner").write_bytes(b"model")
    inner = as_flags(inner={"source": tmp_path / "inner", "device": "npu"})
    return {"model": [*inner, "outer=tests.support.scripted:caller"]}


def test_a_pipeline_waits_for_it_without_a_core_and_takes_only_so_many_workers(
    start, script, tmp_path
):
    daemon, client = start(**with_pipeline(tmp_path))
    outer, add = (
        client.model("outer", timeout_ms=None),
        client.load(models.add(), device="core", timeout_ms=None),
    )
    jobs = [outer.submit(rows(n)) for n in (WAIT, *range(1, 20))]
    await_queued(daemon, SPARE_CALLERS)
    assert add.run(models.X)[0][0] == 1
    states = [worker["state"] for worker in daemon.stats()["workers"]]
    assert states.count("waiting") == 1 + SPARE_CALLERS
    assert jobs[1].cancel() and jobs[-1].cancel()
    script.open_gate()
    assert [job.result()[0][0, 0] for job in jobs[2:-1]] == [2 * n + 1 for n in range(2, 19)]
    assert [1] not in script.runs()


def test_a_reload_replaces_a_model_on_it_unless_the_device_refuses_the_new_one(start, tmp_path):
    daemon, client = start(**with_pipeline(tmp_path))
    inner = client.model("inner", timeout_ms=None)
    (before,) = npu_of(daemon)["workers"][0]["models"]
    (tmp_path / "inner").write_bytes(b"unopenable")
    with pytest.raises(trilane.ResourceExhaustedError, match="no room"):
        client.reload()
    (tmp_path / "inner").write_bytes(b"newer")
    assert "inner" in client.reload()["changed"]
    assert inner.device == "npu" and inner.run(rows(1))[0][0, 0] == 2
    until(lambda: [m != before for m in npu_of(daemon)["workers"][0]["models"]] == [True])


def test_it_shows_in_the_stats_top_metrics_and_traces(start, script, tmp_path):
    daemon, client = start()
    model = on_npu(client, b"model", priority="low")
    before = daemon.stats()
    jobs = [model.submit(rows(n)) for n in (WAIT, 1, 2)]
    await_queued(daemon, 2)
    save_trace(record(candidates(daemon.address)[0], 0.05), str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (track,) = (e["tid"] for e in events if e["args"].get("name") == "npu slot 0")
    assert [e["args"]["app"] for e in events if e["ph"] == "X" and e["tid"] == track] == ["app"]

    stats, console = daemon.stats(), Console(file=io.StringIO(), width=100)
    console.print(screen(stats, activity := Activity(before, stats), 100, 40))
    (line,) = (line for line in console.file.getvalue().split("\n") if line.startswith("npu"))
    assert line.split()[2:5] == ["2", "app", "LOW"]
    assert [app.share for app in activity.apps()] == [0]
    metrics = generate_latest(registry_of(lambda: stats)).decode()
    assert 'trilane_accelerator_queued_requests{accelerator="npu",priority="low"} 2.0' in metrics

    script.open_gate()
    run_ms = sum(job.result().run_ms for job in jobs)
    (usage,) = daemon.settled()["usage"]
    assert usage["accelerator_ms"] == usage["run_ms"] == pytest.approx(run_ms)
    busy_ms = npu_of(daemon)["busy_ms"] - before["accelerators"][-1]["busy_ms"]
    assert busy_ms == pytest.approx(run_ms, abs=0.01)
