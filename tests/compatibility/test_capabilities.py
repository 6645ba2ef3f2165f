"""A client with a daemon that has a capability, and with one that lacks it."""

import signal
import sys
import threading

import msgpack
import numpy as np
import pytest

import trilane
import trilane.aio
from tests.compatibility import wire
from tests.support import devices, models, stateful_models
from tests.support.models import X
from tests.support.waiting import until
from trilane import InvalidArgumentError, NotSupportedError, Priority, UnavailableError

SETTINGS = devices.installing("add", "echo")

WITHOUT_CAPABILITIES = """
import runpy
from trilane.runtime.protocol import client

client.CAPABILITIES = ()
runpy.run_module("trilane", run_name="__main__")
"""


@pytest.fixture
def downgrade(monkeypatch):
    """Has the daemons that start from then on list no capability, as the first release's do."""
    command = [sys.executable, "-c", WITHOUT_CAPABILITIES]
    return lambda: monkeypatch.setattr("tests.support.daemon.TRILANE", command)


def is_down(model):
    return isinstance(model.submit(X).exception(), UnavailableError)


def sent(steps, tag):
    return [step["fields"] for step in steps if step["tag"] == tag]


def test_both_greetings_list_their_capabilities(daemon):
    with wire.recording() as steps:
        daemon.connect().close()
    assert [step["tag"] for step in steps] == ["hello", "welcome"]
    assert all("max_cores" in msgpack.unpackb(bytes.fromhex(s["bytes"]))[-1] for s in steps)


async def test_the_cap_goes_with_each_load_and_use(daemon):
    with wire.recording() as steps:
        async with trilane.aio.connect(daemon.address) as client:
            loaded = await client.load(models.add(), device="core", max_cores=np.int64(1))
            used = await client.model("add", max_cores=2)
            free = await client.model("add")
    assert [model.max_cores for model in (loaded, used, free)] == [1, 2, None]
    assert [f["max_cores"] for f in (*sent(steps, "load"), *sent(steps, "use"))] == [1, 2, None]


@pytest.mark.parametrize("cap", [0, -1, 1.5, "2", True])
def test_a_cap_is_a_whole_number_from_one(client, cap):
    with pytest.raises(InvalidArgumentError, match="max_cores must be a whole number from 1"):
        client.model("add", max_cores=cap)


@pytest.mark.parametrize(
    ("priority", "warm", "expected"),
    [("low", None, Priority.LOW), ("high", [], Priority.HIGH), ("low", ["mid"], Priority.MID)],
)
def test_a_load_has_the_highest_priority_of_its_model(daemon, priority, warm, expected):
    with wire.recording() as steps, daemon.connect() as client:
        client.load(models.add(), device="core", priority=priority, warm=warm)
    assert [fields["priority"] for fields in sent(steps, "load")] == [expected]


def test_a_daemon_that_would_ignore_an_option_is_not_asked(serve, downgrade, tmp_path):
    downgrade()
    client = serve(**SETTINGS).connect()
    (large := tmp_path / "large.onnx").write_bytes(models.add(np.ones(2**22), [2**22]))
    for source in (models.add(), large):
        with pytest.raises(NotSupportedError, match="older release, which lacks max_cores"):
            client.load(source, max_cores=1)
        with pytest.raises(NotSupportedError, match="lacks the choice of a signature"):
            client.load(source, signature="decode")
        with pytest.raises(NotSupportedError, match="older release, which lacks max_batch"):
            client.load(source, max_batch=2)
    with pytest.raises(NotSupportedError, match="lacks max_batch"):
        client.model("add", max_batch=2)
    with pytest.raises(NotSupportedError, match="lacks max_cores"):
        client.model("add", max_cores=1)
    with pytest.raises(NotSupportedError, match="lacks TensorInfo's mean and std"):
        client.load(models.add(), input_info=trilane.TensorInfo(mean=1))
    with pytest.raises(NotSupportedError, match="lacks input_info and output_info"):
        client.model("add", output_info=trilane.TensorInfo(dtype="float64"))
    with pytest.raises(NotSupportedError, match="lacks reloading"):
        client.reload()
    with pytest.raises(NotSupportedError, match="lacks tensors of text and bytes"):
        client.model("echo").run(["a"])
    summing = client.load(stateful_models.summing())
    with summing, pytest.raises(NotSupportedError, match="lacks sessions"):
        summing.session(state={"next": "total"})
    with pytest.raises(NotSupportedError, match="lacks a model's metadata"):
        len(client.model("add").metadata)
    until(lambda: len(client.stats()["models"]) == 2)
    assert client.model("add").run(X)[0][0] == 1


def test_nor_is_one_that_takes_over_and_has_not_yet_answered(serve, downgrade, monkeypatch):
    daemon = serve(**SETTINGS)
    client = daemon.connect()
    capped, free = (client.model("add", max_cores=cap, timeout_ms=None) for cap in (1, None))
    daemon.kill()
    until(lambda: is_down(free))
    downgrade()
    daemon.start()
    daemon.process.send_signal(signal.SIGSTOP)
    early = free.submit(X)
    threading.Timer(0.05, daemon.process.send_signal, [signal.SIGCONT]).start()
    assert isinstance(capped.submit(X).exception(), NotSupportedError)
    assert early.result()[0][0] == 1 and daemon.stats()["totals"]["submitted"] == 1

    daemon.kill()
    until(lambda: is_down(free))
    monkeypatch.undo()
    daemon.start()
    assert capped.run(X)[0][0] == 1


def test_a_daemon_without_streams_hears_nothing_of_them_and_takes_no_name_or_step(serve, downgrade):
    daemon = serve(**SETTINGS)
    client = daemon.connect()
    add = client.model("add", timeout_ms=None)
    named = add.stream(name="door")
    session = client.load(stateful_models.summing()).session(state={"next": "total"})
    daemon.kill()
    until(lambda: is_down(add))
    downgrade()
    daemon.start()
    with add.stream() as unnamed:
        assert unnamed.push(X).result()[0][0] == 1
    assert client.stats()["streams"] == []
    assert isinstance(named.push(X).exception(), NotSupportedError)
    assert isinstance(session.submit(X).exception(), NotSupportedError)
    with pytest.raises(NotSupportedError, match="lacks names for streams"):
        add.stream(name="gate")
