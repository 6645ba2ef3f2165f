"""Requests as Dask tasks. Dask moves the data, and repeats what a dead worker had."""

from __future__ import annotations

import itertools
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Generator, Iterable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any, Unpack

import distributed
import numpy as np

from trilane.clients.closing import Closing
from trilane.clients.cluster.plugins import Addresses, ModelPlugin, Plugin, infer, prepare
from trilane.clients.requests.map_window import window_size
from trilane.clients.requests.values import LISTS, SCALARS, is_picture, view
from trilane.clients.result import Result
from trilane.runtime import model_files
from trilane.runtime.config.settings import MIB, Settings
from trilane.runtime.constraints import Constraints, Overrides, Priority
from trilane.runtime.errors import InvalidArgumentError, NotSupportedError, UnavailableError
from trilane.runtime.system import shm

_WORKER_LIST_S = 1.0


def connect(
    dask: distributed.Client,
    address: Addresses = None,
    *,
    priority: Priority | str = Priority.MID,
    **settings: object,
) -> Client:
    """Register a ``Plugin`` on the cluster's workers, unless they have one, and return a client."""
    defaults = Constraints().override(priority=priority)
    plugin = Plugin(address, **settings)
    try:
        dask.register_plugin(plugin)
    except Exception:
        dask.unregister_worker_plugin(plugin.name)  # or the next attempt would find it there
        raise
    return Client(dask, defaults)


class Client(Closing):
    """A client of a whole cluster, from ``connect``.

    Closing it closes its models. The daemons stay for as long as their Dask workers do.
    """

    def __init__(self, dask: distributed.Client, defaults: Constraints) -> None:
        self._dask, self._defaults = dask, defaults
        self._dispatcher = _Dispatcher(dask)
        self._models: list[Model] = []

    def load(self, source: model_files.Source, **options: Any) -> Model:
        """Load a single-file model on every machine. The options are ``trilane.Client.load``'s."""
        max_bytes = Settings().max_model_mb * MIB
        snapshot = model_files.snapshot(source, model_files.path_of(source), max_bytes)
        return self._load_everywhere(bytes(shm.map_frozen(snapshot.fd)), options)

    def model(self, name: str, **options: Any) -> Model:
        """Use a model that is installed in every daemon."""
        return self._load_everywhere(str(name), options)

    def close(self) -> None:
        for model in self._models:
            model.close()

    def _load_everywhere(self, source: bytes | str, options: dict[str, Any]) -> Model:
        options.setdefault("priority", self._defaults.priority)
        given = {key: options[key] for key in options.keys() & Overrides.__optional_keys__}
        defaults, name = self._defaults.override(**given), f"trilane-{uuid.uuid4().hex}"
        self._dask.register_plugin(ModelPlugin(name, source, options))
        try:
            self._models.append(Model(self._dispatcher, name, defaults))
        except BaseException:
            self._dask.unregister_worker_plugin(name)
            raise
        return self._models[-1]


class _Dispatcher:
    """Spreads a client's tasks over the Dask workers."""

    def __init__(self, dask: distributed.Client) -> None:
        self.dask = dask
        self._lock = threading.Lock()
        self._open: Counter[str] = Counter()
        self._workers: list[str] = []
        self._listed_at = -_WORKER_LIST_S

    def submit(self, priority: Priority, *arguments: Any) -> distributed.Future[Result]:
        """Give an ``infer`` task to the worker that has the fewest of ours.

        Dask cannot choose, since it counts no task that has left its thread pool.
        """
        if time.monotonic() > self._listed_at + _WORKER_LIST_S:
            self._workers, self._listed_at = list(self.dask.nthreads()), time.monotonic()
        with self._lock:
            worker = min(self._workers, key=self._open.__getitem__, default="")
            self._open[worker] += 1
        place = {"workers": [worker], "allow_other_workers": True} if worker else {}
        future: distributed.Future[Result] = self.dask.submit(
            infer, *arguments, key=f"trilane-{uuid.uuid4().hex}", priority=int(priority), **place
        )
        future.add_done_callback(partial(self._on_done, worker))
        return future

    def _on_done(self, worker: str, _: object) -> None:
        with self._lock:
            self._open -= Counter([worker])


