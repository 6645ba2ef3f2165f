"""The public classes of the blocking interface. ``base`` has the members that asyncio shares."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Literal, Unpack, overload

from trilane.clients.base import (
    BlockingCalls,
    BurstHandle,
    ModelHandle,
    RequestHandle,
    StreamHandle,
)
from trilane.clients.closing import Closing
from trilane.clients.requests.arguments import Out
from trilane.clients.requests.burst import BurstDriver
from trilane.clients.requests.generation import Generation
from trilane.clients.requests.job import Job
from trilane.clients.requests.map_window import MapWindow
from trilane.clients.requests.pending import PendingRequest
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.requests.profile import ProfileRequest
from trilane.clients.requests.stream import FrameQueue
from trilane.clients.result import Result
from trilane.clients.sessions.handle import SessionHandle
from trilane.clients.sync.waiter import WAITER, complete, run
from trilane.clients.transport import endpoint
from trilane.runtime.config.address import PathLike
from trilane.runtime.constraints import Overrides, Priority
from trilane.runtime.reports import Profile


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
    return Client(endpoint.connect(address, name, priority, wait_ms), Model)


def embedded(
    *, name: str | None = None, priority: Priority | str = Priority.MID, **settings: object
) -> Client:
    """Start a private daemon, with the options of ``trilane serve``, and connect to it.

    The daemon ends when the client is closed, or this process ends in any way.
    """
    return Client(endpoint.embed(name, priority, settings), Model)


class Request(RequestHandle[Job], Closing):
    """A request that is bound to its buffers, from ``model.request``.

    Its results are views of the output buffers.
    """

    _waiter = WAITER

    def run(self, **constraints: Unpack[Overrides]) -> Result:
        """Run the model on what the buffers hold, and wait for the result."""
        return run(self._prepare(constraints))

    def close(self) -> None:
        """Let go of the buffers. Runs that are open still finish."""
        self._placement = None


class Session(SessionHandle[Job], Closing):
    """Requests that carry a model's state from each to the next, from ``model.session``.

    These steps run in order. One that fails, times out or is cancelled leaves the state as it was,
    and fails those that are queued behind it.
    """

    def run(self, *inputs: Any, out: Out = None, **constraints: Unpack[Overrides]) -> Result:
        """Run a step and wait for its result. The state's tensors are neither passed nor given."""
        step = self._steps.prepare(inputs, out, constraints)
        result = self._steps.run_directly(step)
        return complete(self._steps.run(step)) if result is None else result

    def reset(self) -> None:
        """Wait for the open steps, and go back to the initial state."""
        complete(self._steps.reset())

    def close(self) -> None:
        """Take no more steps, wait for those that are open, and free the state."""
        complete(self._steps.close())

    def __exit__(self, *error: object) -> None:
        complete(self._steps.close(cancelling=error[0] is not None))


class Stream(StreamHandle[Job], Closing):
    """Frames for a model that may be slower than they come, from ``model.stream``."""

    def __init__(self, frames: FrameQueue[Job]) -> None:
        super().__init__(frames)
        self._pushing = threading.Lock()

    def push(self, *inputs: Any, tag: Any = None) -> Job:
        """Add a frame, whose plain arrays have been copied when this returns."""
        self._frames.origin.check("stream")
        with self._pushing:
            return complete(self._frames.push(inputs, tag))

    def close(self) -> None:
        """Take no more frames, and wait for those that are open."""
        if self._frames.origin.forked:  # The thread that holds the lock may be the parent's.
            return
        with self._pushing:
            requests = self._frames.close()
        for request in requests:
            request.wait()

    def __exit__(self, *error: object) -> None:
        if error[0]:
            complete(WAITER.cancel(self._frames.close()))
        else:
            self.close()


