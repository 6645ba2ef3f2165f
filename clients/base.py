"""What the public classes of the blocking and the asyncio client have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar, Unpack

import msgspec
from numpy.typing import DTypeLike

from trilane.clients.buffer import Buffer, File, ShapeLike, import_buffer, new_buffer
from trilane.clients.memory.placement import Placement
from trilane.clients.models import queries
from trilane.clients.models.registration import Registration, Warm
from trilane.clients.monitor.stats_socket import fetch_stats
from trilane.clients.requests.arguments import Buffers, Out
from trilane.clients.requests.bound import BoundRequest, place_in_buffers
from trilane.clients.requests.burst import BurstDriver
from trilane.clients.requests.prepared import PreparedRequest
from trilane.clients.requests.stream import FrameQueue
from trilane.clients.requests.waiter import Waiter
from trilane.clients.sessions.driver import SessionDriver
from trilane.clients.sessions.tensors import Initial, StateNames
from trilane.clients.tensor_info import Infos
from trilane.clients.transport.endpoint import Endpoint
from trilane.runtime.constraints import DropMode, NotiMode, Overrides, Priority
from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.model_files import Source
from trilane.runtime.reports import Device, Verdict
from trilane.runtime.tensors import TensorSpec

# Each client puts its own classes in. These have the same names, since help() shows them.
Model = TypeVar("Model")
Job = TypeVar("Job")
Request = TypeVar("Request")
Stream = TypeVar("Stream")
Burst = TypeVar("Burst")
Session = TypeVar("Session")


class ClientHandle:
    """The members of a client that never wait."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    @property
    def address(self) -> str:
        """The directory of the daemon's sockets, which other processes can give to ``connect``."""
        return str(self._endpoint.address)

    @property
    def name(self) -> str:
        """What this client is called in the daemon's stats."""
        return self._endpoint.name

    @property
    def priority(self) -> Priority:
        """The priority that this client's models have by default."""
        return self._endpoint.defaults.priority

    def __repr__(self) -> str:
        return f"<Client {self.name!r} at {self.address}>"


class BlockingCalls(ClientHandle, Generic[Model]):
    """The methods of a client that block. The asyncio client runs these same ones on a thread."""

    def __init__(self, endpoint: Endpoint, model_type: Callable[[Registration], Model]) -> None:
        super().__init__(endpoint)
        self._model_type = model_type

    def load(
        self,
        source: Source,
        *,
        device: str = "auto",
        signature: str | None = None,
        warm: Warm = None,
        max_cores: int | None = None,
        max_batch: int = 1,
        load_timeout_ms: float | None = None,
        input_info: Infos = None,
        output_info: Infos = None,
        **constraints: Unpack[Overrides],
    ) -> Model:
        """Compile a model from a path, bytes or a ``Graph``.

        ``priority``, ``timeout_ms`` and ``notimode`` become its requests' defaults. ``warm`` lists
        the priorities whose workers prepare it ahead, by default its own. Its requests hold at most
        ``max_cores`` at once. ``input_info`` and ``output_info`` take a ``TensorInfo`` for all
        tensors, or a list or a mapping by name. ``signature`` chooses among those of a TFLite file.

        ``max_batch`` says that rows along the first axis are independent. Queued requests of equal
        shape beyond that axis are then joined, up to so many rows.
        """
        model = Registration(
            self._endpoint, warm, max_cores, load_timeout_ms, constraints, max_batch
        )
        model.upload(source, device, signature, input_info, output_info)
        return self._model_type(model)

    def model(
        self,
        name: str,
        *,
        warm: Warm = None,
        max_cores: int | None = None,
        max_batch: int = 1,
        load_timeout_ms: float | None = None,
        input_info: Infos = None,
        output_info: Infos = None,
        **constraints: Unpack[Overrides],
    ) -> Model:
        """Use a model that the operator installed. The options are those of ``load``.

        After a reload it runs the new version, if that has the same inputs and outputs.
        """
        model = Registration(
            self._endpoint, warm, max_cores, load_timeout_ms, constraints, max_batch
        )
        model.use(name, input_info, output_info)
        return self._model_type(model)

    def reload(self) -> dict[str, Any]:
        """Do what ``trilane reload`` does, and return its report, or raise why it was refused."""
        return msgspec.structs.asdict(queries.reload(self._endpoint))

    def buffer(self, shape: ShapeLike, dtype: DTypeLike | None = None) -> Buffer:
        """Make a zeroed array in shared memory, which requests use without a copy.

        A ``TensorSpec`` gives both the shape and the type.
        """
        return new_buffer(self._endpoint, shape, dtype)

    def import_buffer(
        self, fd_or_path: File, shape: ShapeLike, dtype: DTypeLike | None = None, *, offset: int = 0
    ) -> Buffer:
        """Make a buffer over a file, a memfd or a mappable dma-buf, from ``offset`` bytes on."""
        return import_buffer(self._endpoint, fd_or_path, shape, dtype, offset)

    def devices(self) -> list[Device]:
        """List what the daemon can run models on, and what it could with an engine installed."""
        return queries.devices(self._endpoint)

    def supported_operations(self, source: Source, device: str = "auto") -> list[Verdict]:
        """Say for each node of a model whether the device can run it, and if not why."""
        return queries.supported_operations(self._endpoint, source, device)

    def stats(self) -> dict[str, Any]:
        """Fetch the daemon's stats, as its stats socket gives them."""
        self._endpoint.check_usable()
        self._endpoint.report_streams()
        return fetch_stats(self._endpoint.address)