class Model(Closing):
    """A model on every machine. A timeout counts from the request's arrival at its machine."""

    def __init__(self, dispatcher: _Dispatcher, name: str, defaults: Constraints) -> None:
        self._dispatcher, self._name, self._defaults = dispatcher, name, defaults
        if not (prepared := list(dispatcher.dask.run(prepare, name).values())):
            raise UnavailableError("the Dask cluster has no workers. Wait for one, and load again.")
        (self.inputs, self.outputs), self._metadata, _ = prepared[0]
        self._cores = sum(cores for *_, cores in prepared)
        self._closed = False

    @property
    def metadata(self) -> dict[str, str]:
        """A copy of the keys and values in the model's file."""
        if isinstance(self._metadata, NotSupportedError):
            raise self._metadata
        return dict(self._metadata)

    def submit(self, *inputs: Any, **constraints: Unpack[Overrides]) -> distributed.Future[Result]:
        """Start a request, as a Dask future whose ``cancel`` stops it. Inputs may be futures."""
        return self._submit(inputs, self._defaults.override(**constraints), retry_overload=False)

    def run(self, *inputs: Any, **constraints: Unpack[Overrides]) -> Result:
        future = self.submit(*inputs, **constraints)
        try:
            return future.result()
        except KeyboardInterrupt:
            future.cancel()
            raise

    def map(
        self,
        items: Iterable[Any],
        *,
        max_in_flight: int | None = None,
        return_exceptions: bool = False,
        **constraints: Unpack[Overrides],
    ) -> Generator[Result | Exception, None, None]:
        """Give a result for each item, as ``trilane.Model.map`` does, using all the machines."""
        size = window_size(max_in_flight, self._cores)
        constraints.setdefault("timeout_ms", None)
        chosen = self._defaults.override(**constraints)
        futures = (
            self._submit(x if isinstance(x, tuple) else (x,), chosen, retry_overload=True)
            for x in items
        )
        return _in_order(futures, size, return_exceptions)

    def close(self) -> None:
        if not self._closed and self._dispatcher.dask.status == "running":
            self._dispatcher.dask.unregister_worker_plugin(self._name)
        self._closed = True

    def _submit(
        self, inputs: Iterable[Any], chosen: Constraints, *, retry_overload: bool
    ) -> distributed.Future[Result]:
        if self._closed:
            raise InvalidArgumentError("the model is closed.")
        arguments = self._name, asdict(chosen), retry_overload, *map(_copy, inputs)
        return self._dispatcher.submit(chosen.priority, *arguments)


def _copy(value: Any) -> Any:
    """Copy an input, since Dask sends it later, by when the caller may have used it again."""
    if isinstance(value, Mapping):
        return {name: _copy(inner) for name, inner in value.items()}
    if isinstance(value, (distributed.Future, *SCALARS, *LISTS)):
        return value
    return value.copy() if is_picture(value) else np.array(view(value))


def _in_order(
    futures: Iterable[distributed.Future[Result]], size: int, return_exceptions: bool
) -> Generator[Result | Exception, None, None]:
    """Give the futures' results in order, with up to ``size`` open at a time.

    An error from the source of the items is raised after the results so far.
    """
    window: deque[distributed.Future[Result]] = deque()
    source_error: Exception | None = None
    try:
        while True:
            try:
                window.extend(itertools.islice(futures, size - len(window)))
            except Exception as error:
                source_error = error
            if not window:
                break
            try:
                outcome: Result | Exception = window[0].result()
            except Exception as error:
                if not return_exceptions:
                    raise
                outcome = error
            window.popleft()
            yield outcome
        if source_error is not None:
            raise source_error
    finally:
        for future in reversed(window):
            future.cancel()
