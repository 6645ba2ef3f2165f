import contextlib
import os
import signal

import pytest

from tests.support import models
from tests.support.daemon import Daemon

# A shell starts background jobs with SIGINT ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _no_daemon_of_the_user(monkeypatch):
    monkeypatch.delenv("TRILANE_ADDRESS", raising=False)


@pytest.fixture
def serve():
    """Starts daemons of the test's own, on one core unless told otherwise."""
    with contextlib.ExitStack() as stack:

        def start(cores=1, **settings):
            if cores > len(os.sched_getaffinity(0)):
                pytest.skip(f"needs {cores} cores")
            return stack.enter_context(Daemon(cores=cores, **settings))

        yield start


@pytest.fixture(scope="module")
def shared_daemon():
    # On a busy machine a yielding LOW lane gets no CPU, by design.
    with Daemon(cores=1, low_yields=False) as daemon:
        yield daemon


@pytest.fixture
def daemon(shared_daemon):
    """A one-core daemon that the module's tests use in turn."""
    shared_daemon.settled()
    return shared_daemon


@pytest.fixture
def client(daemon):
    with daemon.connect(name="test") as client:
        yield client


@pytest.fixture
def add(client):
    return client.load(models.add(), device="core", timeout_ms=None)


@pytest.fixture
def work(client):
    return client.load(models.work(), device="core", timeout_ms=None)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with add.onnx and work.onnx, for other processes."""
    folder = tmp_path_factory.mktemp("models")
    (folder / "add.onnx").write_bytes(models.add())
    (folder / "work.onnx").write_bytes(models.work())
    return folder
