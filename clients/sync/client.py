"""The blocking and callback interface."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Literal, Self, Unpack, overload

from numpy.typing import DTypeLike

from trilane.clients.base import ClientHandle, ModelHandle
from trilane.clients.buffer import Buffer, ShapeLike, new_buffer
from trilane.clients.buffer_import import File, import_buffer
from trilane.clients.models import queries
from trilane.clients.models.registration import Installed, Registration, Upload, Warm
from trilane.clients.requests import job
from trilane.clients.requests.arguments import Buffers, Out
from trilane.clients.requests.burst import BurstDriver
from trilane.clients.requests.job import Job
from trilane.clients.requests.map_window import MapWindow
from trilane.clients.requests.prepared import PreparedRequest, ProfileRequest
from trilane.clients.requests.stream import FrameQueue
from trilane.clients.result import Result
from trilane.clients.sync.realtime import Burst, Request, Stream
from trilane.clients.tensor_info import Infos
from trilane.clients.transport import endpoint
from trilane.clients.transport.connection import OUTCOME_WAIT_S
from trilane.runtime.config.address import PathLike
from trilane.runtime.constraints import DropMode, Overrides, Priority
from trilane.runtime.model_files import Source
from trilane.runtime.reports import Device, Profile, Verdict


def connect(
    address: PathLike | None = None,
    *,
    name: str | None = None,
    priority: Priority | str = Priority.MID,
    wait_ms: float | None = 0,
) -> Client:
    """Connect to a daemon, waiting up to ``wait_ms`` for one to appear.

    ``address`` is the directory of its sockets. Without it we try ``$TRILANE_ADDRESS``, or else
    this user's private default and then ``/run/trilane``.
    """
    return Client(endpoint.connect(address, name, priority, wait_ms))


def embedded(
    *, name: str | None = None, priority: Priority | str = Priority.MID, **settings: object
) -> Client:
    """Start a private daemon, with the options of ``trilane serve``, and connect to it.

    The daemon ends when the client is closed, or this process ends in any way.
    """
    return Client(endpoint.embed(name, priority, settings))


class Client(ClientHandle):
    """A connection to a daemon, which threads may share and which survives its restarts."""

    def load(
        self,
        source: Source,
        *,
        device: str = "auto",
        warm: Warm = None,
        load_timeout_ms: float | None = None,
        input_info: Infos = None,
        output_info: Infos = None,
        **constraints: Unpack[Overrides],
    ) -> Model:
        """Compile a model from a path, bytes or a ``Graph``.

        ``priority``, ``timeout_ms`` and ``notimode`` become its requests' defaults. ``warm`` lists
        the priorities whose workers prepare it ahead, by default its own. ``input_info`` and
        ``output_info`` take a ``TensorInfo`` for all tensors, or a list or a mapping by name.
        """
        infos = input_info, output_info
        return _loaded(
            Upload(self._endpoint, source, device, warm, load_timeout_ms, infos, **constraints)
        )

    def model(
        self,
        name: str,
        *,
        warm: Warm = None,
        load_timeout_ms: float | None = None,
        **constraints: Unpack[Overrides],
    ) -> Model:
        """A model that the operator installed. The options are those of ``load``."""
        return _loaded(Installed(self._endpoint, name, warm, load_timeout_ms, **constraints))

    def buffer(self, shape: ShapeLike, dtype: DTypeLike | None = None) -> Buffer:
        """A zeroed array in shared memory, which requests use without a copy.

        A ``TensorSpec`` gives both the shape and the type.
        """
        return new_buffer(self._endpoint, shape, dtype)

    def import_buffer(
        self, fd_or_path: File, shape: ShapeLike, dtype: DTypeLike | None = None, *, offset: int = 0
    ) -> Buffer:
        """A buffer over a file, a memfd or a mappable dma-buf, from ``offset`` bytes on."""
        return import_buffer(self._endpoint, fd_or_path, shape, dtype, offset)

    def devices(self) -> list[Device]:
        """What the daemon can run models on, and what it could if an engine were installed."""
        return queries.devices(self._endpoint)

    def supported_operations(self, source: Source, device: str = "auto") -> list[Verdict]:
        """For each node of a model, whether the device can run it, and if not why."""
        return queries.supported_operations(self._endpoint, source, device)

    def stats(self) -> dict[str, Any]:
        """What the daemon's stats socket says."""
        return self._endpoint.stats()

    def close(self) -> None:
        """Cancel what is open, and release all that this client holds in the daemon."""
        self._endpoint.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Model(ModelHandle):
    """A model in the daemon, from ``client.load`` or ``client.model``.

    Inputs are positional, or one mapping by name. ``out`` lists a ``Buffer``, or ``None``, for each
    output. ``priority``, ``timeout_ms`` and ``notimode`` default to the model's.
    """

    def run(self, *inputs: Any, out: Out = None, **constraints: Unpack[Overrides]) -> Result:
        """Run the model and wait for the result."""
        model = self._registration
        chosen = model.defaults.override(**constraints) if constraints else model.defaults
        return job.run(PreparedRequest(model, inputs, out, chosen))

    def submit(
        self,
        *inputs: Any,
        callback: Callable[[Job], object] | None = None,
        tag: Any = None,
        out: Out = None,
        **constraints: Unpack[Overrides],
    ) -> Job:
        """Start a request. Plain arrays have been copied when this returns.

        Bad arguments raise here; anything else arrives through the job. ``callback(job)`` runs
        once, whatever the outcome, on the client's callback thread.
        """
        model = self._registration
        prepared = PreparedRequest(model, inputs, out, model.defaults.override(**constraints))
        return job.submit(prepared, tag, job.check_callback(callback))

    @overload
    def map(
        self,
        items: Iterable[Any],
        *,
        max_in_flight: int | None = None,
        return_exceptions: Literal[False] = False,
        **constraints: Unpack[Overrides],
    ) -> Generator[Result, None, None]: ...
    @overload
    def map(
        self,
        items: Iterable[Any],
        *,
        max_in_flight: int | None = None,
        return_exceptions: bool,
        **constraints: Unpack[Overrides],
    ) -> Generator[Result | Exception, None, None]: ...
    def map(
        self,
        items: Iterable[Any],
        *,
        max_in_flight: int | None = None,
        return_exceptions: bool = False,
        **constraints: Unpack[Overrides],
    ) -> Generator[Result | Exception, None, None]:
        """Lazily give a result for each item, in order, keeping every core fed.

        An item is a tuple of inputs, a mapping, or one input. Overload is waited out, there is no
        timeout unless one is given, and closing the generator cancels what is open.
        """
        window = MapWindow(self._registration, max_in_flight, return_exceptions, **constraints)
        return _drive(window, iter(items))

    def request(
        self, inputs: Buffers, outputs: Buffers, **constraints: Unpack[Overrides]
    ) -> Request:
        """A request on these buffers, which is checked once and can be run again and again."""
        return Request(self._registration, inputs, outputs, constraints)

    def stream(
        self,
        *,
        mode: DropMode | str = DropMode.DROP_OLD,
        callback: Callable[[Job], object] | None = None,
        **constraints: Unpack[Overrides],
    ) -> Stream:
        """A stream of frames, of which one is in the daemon and one waits.

        A third replaces the waiting one (DROP_OLD), is dropped (DROP_NEW), or blocks (WAIT).
        ``callback(job)`` runs for every frame, dropped ones included.
        """
        return Stream(FrameQueue(self._registration, mode, **constraints), callback)

    def burst(
        self,
        inputs: Buffers | None = None,
        outputs: Buffers | None = None,
        *,
        open_timeout_ms: float | None = 30_000,
        **constraints: Unpack[Overrides],
    ) -> Burst:
        """Hold a core, at HIGH, for runs that go past the broker. The last core is never given.

        It makes its own buffers for tensors of a fixed size. ``timeout_ms`` is for each run, and
        with POLLING the worker stays awake as well as the caller.
        """
        return Burst(
            BurstDriver(self._registration, inputs, outputs, **constraints), open_timeout_ms
        )

    def profile(self, *inputs: Any, runs: int = 5, **constraints: Unpack[Overrides]) -> Profile:
        """Time each step of the model, as one request that has no timeout unless given one."""
        return ProfileRequest.read(
            job.run(ProfileRequest(self._registration, inputs, runs, **constraints))
        )

    def trim(self) -> None:
        """Have the workers, and this client, release the temporary memory that they keep."""
        self._registration.trim()

    def close(self) -> None:
        """Unregister the model. Its open requests still finish."""
        self._registration.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _loaded(model: Registration) -> Model:
    try:
        model.load()
    except BaseException:
        model.close()
        raise
    return Model(model)


def _drive(window: MapWindow, items: Iterator[Any]) -> Generator[Result | Exception, None, None]:
    try:
        while _fill(window, items):
            if oldest := window.oldest:
                oldest._wait(None)
            if pause_s := window.pause_s():
                time.sleep(pause_s)
                window.retry(1)
            else:
                yield window.pop()
        window.finish()
    finally:
        give_up_at = time.monotonic() + OUTCOME_WAIT_S
        for open_job in window.abandon():
            open_job._wait(give_up_at - time.monotonic())


def _fill(window: MapWindow, items: Iterator[Any]) -> bool:
    while window.wants_item:
        try:
            item = next(items)
        except StopIteration:
            window.end()
        except Exception as error:
            window.end(error)
        else:
            if prepared := window.check(item):
                window.add(prepared)
    return len(window) > 0
