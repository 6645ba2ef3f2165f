"""Starting, stopping and restarting, of the daemon, of Frigate and of ``trilane frigate``."""

import json
import signal
import subprocess

import pytest
import zmq
from numpy.testing import assert_allclose

from tests.support import models
from tests.support.daemon import TRILANE, flags
from tests.support.detectors import noise, small_yolo, small_yolo_rows
from tests.support.waiting import PATIENCE_S, until

HANDSHAKE = {"model_request": True, "model_name": "detector"}
READY = {"model_available": True, "model_loaded": True}


def assert_detects(frigate):
    assert_allclose(frigate.detect(noise(0)), small_yolo_rows(noise(0)), atol=1e-5)


def refusal(**options):
    command = [*TRILANE, "frigate", *flags(options)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr, ended.stderr
    return ended.stderr.splitlines()[-1]


@pytest.fixture
def absent(serve):
    """A daemon that is not up yet."""
    (daemon := serve()).kill()
    return daemon


def with_a_held_handshake(bridge):
    """A caller whose handshake has arrived, as the reply to a frame that came after it shows."""
    frigate = bridge.stand_in()
    frigate.new_socket(zmq.DEALER)
    frigate.send(HANDSHAKE)
    assert frigate.ask(*frigate.frame(noise(0))) == bytes(480)
    return frigate


def test_a_handshake_waits_for_a_daemon_that_starts_later(start, absent):
    bridge = start(absent, small_yolo())
    frigate = with_a_held_handshake(bridge)
    bridge.logs("Waiting for the daemon")
    absent.start()
    assert json.loads(frigate.receive()) == READY
    assert_detects(frigate)


def test_a_handshake_succeeds_in_time_without_any_daemon(start, absent):
    frigate = start(absent, small_yolo()).stand_in()
    assert frigate.handshake() and not len(frigate.detect(noise(0)))
    absent.start()
    until(lambda: len(frigate.detect(noise(0))))


def test_a_handshake_that_waits_is_answered_on_sigterm(start, absent):
    bridge = start(absent, small_yolo())
    frigate = with_a_held_handshake(bridge)
    assert bridge.stop() == 0
    assert json.loads(frigate.receive()) == READY


def test_it_outlives_the_daemon_and_the_models_file(start, serve):
    bridge = start(daemon := serve(), small_yolo())
    frigate = bridge.stand_in()
    assert frigate.handshake()
    bridge.options["model"].unlink()
    for _ in range(2):
        daemon.kill()
        assert not len(frigate.detect(noise(0))) and frigate.handshake()
        daemon.start()
        until(lambda: daemon.stats()["models"], "the model is back before any frame comes")
        assert_detects(frigate)


def test_a_frozen_daemon_delays_no_reply(start, serve):
    bridge = start(daemon := serve(), small_yolo(), timeout_ms=200)
    frigate = bridge.stand_in(request_timeout_ms=5000)  # The client would give up after 10 s.
    assert frigate.handshake()
    daemon.process.send_signal(signal.SIGSTOP)
    assert not len(frigate.detect(noise(0))) and not frigate.timeouts and frigate.handshake()
    daemon.process.send_signal(signal.SIGCONT)
    until(lambda: len(frigate.detect(noise(0))))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_after_its_own_restart_a_frame_needs_no_handshake(start, daemon, number):
    bridge = start(daemon, small_yolo())
    frigate, is_killed = bridge.stand_in(), number == signal.SIGKILL
    assert frigate.handshake()
    assert bridge.stop(number) == (-number if is_killed else 0)
    assert (bridge.folder / "socket").exists() == is_killed
    bridge.start()
    assert_detects(frigate)


@pytest.mark.parametrize("options", [{}, {"endpoint": "tcp://127.0.0.1:*"}])
def test_a_second_copy_leaves_the_endpoint_to_the_first(start, daemon, options):
    bridge = start(daemon, small_yolo(), **options)
    assert "another server" in refusal(**bridge.options | {"endpoint": bridge.endpoint})
    assert bridge.stand_in().handshake()


def test_it_deletes_neither_another_programs_socket_nor_a_file(start, daemon):
    bridge = start(daemon, small_yolo())
    other, file = bridge.folder / "other", bridge.options["model"]
    with zmq.Context() as context, context.socket(zmq.REP) as server:
        server.bind(f"ipc://{other}")
        inode = other.stat().st_ino
        assert "another server" in refusal(**bridge.options | {"endpoint": f"ipc://{other}"})
        assert other.stat().st_ino == inode
    assert "not a socket" in refusal(**bridge.options | {"endpoint": f"ipc://{file}"})
    assert file.read_bytes() == small_yolo()


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (b"junk", {}, "cannot load"),
        (b"", {}, "cannot load"),
        (models.add(), {}, "one picture of three channels"),
        (small_yolo(), {"model": "missing.onnx"}, "'missing.onnx' is not a file"),
        (small_yolo(), {"endpoint": "5555"}, "must be ipc://PATH or tcp://"),
        (small_yolo(), {"endpoint": "tcp://127.0.0.1"}, "cannot listen"),
        (small_yolo(), {"priority": "top"}, "--priority"),
    ],
    ids=range(7),
)
def test_a_wrong_flag_or_model_ends_it_with_the_cause(daemon, tmp_path, content, options, cause):
    (model := tmp_path / "model").write_bytes(content)
    given = {"address": daemon.address, "model": model, "endpoint": "tcp://127.0.0.1:*"}
    assert cause in refusal(**given | options)
