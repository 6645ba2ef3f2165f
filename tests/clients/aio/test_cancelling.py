"""A cancelled task leaves no thread waiting, and nothing that its thread went on to make."""

import asyncio
import concurrent.futures
import contextlib
import gc
import signal
import tempfile
import threading

import numpy as np
import psutil
import pytest

import trilane
import trilane.dask
from tests.support import models
from tests.support.daemon import is_gone, memfds
from tests.support.devices import installing
from tests.support.models import ENDLESS
from tests.support.scripts import next_line, script
from tests.support.waiting import PATIENCE_S, until

SETTINGS = installing("add")

CANCELLING = """
    import asyncio, types
    from trilane.clients.transport import dialing

    dialing.PATIENCE_S = 3600  # so that no wait ends by itself
    address, file = sys.argv[1:]

    async def main():
        {prepare}
        print("ready"), input()
        task = asyncio.ensure_future({call})
        assert not (await asyncio.wait([task], timeout=0.3))[0]
        await asyncio.to_thread(input)
        task.cancel()

    asyncio.run(main())
"""
CONNECTED = "client = await trilane.aio.connect(address)"
DASK_WORKER = (
    "from trilane.clients.cluster.plugins import ModelPlugin, Plugin, prepare; "
    "plugins = dict(trilane=Plugin(address), add=ModelPlugin('add', 'add', {})); "
    "worker = types.SimpleNamespace(plugins=plugins); "
    "await plugins['trilane'].setup(worker); plugins['add'].setup(worker)"
)
NEVER_READY = """
import os, signal

def make():
    with open(__file__ + ".tmp", "w") as file:
        print(os.getpid(), file=file)
    os.rename(__file__ + ".tmp", __file__ + ".pid")
    signal.pause()
"""


@pytest.fixture
def address():
    """One at which no daemon serves."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield f"{folder}/d"


@pytest.fixture
async def client(daemon):
    async with trilane.aio.connect(daemon.address) as client:
        yield client


@pytest.fixture
async def only_thread():
    """The loop's executor, with one thread. A call on it ends after all that came before."""
    executor = concurrent.futures.ThreadPoolExecutor(1)
    asyncio.get_running_loop().set_default_executor(executor)
    return executor


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@contextlib.contextmanager
def occupied(executor):
    release = threading.Event()
    executor.submit(release.wait, PATIENCE_S)
    try:
        yield
    finally:
        release.set()


def proceed(process):
    print(file=process.stdin, flush=True)


def assert_exits(process):
    assert (process.wait(PATIENCE_S), process.stderr.read()) == (0, "")


def connected(daemon):
    apps = daemon.stats()["apps"]
    return [app["name"] for app in apps if app["status"] in ("pending", "started")]


def test_a_process_exits_after_it_gave_up_waiting_for_a_daemon(address):
    code = """
        import asyncio

        async def main():
            try:
                await asyncio.wait_for(trilane.aio.connect(sys.argv[1], wait_ms=None), 0.3)
            except TimeoutError:
                print("gave up")

        asyncio.run(main())
    """
    with script(code, address) as process:
        assert next_line(process) == "gave up"
        assert_exits(process)