class ModelHandle(Generic[Job, Request, Stream, Burst, Session]):
    """The members of a model that are the same in both clients."""

    _waiter: Waiter[Job]
    _request_type: Callable[[Registration, Buffers, Buffers, Overrides], Request]
    _stream_type: Callable[[FrameQueue[Job]], Stream]
    _burst_type: Callable[[BurstDriver, float | None], Burst]
    _session_type: Callable[[SessionDriver[Job]], Session]

    def __init__(self, registration: Registration) -> None:
        self._registration = registration

    @property
    def name(self) -> str:
        return self._registration.name

    @property
    def device(self) -> str:
        """The device that runs the model. It is never ``"auto"``, but what that chose."""
        return self._registration.device

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._registration.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._registration.outputs

    @property
    def metadata(self) -> dict[str, str]:
        """A copy of the keys and values in the model's file, such as its class names."""
        return self._registration.metadata

    @property
    def priority(self) -> Priority:
        return self._registration.defaults.priority

    @property
    def timeout_ms(self) -> float | None:
        return self._registration.defaults.timeout_ms

    @property
    def notimode(self) -> NotiMode:
        return self._registration.defaults.notimode

    @property
    def max_cores(self) -> int | None:
        """The most cores that this model's requests hold at once, or ``None`` for no limit."""
        return self._registration.max_cores

    @property
    def max_batch(self) -> int:
        """The ``max_batch`` that it was loaded with. The operator may have set a larger one."""
        return self._registration.max_batch

    def submit(
        self,
        *inputs: Any,
        callback: Callable[[Job], object] | None = None,
        tag: Any = None,
        out: Out = None,
        **constraints: Unpack[Overrides],
    ) -> Job:
        """Start a request and return its job. Plain arrays have been copied by then.

        Bad arguments raise here; anything else arrives through the job. ``callback(job)`` runs
        once, whatever the outcome, on the client's callback thread.

        With asyncio this is not awaited, and the callback runs on the event loop. The copy holds
        the loop up, so for large arrays prefer ``run`` or a buffer.
        """
        model = self._registration
        chosen = model.defaults.override(**constraints) if constraints else model.defaults
        return self._waiter.submit(PreparedRequest(model, inputs, out, chosen), tag, callback)

    def request(
        self, inputs: Buffers, outputs: Buffers, **constraints: Unpack[Overrides]
    ) -> Request:
        """Bind a request to these buffers. It is checked once, and can be run again and again."""
        return self._request_type(self._registration, inputs, outputs, constraints)

    def session(
        self, *, state: StateNames = None, initial: Initial = None, **constraints: Unpack[Overrides]
    ) -> Session:
        """Open a session, whose state stays in shared memory from each step to the next.

        ``state`` maps outputs to the inputs that they become. ``initial`` gives those inputs their
        first values, which are zeros by default where the shape is fixed. A TFLite model's
        variables are state in any case, and start from the file's values.
        """
        steps = SessionDriver(self._registration, self._waiter, state, initial, constraints)
        return self._session_type(steps)

    def stream(
        self,
        *,
        name: str | None = None,
        mode: DropMode | str = DropMode.DROP_OLD,
        callback: Callable[[Job], object] | None = None,
        **constraints: Unpack[Overrides],
    ) -> Stream:
        """Open a stream of frames, of which one is in the daemon and one waits.

        A third replaces the waiting one (DROP_OLD), is dropped (DROP_NEW), or waits for room
        (WAIT). ``callback(job)`` runs for every frame, dropped ones included. The stats count
        its frames under ``name``, by default the model's name and a number.
        """
        frames = FrameQueue(self._registration, self._waiter, name, mode, callback, constraints)
        return self._stream_type(frames)

    def burst(
        self,
        inputs: Buffers | None = None,
        outputs: Buffers | None = None,
        *,
        open_timeout_ms: float | None = 30_000,
        **constraints: Unpack[Overrides],
    ) -> Burst:
        """Hold a core, at HIGH, for runs that bypass the broker. One core stays free of bursts.

        The burst makes its own buffers for tensors of a fixed size. ``timeout_ms`` is for each run.
        With POLLING the worker stays awake, and so does a blocking caller.
        """
        driver = BurstDriver(self._registration, self._waiter, inputs, outputs, constraints)
        return self._burst_type(driver, open_timeout_ms)

    def __repr__(self) -> str:
        return f"<Model {self.name!r} on {self.device}, {self.priority.name}>"


