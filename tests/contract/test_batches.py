"""Batches, with real processes: on a Python model, on an accelerator, and on the engines."""

import concurrent.futures
import json
import urllib.request

import numpy as np
import psutil
import pytest
from onnx import helper

import trilane
from tests.support import models, real_models, scripted, tflite_files
from tests.support.accelerators import as_flags
from tests.support.daemon import Daemon
from tests.support.gateway import gateway
from tests.support.scripted import CRASH, HANG, REFUSE, WAIT, Script, rows
from tests.support.waiting import reaches, until
from trilane import RequestStatus as Status

pytestmark = pytest.mark.daemon
_FACTORIES = "doubler", "summer", "dropper", "measurer", "caller", "fanner"


@pytest.fixture(scope="module")
def shared_script(tmp_path_factory):
    return Script(tmp_path_factory.mktemp("script"))


@pytest.fixture
def script(shared_script, daemon):
    shared_script.reset()
    return shared_script


@pytest.fixture(scope="module")
def shared_daemon(shared_script):
    installed = [f"{name}={scripted.__name__}:{name}" for name in _FACTORIES]
    installed += as_flags(inner={"source": f"{scripted.__name__}:doubler", "max_batch": 8})
    settings = {"model": installed, "low_yields": False, **scripted.PLUG_INS}
    with Daemon(shared_script.env, cores=1, **settings) as daemon:
        daemon.expects_tracebacks = False
        yield daemon


@pytest.fixture(params=["python", "scripted"])
def load(request, client):
    def load(max_batch=8, client=client, **options):
        options |= {"max_batch": max_batch, "timeout_ms": None}
        if request.param == "python":
            return client.model("doubler", **options)
        return client.load(b"model", device="scripted", **options)

    return load


class Queue:
    """Holds requests in the queue, behind a HIGH one at the gate, until its block ends."""

    def __init__(self, daemon, script, model):
        self._daemon, self._script, self._model, self.jobs = daemon, script, model, []

    def __enter__(self):
        self._blocker = self._model.submit(rows(WAIT), priority="high")
        self._script.await_runs(1)
        return self

    def add(self, model, *inputs, **options):
        self.jobs.append(model.submit(*inputs, **options))
        until(lambda: sum(self._daemon.stats()["queues"].values()) == len(self.jobs))
        return self.jobs[-1]

    def __exit__(self, *_):
        self._script.reset()
        assert self._blocker.cancel()


@pytest.fixture
def queue(daemon, script):
    return lambda model: Queue(daemon, script, model)


def doubled(job):
    return (job.result()[0][:, 0] / 2).tolist()


def test_a_lone_request_runs_alone(load):
    result = load().run(rows(1, 2))
    assert result.batch_size == 1 and result[0].tolist() == [[2, 2], [4, 4]]


def test_queued_requests_of_several_apps_are_joined_up_to_max_batch(daemon, load, queue, script):
    given = [(1,), (2, 3), (4, 5), (6,), (7, 8, 9, 10), (11, 12, 13, 14, 15)]
    with daemon.connect() as other:
        both = [load(4), load(4, other)]
        with queue(both[0]) as held:
            jobs = [held.add(both[n % 2], rows(*x)) for n, x in enumerate(given)]
        assert [tuple(doubled(job)) for job in jobs] == given
    assert script.runs() == [[1, 2, 3, 6], [4, 5], [7, 8, 9, 10], [11, 12, 13, 14, 15]]
    assert [job.result().batch_size for job in jobs] == [3, 3, 1, 3, 1, 1]


def test_priorities_shapes_and_requests_without_max_batch_stay_apart(load, queue, script):
    model, plain, small = load(), load(1), load(2)
    with queue(model) as held:
        for n, level in enumerate(["low", "mid", "low", "mid"], 1):
            held.add(model, rows(n), priority=level)
        for n, each in enumerate([plain, small], 5):
            held.add(each, rows(n))
        for n in (7, 8):
            held.add(model, rows(n, width=3))
    assert [doubled(job) for job in held.jobs] == [[n] for n in range(1, 9)]
    assert script.runs() == [[2, 4], [5], [6], [7, 8], [1, 3]]