@pytest.mark.parametrize(
    ("prepare", "call"),
    [
        ("", "trilane.aio.connect(address)"),
        (CONNECTED, "client.load(file)"),
        (CONNECTED, "client.model('add')"),
        (CONNECTED, "client.devices()"),
        (CONNECTED, "client.supported_operations(file)"),
        (CONNECTED, "client.stats()"),
        (DASK_WORKER, "prepare('add', worker)"),
    ],
    ids=["connect", "load", "model", "devices", "supported_operations", "stats", "dask"],
)
def test_a_process_exits_after_it_gave_up_on_a_frozen_daemon(daemon, files, prepare, call):
    code = CANCELLING.format(prepare=prepare, call=call)
    with script(code, daemon.address, files / "add.onnx") as process:
        assert next_line(process) == "ready"
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            proceed(process), proceed(process)
            assert_exits(process)
        finally:
            daemon.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("prepare", "call"),
    [
        ("", "trilane.aio.embedded(address=address, {settings})"),
        ("import trilane.dask", "trilane.dask.Plugin(address, {settings}).setup(None)"),
    ],
    ids=["embedded", "dask"],
)
@pytest.mark.daemon
def test_a_daemon_that_is_still_starting_ends_with_its_task(address, tmp_path, prepare, call):
    (tmp_path / "never_ready.py").write_text(NEVER_READY)
    settings = "cores=1, model={'m': 'never_ready:make'}, import_path=[file]"
    code = CANCELLING.format(prepare=prepare, call=call.format(settings=settings))
    with script(code, address, tmp_path) as process:
        assert next_line(process) == "ready"
        proceed(process)
        until((tmp_path / "never_ready.py.pid").exists, "the daemon is loading its model")
        family = psutil.Process(process.pid).children(recursive=True)
        proceed(process)
        assert_exits(process)
    until(lambda: all(map(is_gone, family)))


@pytest.mark.parametrize("kind", ["connection", "daemon", "model", "buffer"])
async def test_what_is_made_too_late_is_released(only_thread, daemon, client, no_collector, kind):
    """The thread has ended when the task is cancelled, and the error keeps the task's frames."""
    this = psutil.Process()
    make, count = {
        "connection": (lambda: trilane.aio.connect(daemon.address), lambda: len(connected(daemon))),
        "daemon": (lambda: trilane.aio.embedded(cores=1), lambda: len(this.children())),
        "model": (lambda: client.load(models.work()), lambda: len(daemon.stats()["models"])),
        "buffer": (lambda: client.buffer(4, "f"), lambda: len(memfds(this))),
    }[kind]
    before = count()
    with occupied(only_thread):
        task = asyncio.ensure_future(make())
        await asyncio.sleep(0)
    only_thread.submit(int).result()
    assert count() > before
    task.cancel()
    with pytest.raises(asyncio.CancelledError) as kept:
        await task
    await asyncio.to_thread(until, lambda: count() == before)
    assert kept.tb is not None


async def test_a_cancelled_close_still_closes(only_thread, daemon):
    client = await trilane.aio.connect(daemon.address, name="closing")
    plugin = trilane.dask.Plugin(daemon.address)
    await plugin.setup(None)
    assert {"closing", "dask"} <= set(connected(daemon))
    with occupied(only_thread):
        for closing in (client.close(), plugin.teardown(None)):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(closing, 0.01)
    until(lambda: not {"closing", "dask"} & set(connected(daemon)))


async def test_a_task_cancelled_twice_during_its_copy_leaves_no_request(daemon, client):
    work = await client.load(models.work(), device="core", timeout_ms=None)
    add = await client.load(models.add(shape=[None]), device="core", timeout_ms=None)
    blocker, copying, release = work.submit(*ENDLESS), threading.Event(), threading.Event()

    class Held(concurrent.futures.ThreadPoolExecutor):
        def submit(self, function, *arguments):
            def held():
                copying.set()
                release.wait(PATIENCE_S)
                return function(*arguments)

            return super().submit(held)

    executor = Held(1)
    asyncio.get_running_loop().set_default_executor(executor)
    task = asyncio.create_task(add.run(np.ones(2**20, np.float32)))
    await asyncio.sleep(0)
    assert copying.wait(PATIENCE_S)
    for _ in range(3):
        task.cancel()
        await asyncio.wait([task], timeout=0.01)
    release.set()
    await asyncio.wait([task])
    executor.submit(int).result()
    await add.run(np.ones(1, np.float32), priority="high")  # which overtakes no message
    assert task.cancelled() and daemon.stats()["totals"]["open"] == 1
    await blocker.cancel()
