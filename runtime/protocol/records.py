"""The parts that messages are made of. Like a message, each is a msgpack array of its fields."""

from __future__ import annotations

from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta

from trilane.runtime.errors import TrilaneError, error_from_code
from trilane.runtime.text import encodable

MAX_TENSORS = 1024
MAX_RANK = 32
MAX_NAME_CHARS = 128
_MAX_ERROR_CHARS = 8000
UNCHANGED = -1
"""The ``spill_offset`` of a state's output that is the same as its input, and was not written."""

Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**62)]
Shape: TypeAlias = Annotated[tuple[Count, ...], Meta(max_length=MAX_RANK)]
Name: TypeAlias = Annotated[str, Meta(max_length=MAX_NAME_CHARS)]
StatePairs: TypeAlias = Annotated[tuple[tuple[Count, Count], ...], Meta(max_length=MAX_TENSORS)]
"""For each tensor of a session's state, the index of its output and then that of its input."""


class Record(msgspec.Struct, array_like=True, gc=False):
    """A part of a message."""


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