@pytest.mark.parametrize("how", ["cancel", "timeout", "leave"])
@pytest.mark.parametrize("place", [0, 1])
def test_a_member_ends_by_itself_and_spares_the_rest(daemon, load, queue, script, how, place):
    with daemon.connect() as other:
        model, its_model = load(), load(client=other)
        out = other.buffer((1, 2), "f4")
        view, options = out.array, {"timeout_ms": 3000} if how == "timeout" else {}
        with queue(model) as held:
            rest = [held.add(model, rows(1)) for _ in range(place)]
            leaver = held.add(its_model, rows(2), out=[out], **options)
            rest += [held.add(model, rows(n)) for n in (WAIT, 3)]
        (batch,) = script.await_runs(1)
        assert len(batch) == len(held.jobs) and leaver.status is Status.RUNNING
        if how != "timeout":
            leaver.cancel() if how == "cancel" else other.close()
        until(leaver.done)
        assert leaver.status is (Status.TIMED_OUT if how == "timeout" else Status.CANCELLED)
        script.open_gate()
        assert [doubled(job) for job in rest] == [[1], [WAIT], [3]][1 - place :]
        assert script.runs() == [batch] and not view.any()


def test_a_batch_ends_with_its_last_member(load, queue, script):
    model = load()
    with queue(model) as held:
        jobs = [held.add(model, rows(HANG)) for _ in range(3)]
    script.await_runs(1)
    assert all(job.cancel() for job in jobs)
    assert model.run(rows(1))[0][0, 0] == 2 and script.runs() == [[HANG] * 3, [1]]


@pytest.mark.parametrize(
    ("order", "error"),
    [
        (REFUSE, trilane.InvalidDataError),
        (CRASH, trilane.OperationFailedError),
        (HANG, concurrent.futures.CancelledError),
    ],
)
def test_one_members_bad_input_fails_no_other(load, queue, script, order, error):
    model = load()
    with queue(model) as held:
        first, bad, last = (held.add(model, rows(n)) for n in (1, order, 3))
    assert script.await_runs(1)[0] == [1, order, 3]
    if order == HANG:
        bad.cancel()
    assert doubled(first) == [1] and doubled(last) == [3] and last.result().batch_size == 1
    with pytest.raises(error):
        bad.result()


def test_a_member_whose_buffer_is_too_small_fails_alone(client, load, queue):
    model = load()
    with queue(model) as held:
        bad = held.add(model, rows(1, 2), out=[client.buffer((1, 2), "f4")])
        good = held.add(model, rows(3))
    assert doubled(good) == [3] and good.result().batch_size == 2
    assert isinstance(bad.exception(), trilane.InvalidDataError)


def test_large_outputs_and_the_shares_of_time_are_each_members_own(daemon, load, queue):
    with daemon.connect(name=f"sharer of {load().device}") as client:
        model = load(client=client, priority="low")
        inputs = np.random.default_rng(0).random((4, 1, 300_000), np.float32)
        with queue(model) as held:
            jobs = [held.add(model, x) for x in inputs]
        assert all((job.result()[0] == 2 * x).all() for job, x in zip(jobs, inputs, strict=True))
    mine = (u for u in daemon.stats()["usage"] if u["name"] == client.name)
    (usage,) = (u for u in mine if u["priority"] == "low")
    assert usage["batched"] == 4 and usage["run_ms"] == pytest.approx(jobs[0].result().run_ms)


def test_map_fills_batches(load):
    results = list(load(32).map(rows(n) for n in range(1, 2000)))
    assert [result[0][0, 0] for result in results] == list(range(2, 4000, 2))
    assert 1 < max(result.batch_size for result in results) <= 32


