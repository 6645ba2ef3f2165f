"""What runs in a Dask worker: its client of the machine's daemon, its models, and the tasks."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

from distributed import Worker, WorkerPlugin, get_worker, secede

from trilane.clients.aio.waiter import finish_in_thread, in_thread
from trilane.clients.requests.job import Job
from trilane.clients.requests.pending import PendingRequest
from trilane.clients.result import Result
from trilane.clients.sync.client import Client, InternalModel, Model
from trilane.clients.transport.endpoint import Endpoint, connect, embed
from trilane.runtime.config.address import PathLike, candidates
from trilane.runtime.config.settings import parse_settings
from trilane.runtime.constraints import Overrides, Priority
from trilane.runtime.errors import InvalidArgumentError, NotSupportedError, UnavailableError
from trilane.runtime.tensors import Signature

Addresses = PathLike | Mapping[Any, PathLike] | Callable[[Worker], PathLike] | None

_OTHER_START_MS = 30_000
_OVERLOAD_PAUSE_S = 0.01


class Plugin(WorkerPlugin):
    """Has each Dask worker join its machine's daemon, or start one with these ``settings``.

    ``address`` is the daemon's: one for all workers, a mapping by a worker's name, or a function of
    the worker. A daemon ends with the worker that started it, and another worker then starts the
    next.
    """

    name = "trilane"
    idempotent = True

    def __init__(self, address: Addresses = None, **settings: object) -> None:
        parse_settings(settings)
        self._addresses, self._settings = address, settings

    async def setup(self, worker: Worker) -> None:
        self._lock = threading.Lock()
        self._clients: list[Client] = []
        self._jobs: dict[Hashable, Job | None] = {}
        address = self._addresses
        if isinstance(address, Mapping):
            if worker.name not in address:
                raise InvalidArgumentError(f"there is no address for the worker {worker.name!r}.")
            address = address[worker.name]
        self._address = address(worker) if callable(address) else address
        await in_thread(partial(self.client, reconnect=True))

    async def teardown(self, worker: Worker) -> None:
        await finish_in_thread(self._close_clients)

    def transition(self, key: Hashable, start: str, finish: str, **_: Any) -> None:
        """Cancel the request of a task that Dask has released. Dask cannot stop its thread."""
        if finish == "released" and (job := self._jobs.pop(key, None)):
            threading.Thread(target=job.cancel, daemon=True).start()  # since that waits

    def client(self, *, reconnect: bool = False) -> Client:
        """Return the worker's client. ``reconnect`` first starts a daemon if none is serving.

        The first client stays in use, since it works with whichever daemon has its address. A later
        one is kept only because it owns a daemon.
        """
        with self._lock:
            if reconnect:
                endpoint, is_owner = self._join_or_start()
                if is_owner or not self._clients:
                    self._clients.append(Client(endpoint, InternalModel))
                else:
                    endpoint.close()
            return self._clients[0]

    def _close_clients(self) -> None:
        for client in self._clients:
            client.close()

    def _join_or_start(self) -> tuple[Endpoint, bool]:
        """Connect to the daemon or start it. The flag says whether this worker started it."""
        address = self._clients[0].address if self._clients else self._address
        with contextlib.suppress(UnavailableError):
            return connect(address, "dask"), False
        own = str(candidates(address)[0])
        try:
            return embed("dask", Priority.MID, {**self._settings, "address": own}), True
        except UnavailableError as error:
            with contextlib.suppress(UnavailableError):  # another worker may have been quicker
                return connect(own, "dask", wait_ms=_OTHER_START_MS), False
            raise error

    def wait(self, key: Hashable, submit: Callable[[], Job]) -> Job:
        """Submit a task's job and wait until it has ended, which is early if Dask releases it."""
        self._jobs[key] = None
        try:
            job = submit()
            if key in self._jobs:
                self._jobs[key] = job
            if key not in self._jobs or get_worker().state.tasks[key].state == "cancelled":  # type: ignore[index]
                job.cancel()
            with contextlib.suppress(CancelledError):
                job.exception()
            return job
        finally:
            self._jobs.pop(key, None)


class ModelPlugin(WorkerPlugin):
    """Holds a model's bytes, or an installed model's name, and loads it when it is first used.

    It is a plugin so that Dask hands it to workers that join later too.
    """

    def __init__(self, name: str, source: bytes | str, options: Mapping[str, Any]) -> None:
        self.name, self._source, self._options = name, source, options

    def setup(self, worker: Worker) -> None:
        self._worker, self._lock = worker, threading.Lock()
        self._model: Model | None = None

    def teardown(self, worker: Worker) -> None:
        if self._model is not None:
            self._model.close()

    def model(self) -> Model:
        with self._lock:
            if self._model is None:
                client, source = _plugin(self._worker).client(reconnect=True), self._source
                if isinstance(source, str):
                    self._model = client.model(source, **self._options)
                else:
                    self._model = client.load(source, **self._options)
            return self._model


def _plugin(worker: Worker) -> Plugin:
    plugin = worker.plugins[Plugin.name]
    assert isinstance(plugin, Plugin)
    return plugin


def _model(worker: Worker, name: str) -> InternalModel:
    if not isinstance(plugin := worker.plugins.get(name), ModelPlugin):
        raise InvalidArgumentError("the model is closed.")
    model = plugin.model()
    assert isinstance(model, InternalModel)
    return model


async def prepare(
    name: str, dask_worker: Worker
) -> tuple[Signature, dict[str, str] | NotSupportedError, int]:
    """Load the model. Returns its signature, its metadata or why it has none, and the cores."""
    model = await in_thread(partial(_model, dask_worker, name))
    signature = Signature(model.inputs, model.outputs)
    try:
        return signature, model.metadata, model.cores
    except NotSupportedError as error:
        return signature, error, model.cores


def _start(request: PendingRequest) -> Job:
    job = Job(request)
    request.start()
    return job


def infer(name: str, constraints: Overrides, retry_overload: bool, *inputs: Any) -> Result:
    """Run one request, as a Dask task. If the daemon has gone, it starts one and tries once more.

    It leaves Dask's thread pool at once, so that no request waits for another's thread.
    """
    worker = get_worker()
    key, plugin = worker.get_current_task(), _plugin(worker)
    secede()
    model, may_restart = _model(worker, name), True
    while True:
        request = model.prepare(*inputs, **constraints)
        job = plugin.wait(key, partial(_start, request))
        if request.overloaded and retry_overload:
            time.sleep(_OVERLOAD_PAUSE_S)
        elif may_restart and not job.cancelled() and isinstance(job.exception(), UnavailableError):
            may_restart = False
            plugin.client(reconnect=True)
        else:
            return job.result()
