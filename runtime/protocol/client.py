"""The messages between a client and the broker. docs/protocol.md says when each is sent.

A message is a msgpack array: its name, then its fields in order. Later versions only append fields,
and a reader ignores those that it does not know. A message that "carries" a file has that file's
descriptor sent with it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta

from trilane.runtime.constraints import Priority, RequestStatus
from trilane.runtime.errors import NotSupportedError, TrilaneError, error_from_code
from trilane.runtime.text import encodable

PROTOCOL_VERSION = 1
TOKEN_BYTES = 16
STATUS_SLOTS = 1 << 16
MAX_TENSORS = 1024
MAX_RANK = 32
MAX_NAME_CHARS = 128
MAX_DIRECT_CONNECTIONS = 16
MAX_PROFILE_RUNS = 1000
MAX_BUNDLE = 32
_MAX_ERROR_CHARS = 8000

MAX_CORES, STREAMS, BUNDLES = "max_cores", "streams", "bundles"
TYPES, NOTES, SCALING, SIGNATURE = "types", "notes", "scaling", "signature"
STATE, GENERATE = "state", "generate"
RELOAD, USE_CONVERSIONS = "reload", "use_conversions"
CAPABILITIES = (
    MAX_CORES,
    STREAMS,
    BUNDLES,
    TYPES,
    NOTES,
    SCALING,
    SIGNATURE,
    STATE,
    GENERATE,
    RELOAD,
    USE_CONVERSIONS,
)
"""What has been added to version 1, and may be asked only of a peer whose greeting lists it."""
LATER_TYPES = frozenset(("str", "bytes", "complex64", "complex128"))
"""The types of tensor that need the capability ``TYPES``."""
UNCHANGED = -1
"""The ``spill_offset`` of a state's output that is the same as its input, and was not written."""

Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**62)]
Shape: TypeAlias = Annotated[tuple[Count, ...], Meta(max_length=MAX_RANK)]
Name: TypeAlias = Annotated[str, Meta(max_length=MAX_NAME_CHARS)]
Token: TypeAlias = Annotated[bytes, Meta(min_length=TOKEN_BYTES, max_length=TOKEN_BYTES)]
Seconds: TypeAlias = Annotated[float, Meta(ge=0)]
Priorities: TypeAlias = Annotated[tuple[Priority, ...], Meta(max_length=len(Priority))]
Capabilities: TypeAlias = Annotated[tuple[Name, ...], Meta(max_length=256)]
StatePairs: TypeAlias = Annotated[tuple[tuple[Count, Count], ...], Meta(max_length=MAX_TENSORS)]
"""For each tensor of a session's state, the index of its output and then that of its input."""


def lacks_types() -> NotSupportedError:
    """Return the error for a client whose greeting does not list ``TYPES``."""
    return NotSupportedError(
        "the model has tensors of text, bytes or complex numbers, which a client of an older "
        "release lacks. Install the daemon's release of Trilane for the client."
    )


class Record(msgspec.Struct, array_like=True, gc=False):
    """A part of a message."""


class Message(Record, tag=str.lower):
    """A whole packet."""


class Failure(Record):
    """An error on the wire. ``code`` chooses its class."""

    code: str
    message: str

    @classmethod
    def of(cls, error: TrilaneError) -> Failure:
        return cls(error.code, encodable(str(error)[:_MAX_ERROR_CHARS]))

    def to_error(self) -> TrilaneError:
        return error_from_code(self.code, self.message)


class Spec(Record):
    """A ``TensorSpec`` on the wire."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: str
    layout: str | None
    quant: tuple[float, int] | None
    aliases: tuple[str, ...] = ()


class Input(Record):
    """A contiguous tensor in one of the client's segments."""

    segment: Count
    offset: Count
    dtype: Name
    shape: Shape


class OutputSlot(Record):
    """Where an output should go. One that does not fit is spilled, or if ``strict`` is an error."""

    segment: Count
    offset: Count
    size: Count
    strict: bool


class Output(Record):
    """An output. It is in its slot, or at ``spill_offset`` in the memfd that comes with it.

    One that is state may be ``UNCHANGED`` instead.
    """

    dtype: str
    shape: tuple[int, ...]
    spill_offset: int | None


class FileRange(Record):
    """The part of an imported file that makes a segment. For an eventfd it is empty."""

    offset: Count
    size: Count


class BurstChannel(Record):
    """The segments that make a request a burst: two eventfds and the control block.

    The client writes to ``ring`` to ask for a run, and the worker to ``done`` after it. With
    ``polls``, the worker stays awake between runs.
    """

    ring: Count
    done: Count
    control: Count
    polls: bool


class ExternalFile(Record):
    """Where one of a model's external files lies in the model's memfd."""

    name: str
    offset: Count
    size: Count