def test_a_batch_is_suspended_and_resumed_as_one(daemon, client, queue, script):
    model = client.model("doubler", max_batch=8, priority="low", timeout_ms=None)
    with queue(model) as held:
        jobs = [held.add(model, rows(n)) for n in (WAIT, 1, 2)]
    script.await_runs(1)
    urgent = daemon.start_endless(client.load(models.work(), device="core"), priority="high")
    worker = daemon.worker_of(reaches(jobs[0], Status.PAUSED), "paused", "low")
    until(lambda: psutil.Process(worker["pid"]).status() == psutil.STATUS_STOPPED)
    assert worker["batch_size"] == 3 and jobs[2].status is Status.PAUSED
    script.open_gate()
    assert jobs.pop().cancel() and urgent.cancel()
    assert [(doubled(job), job.result().preemptions) for job in jobs] == [([WAIT], 1), ([1], 1)]
    assert len(script.runs()) == 1


def test_outputs_without_the_batchs_rows_are_a_clear_error(client, queue):
    model = client.model("summer", max_batch=8, timeout_ms=None)
    with queue(model) as held:
        jobs = [held.add(model, rows(n)) for n in (1, 2, 3)]
    for job in jobs:
        with pytest.raises(trilane.OperationFailedError, match=r"3 rows.*'output_0'.*\(1, 2\)"):
            job.result()


def test_a_member_whose_input_makes_rows_go_missing_fails_no_other(daemon, client, queue):
    model = client.model("dropper", max_batch=8, timeout_ms=None)
    with queue(model) as held:
        jobs = [held.add(model, rows(n)) for n in (1, np.nan, 3)]
    assert [doubled(job) for job in jobs] == [[1], [], [3]]
    assert "a batch on 'dropper' failed" in daemon.log


@pytest.mark.parametrize("device", ["core", "onnxruntime"])
def test_tensors_that_cannot_have_rows_are_refused_at_load(client, device):
    total = models.build(
        [helper.make_node("ReduceMean", ["x"], ["y"], axes=[0])],
        [models.tensor("x", "f", ["n", 2])],
        [models.tensor("y", "f", [1, 2])],
    )
    for file, culprit in ((models.add(), r"input 'x'.*\(4,\)"), (total, r"output 'y'.*\(1, 2\)")):
        with pytest.raises(trilane.InvalidArgumentError, match=f"max_batch.*{culprit}"):
            client.load(file, device=device, max_batch=2)


@pytest.mark.parametrize("max_batch", [0, -1, 1.5, "2", True, None])
def test_max_batch_is_a_count(client, max_batch):
    with pytest.raises(trilane.InvalidArgumentError, match="max_batch must be a whole number"):
        client.model("doubler", max_batch=max_batch)


def test_texts_are_joined_by_their_own_rows(client, queue):
    model = client.model("measurer", max_batch=4, timeout_ms=None)
    given = [["a", "bb"], ["ccc", "d", "ee"], ["fä"], ["gg"], ["h"], [*"ijklm"]]
    with queue(client.model("doubler", timeout_ms=None)) as held:
        jobs = [held.add(model, texts) for texts in given]
    for job, texts in zip(jobs, given, strict=True):
        assert job.result()["upper"].tolist() == [text.upper() for text in texts]
        assert job.result()["length"].tolist() == list(map(len, texts))
    assert [job.result().batch_size for job in jobs] == [3, 2, 3, 3, 2, 1]


def test_a_batch_makes_calls_and_calls_make_batches(client, queue, script):
    outer = client.model("caller", max_batch=8, timeout_ms=None)
    with queue(client.model("doubler", timeout_ms=None)) as held:
        jobs = [held.add(outer, rows(n)) for n in (1, 2, 3)]
    assert [job.result()[0][0, 0] for job in jobs] == [3, 5, 7] and script.runs() == [[1, 2, 3]]
    y, largest = client.model("fanner", timeout_ms=None).run(x := rows(*range(1, 200)))
    assert (y == 2 * x).all() and 1 < largest <= 8


