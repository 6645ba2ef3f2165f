"""Finding a daemon, embedding one, and what becomes of a client in a changing process."""

import concurrent.futures
import os
import signal
import socket
import tempfile
from pathlib import Path

import psutil
import pytest

import trilane
from tests.support import models
from tests.support.daemon import is_gone
from tests.support.models import X
from tests.support.scripts import next_line, output_of, script
from tests.support.waiting import PATIENCE_S, until
from trilane import InvalidArgumentError, UnavailableError
from trilane.runtime.config import address as addresses


@pytest.fixture
def private_defaults(monkeypatch):
    """Default addresses that lead to no daemon but the test's own."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
        monkeypatch.setattr(addresses, "SYSTEM_DIRECTORY", Path(folder, "system"))
        yield Path(folder)


def test_with_no_daemon_the_error_names_the_addresses_and_the_remedy(private_defaults):
    with pytest.raises(UnavailableError, match=r"trilane-\d+ or .*system.*trilane serve"):
        trilane.connect()


def test_the_address_is_the_argument_the_variable_the_users_or_the_systems(
    daemon, private_defaults, monkeypatch
):
    with trilane.embedded(cores=1, address=private_defaults / "system") as system:
        assert trilane.connect().address == system.address
        with trilane.embedded(cores=1, address=private_defaults / f"trilane-{os.geteuid()}") as own:
            assert trilane.connect().address == own.address
            monkeypatch.setenv("TRILANE_ADDRESS", daemon.address)
            assert trilane.connect().address == daemon.address
            assert trilane.connect(Path(system.address)).address == system.address


def test_connect_can_wait_for_the_daemon(serve):
    daemon = serve()
    daemon.kill()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        connecting = thread.submit(daemon.connect, wait_ms=PATIENCE_S * 1000)
        daemon.start()
        assert connecting.result().stats()["pid"] == daemon.process.pid


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"address": "/tmp/" + "x" * 100}, "7 bytes too long"),
        ({"address": "tcp://127.0.0.1:1"}, "must be the directory"),
        ({"address": "/tmp/x", "name": "n" * 200}, "at most 128"),
        ({"address": "/tmp/x", "wait_ms": -1}, "wait_ms"),
    ],
)
def test_bad_options_of_connect(options, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        trilane.connect(**options)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"core": 1}, "unknown setting 'core'. Did you mean 'cores'"),
        ({"cores": 0}, "setting 'cores'.*>= 1"),
        ({"cores": "two"}, "setting 'cores': expected int, got 'two'"),
        ({"cores": 1, "cpus": [0]}, "not both"),
        ({"cores": 10**5}, "may use only"),
    ],
)
@pytest.mark.daemon
def test_bad_settings_of_embedded_leave_nothing_behind(private_defaults, settings, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        trilane.embedded(**settings)
    assert not list(private_defaults.iterdir())


@pytest.mark.daemon
def test_an_embedded_daemon_outlives_its_starting_thread_and_others_may_join():
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        client = thread.submit(trilane.embedded, cores=1).result()
    with client:
        broker = psutil.Process(client.stats()["pid"])
        with trilane.connect(client.address) as guest:
            assert guest.load(models.add(), device="core").run(X)[0][0] == 1
        family = [broker, *broker.children(recursive=True)]
    until(lambda: all(map(is_gone, family)))
    assert not os.path.exists(client.address)


@pytest.mark.parametrize("ending", ["exit", "kill"])
@pytest.mark.daemon
def test_an_embedded_daemon_ends_with_its_owner_even_if_a_forked_child_lives(files, ending):
    code = """
        client = trilane.embedded(cores=1)
        job = client.load(sys.argv[1]).submit(np.ones(3072), [3072, 3072], timeout_ms=None)
        if os.fork() == 0:
            os.read(int(sys.argv[2]), 1)
            os._exit(0)
        print(client.stats()["pid"], client.address)
        input()
    """
    hold, release = os.pipe()
    with script(code, files / "work.onnx", hold, pass_fds=[hold]) as owner, open(release, "w"):
        os.close(hold)
        pid, address = next_line(owner).split()
        family = [psutil.Process(int(pid)), *psutil.Process(int(pid)).children(recursive=True)]
        if ending == "kill":
            owner.kill()
        else:
            print(file=owner.stdin, flush=True)
        assert owner.wait(PATIENCE_S) == (0 if ending == "exit" else -signal.SIGKILL)
        until(lambda: all(map(is_gone, family)))
        assert not os.path.exists(address)


def test_a_default_socket_timeout_of_the_app_changes_nothing(daemon):
    socket.setdefaulttimeout(0.001)
    try:
        with daemon.connect() as client:
            work = client.load(models.work(), device="core", timeout_ms=None)
            assert work.run(*models.job_of(128))[0].shape == (128,)
    finally:
        socket.setdefaulttimeout(None)


def test_a_client_loads_no_parser_backend_or_command_line_library(daemon, files):
    code = """
        trilane.connect(sys.argv[1]).load(sys.argv[2]).run(np.zeros(4))
        unwanted = "onnx rich asyncio trilane.cli trilane.workers trilane.scheduler"
        print([name for name in unwanted.split() if name in sys.modules])
    """
    assert output_of(code, daemon.address, files / "add.onnx") == "[]\n"


def test_the_broker_loads_no_numpy(daemon):
    assert not [m.path for m in daemon.processes()[0].memory_maps() if "numpy" in m.path]


def test_every_export_exists():
    assert all(hasattr(trilane, name) for name in trilane.__all__)
    assert not hasattr(trilane, "Connection")
