import contextlib
import os
import signal

import pytest

from tests.support import devices, models
from tests.support.daemon import Daemon

# A shell starts background jobs with SIGINT ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if {"serve", "shared_daemon"} & set(item.fixturenames):
            item.add_marker("daemon")
        machine = item.callspec.params.get("machine") if hasattr(item, "callspec") else None
        # A test for which this processor leaves no machine has pytest's placeholder instead.
        if not getattr(machine, "on_host", True):
            item.add_marker("emulated")


@pytest.fixture(scope="session", autouse=True)
def _no_cache_of_the_user(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CACHE_DIRECTORY", str(tmp_path_factory.mktemp("cache")))
        yield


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
def shared_daemon(request):
    """With the module's ``SETTINGS``, if it has any."""
    # On a busy machine a yielding LOW lane gets no CPU, by design.
    with Daemon(cores=1, low_yields=False, **getattr(request.module, "SETTINGS", {})) as daemon:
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
def device():
    return "core"


@pytest.fixture
def add(client, device):
    return devices.load(client, "add", device)


@pytest.fixture
def work(client, device):
    return devices.load(client, "work", device)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with add.onnx and work.onnx, for other processes."""
    folder = tmp_path_factory.mktemp("models")
    (folder / "add.onnx").write_bytes(models.add())
    (folder / "work.onnx").write_bytes(models.work())
    return folder