class Variable(Record):
    """State that a model does not declare. ``initial`` has its elements, or one for them all."""

    spec: Spec
    shape: Shape
    initial: bytes


class Variables(Record):
    """The state that a model's file defines, and that every session on it carries.

    A step has the ``hidden`` ones as further inputs and outputs, after the declared ones. ``pairs``
    are declared tensors that start as zeros, and ``constants`` names those that no run assigns.
    With an ``obstacle``, the model's device cannot carry them, for that reason.
    """

    hidden: tuple[Variable, ...] = ()
    pairs: StatePairs = ()
    constants: tuple[str, ...] = ()
    obstacle: str | None = None


class Notes(Record):
    """What a model's file says of itself. ``defaults`` names the inputs that it gives a value.

    ``broadcasts`` has, by an output's name, the scalar inputs that are broadcast to that output.
    """

    metadata: dict[str, str] = {}
    defaults: tuple[str, ...] = ()
    broadcasts: dict[str, list[str]] = {}
    variables: Variables | None = None


class Scaling(Record):
    """The model's real value is ``scale * (caller's - zero)``, for all channels or for each."""

    scales: Annotated[tuple[float, ...], Meta(min_length=1)]
    zeros: Annotated[tuple[float, ...], Meta(min_length=1)]


class ConversionSpec(Record):
    """The layout and type in which the caller wants a tensor. ``None`` keeps the model's.

    ``tensor`` is the tensor's name or its index, or ``None`` for every tensor.
    """

    tensor: str | Count | None
    layout: Literal["NHWC", "NCHW", "TRIV", "TRIV2", "RAW"] | None
    dtype: Name | None
    quant: tuple[float, Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]] | None
    model_layout: Literal["NHWC", "NCHW"] | None
    scaling: Scaling | None = None


ConversionSpecs: TypeAlias = Annotated[tuple[ConversionSpec, ...], Meta(max_length=MAX_TENSORS)]


# From the client, on a new connection to the lifeline socket.


class Hello(Message):
    """Make this connection a client's lifeline. Carries the status table."""

    version: int
    token: Token
    name: Name
    capabilities: Capabilities = ()


class Join(Message):
    """Make this a direct connection of the client with that token. ``direct`` is its number."""

    token: Token
    direct: Annotated[int, Meta(gt=0)]


# From the client, on its lifeline.


class Attach(Message):
    """Share a segment. Carries a memfd of fixed size, or with a ``file_range`` any descriptor."""

    segment: Count
    file_range: FileRange | None = None


class Detach(Message):
    """Release a segment, once no open request uses it."""

    segment: Count


class Load(Message):
    """Load a model. Carries a frozen memfd: ``size`` bytes of model, then its external files.

    ``warm`` lists the priorities whose workers load it ahead of its requests. With ``if_known`` it
    may carry any file, and loads only what the daemon has compiled already. Its requests hold at
    most ``max_cores`` at once, and its compiler works at ``priority``. ``signature`` chooses
    among those of a TFLite file.
    """

    model: Count
    name: Name
    device: Name
    warm: Priorities
    size: Count
    external_files: tuple[ExternalFile, ...]
    input_conversions: ConversionSpecs = ()
    output_conversions: ConversionSpecs = ()
    if_known: bool = False
    max_cores: Count | None = None
    priority: Priority = Priority.MID
    signature: Name | None = None


class Use(Message):
    """Load a model that the operator installed, by its name."""

    model: Count
    name: Name
    warm: Priorities
    max_cores: Count | None = None
    input_conversions: ConversionSpecs = ()
    output_conversions: ConversionSpecs = ()
    known_names: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    """The inputs and outputs as an earlier daemon gave them. It is refused if one has moved."""


class PinVersion(Message, tag="pin"):
    """Load the version that the installed model ``of`` has now, which no reload then replaces.

    It does not count as one of the client's models, and shares that one's ``max_cores``.
    """

    model: Count
    of: Count


class Reload(Message):
    """Reload the installed models. It takes up an unused model id, as ``QueryDevices`` does."""

    model: Count


class Unload(Message):
    """Release a model, once no open request uses it."""

    model: Count


class Trim(Message):
    """Have the workers release the temporary memory that they keep for a model."""

    model: Count


class StreamCounts(Message, tag="frames"):
    """Add to a stream's counts in the stats. Only its client knows of the frames that it drops."""

    name: Name
    model: Name
    priority: Priority
    frames: Count
    dropped: Count


class Taken(Message):
    """A generator's reader has taken a result, which makes room for another."""

    request: Count


class QuerySupport(Message, tag="survey"):
    """Ask which nodes of a model a device supports. Carries the model, as ``Load`` does."""

    model: Count
    device: Name
    size: Count
    external_files: tuple[ExternalFile, ...]


class QueryDevices(Message, tag="devices"):
    """Ask what devices there are. Like ``QuerySupport``, it takes up an unused model id."""

    model: Count


