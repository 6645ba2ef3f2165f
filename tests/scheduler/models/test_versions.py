"""Which version of an installed model a request gets, before and after a reload."""

import contextlib
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil
import pytest

import trilane
from tests.support import models
from tests.support.daemon import holdings
from tests.support.gateway import gateway
from tests.support.models import ENDLESS, X
from tests.support.raw import FAILED, FINISHED, INPUTS, OUTPUTS, RawClient
from tests.support.site import factory
from tests.support.waiting import until
from trilane import TensorInfo

KINDS = pytest.mark.parametrize("version", [models.add, factory], ids=["file", "python"])


def added_by(model, x=X):
    return model.run(x, timeout_ms=None)[0][0] - x[0]


def versions(daemon, name):
    return [row["id"] for row in daemon.stats()["models"] if row["name"] == name]


def labelled(amount, label):
    model = onnx.load_from_string(models.add(amount))
    onnx.helper.set_model_props(model, {"label": label})
    return model.SerializeToString()


def test_handles_follow_with_their_conversions_and_metadata(start, site):
    daemon, client = start(m=labelled(1, "one"))
    plain = client.model("m")
    scaled = client.model("m", input_info=TensorInfo(dtype="uint8", quant=(0.5, 0)))
    buffers = [client.buffer(4, np.float32) for _ in range(2)]
    bound = plain.request(buffers[:1], buffers[1:])
    assert scaled.run(np.full(4, 6, np.uint8))[0][0] == 4 and scaled.metadata == {"label": "one"}
    site.install(m=labelled(2, "two"))
    assert client.reload()["changed"] == ["m"]
    assert added_by(plain) == bound.run()[0][0] == 2
    assert scaled.run(np.full(4, 6, np.uint8))[0][0] == 5
    assert plain.metadata == scaled.metadata == {"label": "two"}
    assert len(versions(daemon, "m")) == 2  # one as it is, and one converted


def test_a_released_client_follows_and_is_sent_nothing_new(start, site):
    daemon, client = start(m=models.add(1))
    with RawClient(daemon.address) as raw:
        raw.hello()
        segment = raw.attach(1, bytes(128))
        raw.send(["use", 1, "m", [1]])
        assert [raw.receive()[0] for _ in range(2)] == ["welcome", "loaded"]
        for request, amount in enumerate([2, None, 3]):
            site.install(m=amount and models.add(amount))
            client.reload()
            assert raw.ask(request, 1, INPUTS, OUTPUTS)[0] == (FINISHED if amount else FAILED)
            assert not amount or np.frombuffer(segment[64:68], np.float32) == amount


@KINDS
def test_open_requests_finish_on_the_old_version_which_then_goes(start, site, version):
    daemon, client = start(m=version(1))
    model, (old,) = client.model("m", priority="low", timeout_ms=None), versions(daemon, "m")
    blocker = daemon.start_endless(client.load(models.work(), device="core", priority="high"))
    before = [model.submit(X) for _ in range(3)]
    until(lambda: daemon.stats()["totals"]["open"] == 4)
    site.install(m=version(2))
    assert client.reload()["cold"] == ["m"]  # HIGH work leaves no core for its warm-up.
    after = model.submit(X)
    assert old in versions(daemon, "m")
    blocker.cancel()
    assert [job.result()[0][0] for job in (*before, after)] == [1, 1, 1, 2]
    until(lambda: old not in versions(daemon, "m"))


def test_a_burst_keeps_its_version(start, site):
    daemon, client = start({"cores": 2}, m=models.add(1))
    model = client.model("m", priority="high", timeout_ms=None)
    with model.burst() as burst:
        site.install(m=models.add(2))
        client.reload()
        assert (burst.run(X)[0][0], added_by(model)) == (1, 2)
    until(lambda: len(versions(daemon, "m")) == 1)


def test_a_map_changes_version_once(start, site):
    _, client = start(m=models.add(1))
    model, amounts = client.model("m"), []
    site.install(m=models.add(2))
    with ThreadPoolExecutor() as threads:
        reloading = threads.submit(client.reload)
        items = (X for _ in iter(lambda: reloading.done() and amounts[-1:] == [2], True))
        for result in model.map(items):
            amounts.append(result[0][0])
    assert amounts == sorted(amounts) and amounts[-1] == 2


@pytest.mark.parametrize("flood", ["low", "mid"])
def test_a_new_version_is_warm_before_the_swap_even_under_a_flood(start, site, flood):
    daemon, client = start(m=factory(1))
    model = client.model("m", priority="high")
    work = client.load(models.work(), device="core", priority=flood, timeout_ms=None)
    work.submit(*ENDLESS)
    site.install(m=factory(2))
    assert client.reload()["cold"] == []
    (new,) = versions(daemon, "m")
    assert [w["priority"] for w in daemon.stats()["workers"] if new in w["models"]] == ["high"]
    assert added_by(model) == 2