def test_the_operators_max_batch_joins_the_gateways_requests(daemon, client, queue, script):
    def infer(n):
        tensor = {"name": "x", "shape": [1, 2], "datatype": "FP32", "data": [n, n]}
        body = json.dumps({"inputs": [tensor], "parameters": {"timeout": 60_000_000}}).encode()
        url = f"http://127.0.0.1:{process.port}/v2/models/inner/infer"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, body) as reply:
            return json.load(reply)["outputs"][0]["data"]

    with gateway(daemon.address) as process, concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert infer(0) == [0, 0]
        with queue(client.model("doubler", timeout_ms=None)):
            answers = threads.map(infer, range(1, 5))
            until(lambda: daemon.stats()["queues"]["mid"] == 4)
        assert list(answers) == [[2 * n, 2 * n] for n in range(1, 5)]
    assert list(map(sorted, script.runs())) == [[1, 2, 3, 4]]


def test_a_reload_changes_the_operators_max_batch(serve, tmp_path):
    config, script = tmp_path / "trilane.toml", Script(tmp_path)
    entry = '[model.inner]\nsource = "tests.support.scripted:doubler"\nmax_batch = {}\n'
    config.write_text(entry.format(1))
    daemon = serve(env=script.env, config=config, **scripted.PLUG_INS)
    model = (client := daemon.connect()).model("inner", timeout_ms=None)
    config.write_text(entry.format(2))
    assert client.reload()["changed"] == ["inner"]
    with Queue(daemon, script, model) as held:
        jobs = [held.add(model, rows(n)) for n in (1, 2, 3)]
    assert [job.result().batch_size for job in jobs] == [2, 2, 1]


def test_a_version_that_an_app_stays_on_does_not_get_the_new_ones_max_batch(serve, tmp_path):
    config, script = tmp_path / "trilane.toml", Script(tmp_path)
    config.write_text('model.inner = "tests.support.scripted:summer"')
    daemon = serve(env=script.env, config=config, **scripted.PLUG_INS)
    model = (client := daemon.connect()).model("inner", timeout_ms=None)
    config.write_text('model.inner = {source = "tests.support.scripted:doubler", max_batch = 8}')
    for _ in range(2):
        assert len(client.reload()["outdated"]) == 1
    with Queue(daemon, script, model) as held:
        jobs = [held.add(model, rows(n)) for n in (1, 2, 3)]
    assert [doubled(job) for job in jobs] == script.runs() == [[1], [2], [3]]


@pytest.mark.download
@pytest.mark.parametrize("device", ["core", "onnxruntime"])
def test_minilm_gives_each_member_what_the_engine_gives_it_alone(client, queue, device):
    model = client.load(source := real_models.minilm(), device=device, max_batch=8, timeout_ms=None)
    ids = np.random.default_rng(0).integers(1000, 30000, (6, 1, 16))
    masks = (np.arange(16) < np.arange(11, 17)[:, None, None]).astype(np.int64)
    names = [spec.name for spec in model.inputs]
    feeds = [dict(zip(names, (x, m, 0 * x), strict=True)) for x, m in zip(ids, masks, strict=True)]
    with queue(client.model("doubler", timeout_ms=None)) as held:
        jobs = [held.add(model, feed) for feed in feeds]
    engine = real_models.onnxruntime_session(source)
    for job, feed in zip(jobs, feeds, strict=True):
        assert job.result().batch_size == 6
        np.testing.assert_allclose(job.result()[0], engine.run(None, feed)[0], atol=1e-4)


def test_litert_joins_rows_along_an_axis_of_any_size(client, queue):
    file = tflite_files.one_operator("ADD", [tflite_files.given(rows(0)), np.ones(1, "f")])[0]
    for index in (0, -1):
        file.subgraphs[0].tensors[index].shapeSignature = [-1, 2]
    model = client.load(tflite_files.pack(file), device="litert", max_batch=8, timeout_ms=None)
    with queue(client.model("doubler", timeout_ms=None)) as held:
        jobs = [held.add(model, rows(n)) for n in (1, 2, 3)]
    assert [(j.result()[0].tolist(), j.result().batch_size) for j in jobs] == [
        ([[n, n]], 3) for n in (2, 3, 4)
    ]