class RequestHandle(Generic[Job]):
    """The members of a bound request that are the same in both clients."""

    _waiter: Waiter[Job]

    def __init__(
        self, model: Registration, inputs: Buffers, outputs: Buffers, constraints: Overrides
    ) -> None:
        self._model, self._origin = model, model.endpoint.origin
        self._defaults = model.defaults.override(**constraints)
        self._placement: Placement | None = place_in_buffers(model, inputs, outputs)

    def submit(
        self,
        *,
        callback: Callable[[Job], object] | None = None,
        tag: Any = None,
        **constraints: Unpack[Overrides],
    ) -> Job:
        """Start a run on what the buffers hold. The options are those of ``Model.submit``."""
        return self._waiter.submit(self._prepare(constraints), tag, callback)

    def _prepare(self, constraints: Overrides) -> BoundRequest:
        self._origin.check("request")
        if self._placement is None:
            raise InvalidArgumentError("the request is closed.")
        return BoundRequest(self._model, self._placement, self._defaults.override(**constraints))


class StreamHandle(Generic[Job]):
    """The members of a stream that never wait."""

    def __init__(self, frames: FrameQueue[Job]) -> None:
        self._frames = frames
        self.mode = frames.mode

    @property
    def name(self) -> str:
        """What this stream is called in the daemon's stats."""
        return self._frames.label.name

    @property
    def dropped(self) -> int:
        """How many frames it has dropped."""
        return self._frames.dropped


class BurstHandle:
    """The members of a burst that never wait."""

    _driver: BurstDriver

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        """The buffers that each run reads."""
        return tuple(self._driver.inputs)

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        """The buffers that each run writes."""
        return tuple(self._driver.outputs)

    @property
    def ring_fd(self) -> int:
        """An eventfd. Any process that writes to it starts a run on what is in ``inputs``."""
        return self._driver.ring

    @property
    def free_fd(self) -> int:
        """An eventfd that is readable once ``inputs`` may be filled.

        It is written to when the burst opens, and whenever ``wait`` has collected a run.
        """
        return self._driver.free.number