def test_a_handle_whose_tensors_differ_stays_until_it_is_closed(start, site):
    daemon, client = start(m=models.add(1))
    old, by_name = client.model("m"), client.model("m", input_info={"x": TensorInfo(dtype="int8")})
    site.install(m=models.sum_and_difference())
    assert client.reload()["outdated"] == [("test", "m")]
    assert added_by(old) == added_by(by_name, X.astype(np.int8)) == 1
    assert client.model("m").run(X, X)["sum"].tolist() == (2 * X).tolist()
    by_name.close()
    site.install(m=models.add(3))
    assert client.reload()["outdated"] == [] and added_by(old) == 3
    until(lambda: len(versions(daemon, "m")) == 1)


def test_a_conversion_can_hide_a_change_of_type(start, site):
    _, client = start(m=models.add(1))
    floats = TensorInfo(dtype="float32")
    model = client.model("m", input_info=floats, output_info=floats)
    site.install(m=models.add(2, dtype=np.float16))
    assert client.reload()["outdated"] == [] and added_by(model) == 2


def test_a_removed_model_fails_its_requests_until_it_is_back(start, site):
    daemon, client = start(m=models.add(1))
    model = client.model("m")
    site.install(m=None)
    assert client.reload()["removed"] == ["m"]
    assert daemon.stats()["installed"] == daemon.stats()["models"] == []
    with pytest.raises(trilane.InvalidArgumentError, match="a reload has removed the model 'm'"):
        model.run(X)
    site.install(m=models.sum_and_difference())
    assert client.reload()["added"] == ["m"]
    with pytest.raises(trilane.InvalidArgumentError, match="back with other tensors"):
        model.run(X)
    site.install(m=models.add(2))
    client.reload()
    assert added_by(model) == 2


def test_handles_that_are_made_during_reloads_all_follow(start, site):
    daemon, client = start(m=models.add(0))
    other, stop, made = daemon.connect(), threading.Event(), []

    def make_handles():
        while not stop.is_set():
            info = TensorInfo(dtype="float64") if len(made) % 2 else None
            made.append(other.model("m", input_info=info))
            del made[:-20]

    with ThreadPoolExecutor() as threads:
        making = threads.submit(make_handles)
        try:
            for amount in range(1, 6):
                site.install(m=models.add(amount))
                client.reload()
                assert {added_by(model) for model in made[-4:]} <= {amount}
        finally:
            stop.set()
        making.result()
    assert {added_by(model) for model in made} == {5}


def test_the_gateway_serves_each_change_at_once(start, site):
    daemon, client = start(m=models.add(1))
    with gateway(daemon.address) as server:

        def infer(name, size=4):
            tensor = {"name": "x", "shape": [size], "datatype": "FP32", "data": [0] * size}
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as web:
                web.request("POST", f"/v2/models/{name}/infer", json.dumps({"inputs": [tensor]}))
                answer = web.getresponse()
                body = json.load(answer)
            return body["outputs"][0]["data"] if answer.status == 200 else answer.status

        assert (infer("m"), infer("n")) == ([1] * 4, 404)
        site.install(m=models.add(2), n=models.add(3))
        client.reload()
        assert (infer("m"), infer("n")) == ([2] * 4, [3] * 4)
        site.install(m=models.add(4, [2]), n=None)
        client.reload()
        until(lambda: len(daemon.stats()["models"]) == 1, "the gateway has let the old one go")
        assert (infer("m", 2), infer("n")) == ([4] * 2, 404)


def steady_holdings(daemon):
    """A worker unmaps memory in its own time, so two looks must agree."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return (held := holdings(daemon)) == holdings(daemon) and held


@KINDS
def test_a_hundred_reloads_under_a_camera_fail_no_request_and_leave_nothing(start, site, version):
    daemon, client = start({"cache_mb": 0}, m=version(0))
    camera = daemon.connect(priority="high").model("m", timeout_ms=None)
    # Two threads on one client would open a second direct connection whenever they first met.
    probe = daemon.connect(priority="high").model("m", timeout_ms=None)
    stop, seen = threading.Event(), [added_by(camera)]

    def film():
        while not stop.wait(0.01):
            seen.append(added_by(camera))

    def reload(amounts):
        stop.clear()
        with ThreadPoolExecutor() as threads:
            filming = threads.submit(film)
            try:
                for amount in amounts:
                    site.install(m=version(amount))
                    assert client.reload()["changed"] == ["m"] and added_by(probe) == amount
            finally:
                stop.set()
            filming.result()
        # A reload brings a new worker, which maps a client's memory at its first request.
        assert added_by(camera) == amounts[-1]

    def has_only(workers):
        return len(daemon.stats()["workers"]) == workers and steady_holdings(daemon)

    reload([1, 2])
    before = until(lambda: has_only(3))
    reload(range(3, 103))
    assert seen == sorted(seen) and daemon.stats()["totals"]["failed"] == 0
    with contextlib.suppress(AssertionError):  # The comparison below says more.
        until(lambda: has_only(3) == before)
    assert has_only(3) == before and len(daemon.stats()["models"]) == 1
