"""The messages between a client and the broker. docs/protocol.md says when each is sent.

A message is a msgpack array: its name, then its fields in order. Later versions only append
fields, and a reader ignores those that it does not know.
"""

from __future__ import annotations

from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta

from trilane.runtime.constraints import Priority, RequestStatus
from trilane.runtime.errors import TrilaneError, error_from_code
from trilane.runtime.text import encodable

PROTOCOL_VERSION = 1
TOKEN_BYTES = 16
STATUS_SLOTS = 1 << 16
MAX_TENSORS = 1024
MAX_RANK = 32
MAX_NAME_CHARS = 128
MAX_DIRECT_CONNECTIONS = 16
MAX_PROFILE_RUNS = 1000
_MAX_ERROR_CHARS = 8000

Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**62)]
Shape: TypeAlias = Annotated[tuple[Count, ...], Meta(max_length=MAX_RANK)]
Name: TypeAlias = Annotated[str, Meta(max_length=MAX_NAME_CHARS)]
Token: TypeAlias = Annotated[bytes, Meta(min_length=TOKEN_BYTES, max_length=TOKEN_BYTES)]
Seconds: TypeAlias = Annotated[float, Meta(ge=0)]
Priorities: TypeAlias = Annotated[tuple[Priority, ...], Meta(max_length=len(Priority))]


class Record(msgspec.Struct, array_like=True, gc=False):
    """A part of a message."""


class Message(Record, tag=str.lower):
    """A whole packet."""


class Failure(Record):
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


class Input(Record):
    """A contiguous tensor in one of the client's segments."""

    segment: Count
    offset: Count
    dtype: Name
    shape: Shape


class OutputSlot(Record):
    """Where an output should go. One that does not fit is spilled, or if ``strict`` refused."""

    segment: Count
    offset: Count
    size: Count
    strict: bool


class Output(Record):
    """An output: in its room, or at ``spill_offset`` in the memfd that comes with the message."""

    dtype: str
    shape: tuple[int, ...]
    spill_offset: int | None


class FileRange(Record):
    """The part of an imported file that is a segment. A doorbell's is empty."""

    offset: Count
    size: Count


class BurstChannel(Record):
    """The segments that make a request a burst: two eventfds, and its panel."""

    ring: Count
    done: Count
    control: Count
    polls: bool


class ExternalFile(Record):
    """One file within a model's memfd."""

    name: str
    offset: Count
    size: Count


class ConversionSpec(Record):
    """The caller's side of a tensor, which is given by name or place, or is ``None`` for all."""

    tensor: str | Count | None
    layout: Literal["NHWC", "NCHW", "TRIV", "TRIV2", "RAW"] | None
    dtype: Name | None
    quant: tuple[float, Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]] | None
    model_layout: Literal["NHWC", "NCHW"] | None


ConversionSpecs: TypeAlias = Annotated[tuple[ConversionSpec, ...], Meta(max_length=MAX_TENSORS)]


# From the client, on a new connection to the lifeline socket.


class Hello(Message):
    """Makes the connection a client's lifeline. Carries the status board."""

    version: int
    token: Token
    name: Name


class Join(Message):
    """Makes the connection a further line on which that client can be answered."""

    token: Token
    line: Annotated[int, Meta(gt=0)]


# From the client, on its lifeline.


class Attach(Message):
    """Carries a segment of shared memory: a fixed memfd, or with a ``window`` any descriptor."""

    segment: Count
    window: FileRange | None = None


class Detach(Message):
    segment: Count


class Load(Message):
    """Carries a frozen memfd: ``size`` bytes of model, then the sidecars.

    With ``if_known`` it may carry any file, and loads only what the daemon has compiled already.
    """

    model: Count
    name: Name
    device: Name
    warm: Priorities
    size: Count
    sidecars: tuple[ExternalFile, ...]
    input_conversions: ConversionSpecs = ()
    output_conversions: ConversionSpecs = ()
    if_known: bool = False


class Use(Message):
    """As ``Load``, for a model that the operator installed."""

    model: Count
    name: Name
    warm: Priorities


class Unload(Message):
    model: Count


class Trim(Message):
    model: Count


class QuerySupport(Message, tag="survey"):
    """Asks which nodes a device supports. Carries a model, as ``Load`` does."""

    model: Count
    device: Name
    size: Count
    sidecars: tuple[ExternalFile, ...]


class QueryDevices(Message, tag="devices"):
    """Asks what devices there are. The query takes up a model id until it is answered."""

    model: Count


# From the client: through ZeroMQ, each in one frame behind the client's token, or on a line.


class Submit(Message):
    request: Count
    model: Count
    priority: Priority
    submitted_at: Seconds  # on CLOCK_MONOTONIC
    timeout_s: Seconds | None
    line: Count  # where to answer; 0 is the lifeline
    slot: Annotated[int, Meta(ge=0, lt=STATUS_SLOTS)] | None
    inputs: Annotated[tuple[Input, ...], Meta(max_length=MAX_TENSORS)]
    outputs: Annotated[tuple[OutputSlot, ...], Meta(max_length=MAX_TENSORS)]
    profile_runs: Annotated[int, Meta(ge=0, le=MAX_PROFILE_RUNS)] = 0
    burst: BurstChannel | None = None


class Cancel(Message):
    request: Count


# From the broker.


class Welcome(Message):
    version: int
    cores: int
    max_memory_bytes: int
    max_segments: int
    max_model_bytes: int
    max_message_bytes: int


class Disconnect(Message, tag="farewell"):
    """Why the broker is about to close this connection."""

    failure: Failure


class Started(Message):
    """From an embedded daemon to its owner, which otherwise gets ``Disconnect``."""


class Loaded(Message):
    """A model without ``outputs`` declares nothing: it takes and gives any tensors."""

    model: int
    device: str
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]


class NotLoaded(Message):
    """``missing`` names the sidecars with which another ``Load`` may succeed."""

    model: int
    failure: Failure
    missing: tuple[str, ...] = ()


class QueryResult(Message, tag="informed"):
    """Carries a memfd with the answer to ``QuerySupport`` or ``QueryDevices``, in msgpack."""

    model: int


class Outcome(Message):
    """The end of a request. ``overloaded`` says that the same request may be accepted later."""

    request: int
    status: RequestStatus
    failure: Failure | None = None
    overloaded: bool = False
    outputs: tuple[Output, ...] = ()
    queue_ms: float = 0.0
    run_ms: float = 0.0
    paused_ms: float = 0.0
    preemptions: int = 0


Greeting: TypeAlias = Hello | Join
ModelQuery: TypeAlias = Load | Use | QuerySupport | QueryDevices
ControlMessage: TypeAlias = Attach | Detach | ModelQuery | Unload | Trim
RequestMessage: TypeAlias = Submit | Cancel
Response: TypeAlias = Welcome | Disconnect | Loaded | NotLoaded | QueryResult | Outcome

CLIENT_MESSAGES: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(
    Greeting | ControlMessage | RequestMessage
)
RESPONSES: msgspec.msgpack.Decoder[Response] = msgspec.msgpack.Decoder(Response)
