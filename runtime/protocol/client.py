"""The messages between a client and the broker. docs/protocol.md says when each is sent.

A message is a msgpack array: its name, then its fields in order. Later versions only append fields,
and a reader ignores those that it does not know. A message that "carries" a file has that file's
descriptor sent with it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, TypeAlias

import msgspec
from msgspec import Meta

from trilane.runtime.constraints import Priority, RequestStatus
from trilane.runtime.errors import NotSupportedError
from trilane.runtime.protocol.records import (
    MAX_TENSORS,
    BurstChannel,
    ConversionSpecs,
    Count,
    ExternalFile,
    Failure,
    FileRange,
    Input,
    Name,
    Output,
    OutputSlot,
    Record,
    Spec,
    StatePairs,
)

PROTOCOL_VERSION = 1
TOKEN_BYTES = 16
STATUS_SLOTS = 1 << 16
MAX_DIRECT_CONNECTIONS = 16
MAX_PROFILE_RUNS = 1000
MAX_BUNDLE = 32

MAX_CORES, STREAMS, BUNDLES = "max_cores", "streams", "bundles"
TYPES, NOTES, SCALING, SIGNATURE = "types", "notes", "scaling", "signature"
STATE, GENERATE = "state", "generate"
RELOAD, USE_CONVERSIONS, UNTIL_WARM = "reload", "use_conversions", "until_warm"
MAX_BATCH = "max_batch"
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
    UNTIL_WARM,
    MAX_BATCH,
)
"""What has been added to version 1, and may be asked only of a peer whose greeting lists it."""
LATER_TYPES = frozenset(("str", "bytes", "complex64", "complex128"))
"""The types of tensor that need the capability ``TYPES``."""

Token: TypeAlias = Annotated[bytes, Meta(min_length=TOKEN_BYTES, max_length=TOKEN_BYTES)]
Seconds: TypeAlias = Annotated[float, Meta(ge=0)]
Priorities: TypeAlias = Annotated[tuple[Priority, ...], Meta(max_length=len(Priority))]
Capabilities: TypeAlias = Annotated[tuple[Name, ...], Meta(max_length=256)]


def lacks_types() -> NotSupportedError:
    """Return the error for a client whose greeting does not list ``TYPES``."""
    return NotSupportedError(
        "the model has tensors of text, bytes or complex numbers, which a client of an older "
        "release lacks. Install the daemon's release of Trilane for the client."
    )


class Message(Record, tag=str.lower):
    """A whole packet."""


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
    among those of a TFLite file. With ``until_warm`` it fails unless it becomes warm. Its
    queued requests are joined, up to ``max_batch`` rows.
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
    until_warm: bool = False
    max_batch: Count = 1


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
    until_warm: bool = False
    max_batch: Count = 1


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

    ``cores`` is the most that it held at once. ``batch_size`` requests ran together.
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
    batch_size: int = 1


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