class Burst(BurstHandle, Closing):
    """A core and a worker of one's own, whose runs go past the broker. From ``model.burst``."""

    def __init__(self, driver: BurstDriver, open_timeout_ms: float | None) -> None:
        self._driver, self._lock = driver, threading.Lock()
        complete(driver.open(open_timeout_ms))

    def run(self, *inputs: Any) -> Result:
        """Run once and wait for the result. With no arguments it runs on what ``inputs`` holds."""
        self._driver.origin.check("burst")
        with self._lock:
            return complete(self._driver.run(inputs))

    def wait(self, wait_ms: float | None = None) -> Result | None:
        """Return the result of a run that ``ring_fd`` started, or ``None`` if none came in time."""
        self._driver.origin.check("burst")
        with self._lock:
            return complete(self._driver.wait(wait_ms))

    def close(self) -> None:
        """Give the core back."""
        complete(self._driver.close())


class Results(Iterator[Result], Closing):
    """The results of ``model.generate``. Closing or dropping this cancels the request."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    def __next__(self) -> Result:
        if (result := complete(self._generation.next())) is None:
            raise StopIteration
        return result

    def close(self) -> None:
        complete(self._generation.close())


class Client(BlockingCalls["Model"], Closing):
    """A connection to a daemon, which threads may share and which survives its restarts."""

    def close(self) -> None:
        """Cancel the open requests, and release all that this client holds in the daemon."""
        self._endpoint.close()


class Model(ModelHandle[Job, Request, Stream, Burst, Session], Closing):
    """A model in the daemon, from ``client.load`` or ``client.model``.

    Inputs are positional, or one mapping by name. ``out`` lists a ``Buffer``, or ``None``, for each
    output. ``priority``, ``timeout_ms`` and ``notimode`` default to the model's.
    """

    _waiter, _request_type, _stream_type, _burst_type = WAITER, Request, Stream, Burst
    _session_type = Session

    def run(self, *inputs: Any, out: Out = None, **constraints: Unpack[Overrides]) -> Result:
        """Run the model and wait for the result."""
        model = self._registration
        chosen = model.defaults.override(**constraints) if constraints else model.defaults
        return run(PreparedRequest(model, inputs, out, chosen))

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

        An item is a tuple of inputs, a mapping, or one input. A request that is refused for
        overload is sent again later. There is no timeout unless one is given, and closing the
        generator cancels the open requests.
        """
        window = MapWindow(
            self._registration, WAITER, items, max_in_flight, return_exceptions, constraints
        )
        return _results(window, iter(items))

    def generate(self, *inputs: Any, **constraints: Unpack[Overrides]) -> Results:
        """Start one request to a function that yields, and give a result for each ``yield``.

        ``timeout_ms`` is for each result. Any other model gives one result.
        """
        return Results(Generation(self._registration, WAITER, inputs, constraints))

    def profile(self, *inputs: Any, runs: int = 5, **constraints: Unpack[Overrides]) -> Profile:
        """Time each step of the model, as one request that has no timeout unless given one."""
        request = ProfileRequest(self._registration, inputs, runs, constraints)
        return ProfileRequest.read(run(request))

    def trim(self) -> None:
        """Have the workers, and this client, release the temporary memory that they keep."""
        self._registration.trim()

    def close(self) -> None:
        """Unregister the model. Its open requests still finish."""
        self._registration.close()


class InternalModel(Model):
    """What ``Client(endpoint, InternalModel)`` loads, for the load generator and for Dask."""

    @property
    def cores(self) -> int:
        """How many requests the daemon runs at once."""
        return self._registration.endpoint.limits.cores

    def prepare(self, *inputs: Any, **constraints: Unpack[Overrides]) -> PendingRequest:
        """Check a request as ``submit`` does. The caller then calls its ``start``."""
        model = self._registration
        chosen = model.defaults.override(**constraints)
        return PendingRequest(PreparedRequest(model, inputs, None, chosen))


def _results(window: MapWindow, items: Iterator[Any]) -> Generator[Result | Exception, None, None]:
    try:
        while (result := complete(window.next(items))) is not None:
            while result is not None:
                yield result
                result = window.next_if_ready()
    finally:
        complete(window.cancel())