# From the client, on a direct connection, or through ZeroMQ in one frame behind its token.


class Submit(Message):
    """Start a request, which gets exactly one ``Outcome``. One with ``state`` is a step."""

    request: Count
    model: Count
    priority: Priority
    submitted_at: Seconds  # on CLOCK_MONOTONIC
    timeout_s: Seconds | None
    direct: Count  # the direct connection to answer on, or 0 for the lifeline
    slot: Annotated[int, Meta(ge=0, lt=STATUS_SLOTS)] | None  # its byte in the status table
    inputs: Annotated[tuple[Input, ...], Meta(max_length=MAX_TENSORS)]
    outputs: Annotated[tuple[OutputSlot, ...], Meta(max_length=MAX_TENSORS)]
    profile_runs: Annotated[int, Meta(ge=0, le=MAX_PROFILE_RUNS)] = 0
    burst: BurstChannel | None = None
    state: StatePairs = ()
    generates: bool = False  # Its results come as ``Partial``, ahead of its outcome.


class Submits(Message):
    """A bundle: several ``Submit`` in one packet, which count as if they had come one by one."""

    submits: Annotated[tuple[Submit, ...], Meta(min_length=1, max_length=MAX_BUNDLE)]


class Cancel(Message):
    """Cancel a request. The only answer is that request's ``Outcome``."""

    request: Count


# From the broker.


class Welcome(Message):
    """The answer to ``Hello``, with the limits that apply to this client."""

    version: int
    cores: int
    max_memory_bytes: int
    max_segments: int
    max_model_bytes: int
    max_message_bytes: int
    capabilities: Capabilities = ()


class Disconnect(Message, tag="farewell"):
    """The broker is about to close this connection, for this reason."""

    failure: Failure


class Started(Message):
    """An embedded daemon tells its owner that it is ready. If it fails, it sends ``Disconnect``."""


class Loaded(Message):
    """A model is ready. One without ``outputs`` declares nothing, and takes any tensors.

    Carries the model's ``Notes`` as msgpack in a memfd, if it ``has_notes``.
    """

    model: int
    device: str
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    has_notes: bool = False


class ShortLoaded(Message, tag="loaded"):
    """``Loaded`` for a client that lacks ``NOTES``: as in the first release, without aliases."""

    model: int
    device: str
    inputs: Sequence[tuple[object, ...]]
    outputs: Sequence[tuple[object, ...]]

    @classmethod
    def of(cls, loaded: Loaded) -> ShortLoaded:
        inputs, outputs = (
            [(spec.name, spec.shape, spec.dtype, spec.layout, spec.quant) for spec in side]
            for side in (loaded.inputs, loaded.outputs)
        )
        return cls(loaded.model, loaded.device, inputs, outputs)


class Reloaded(Message):
    """A reload has given this model a new version, which carries its ``Notes`` if it ``has_notes``.

    With no ``device`` the model cannot follow: it was removed, or now has other tensors.
    """

    model: int
    device: str | None
    has_notes: bool = False


class NotLoaded(Message):
    """A load or a query failed. Another try may succeed with the ``missing`` external files."""

    model: int
    failure: Failure
    missing: tuple[str, ...] = ()


class QueryResult(Message, tag="informed"):
    """The answer to ``QuerySupport``, ``QueryDevices`` or ``Reload``. Carries it as msgpack."""

    model: int


class Outcome(Message):
    """A request has ended. ``overloaded`` says that the same request may be accepted later.

    ``cores`` is the most that it held at once. A daemon without helper threads leaves it out.
    """

    request: int
    status: RequestStatus
    failure: Failure | None = None
    overloaded: bool = False
    outputs: tuple[Output, ...] = ()
    queue_ms: float = 0.0
    run_ms: float = 0.0
    paused_ms: float = 0.0
    preemptions: int = 0
    cores: int = 1


class Partial(Outcome):
    """One result of a generator, whose request stays open. Carries all of its outputs."""


class Outcomes(Message):
    """A bundle of outcomes that carry no file, for requests that came in bundles."""

    outcomes: tuple[Outcome, ...]


Greeting: TypeAlias = Hello | Join
ModelQuery: TypeAlias = Load | Use | PinVersion | QuerySupport | QueryDevices | Reload
ControlMessage: TypeAlias = Attach | Detach | ModelQuery | Unload | Trim | StreamCounts | Taken
RequestMessage: TypeAlias = Submit | Submits | Cancel
Response: TypeAlias = (
    Welcome
    | Disconnect
    | Loaded
    | Reloaded
    | NotLoaded
    | QueryResult
    | Outcome
    | Outcomes
    | Partial
)

CLIENT_MESSAGES: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(
    Greeting | ControlMessage | RequestMessage
)
RESPONSES: msgspec.msgpack.Decoder[Response] = msgspec.msgpack.Decoder(Response)
