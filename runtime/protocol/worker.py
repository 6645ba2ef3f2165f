"""The messages between the broker and the daemon's other processes."""

from __future__ import annotations

import signal
from typing import Literal, TypeAlias

import msgspec

from trilane.runtime.protocol.client import (
    BurstChannel,
    Failure,
    FileRange,
    Input,
    Load,
    Message,
    Output,
    OutputSlot,
    QueryDevices,
    QueryResult,
    QuerySupport,
    Spec,
)

Role: TypeAlias = Literal["workers", "yielding-workers", "compilers"]
"""What a template forks."""

INTERRUPT_SIGNAL = signal.SIGUSR1
"""Follows each ``Interrupt``, for a worker whose main thread is in a native call."""

# To a template, and back.


class Fork(Message):
    """Carries the child's socket. ``label`` goes into its process name."""

    child: int
    label: str


class Exited(Message):
    """``code`` is the exit status, or minus the number of the signal."""

    child: int
    code: int


# To a compiler, which also takes a client's ``Load``, ``Survey`` or ``Devices`` as it came.


class Install(Message):
    """Compile the model that has this name in the daemon's settings."""

    name: str


class CheckPlugins(Message):
    """Check that the plug-ins in the daemon's settings can be imported."""


class Proceed(Message):
    """The daemon does not hold what was offered. If it did, the compiler would be ended."""


# To a worker.


class Prepare(Message):
    """Carries a model's image. With ``warm``, the worker also does a trial run."""

    ticket: int
    model: int
    compiled: Compiled
    warm: bool


class Share(Message):
    """Carries a segment that the next run needs."""

    app: int
    segment: int
    window: FileRange | None


class Run(Message):
    ticket: int
    app: int
    model: int
    name: str
    inputs: tuple[Input, ...]
    outputs: tuple[OutputSlot, ...]
    profile_runs: int
    burst: BurstChannel | None


class Interrupt(Message):
    """End this run or trial run at its next checkpoint, if it is still going."""

    ticket: int


class DropSegment(Message):
    app: int
    segment: int


class DropModel(Message):
    model: int


class Poll(Message):
    """Whether to stay awake between runs."""

    on: bool


class TrimModel(Message):
    model: int


# From a worker or a compiler.


class Ready(Message):
    """Carries the child's pidfd."""

    pid: int


class Offer(Message):
    """What is about to be compiled. Equal keys mean equal content, device and conversions."""

    key: bytes
    device: str


class Compiled(Message):
    """Carries a file that never changes, with the image at ``offset``.

    ``own`` is the model's signature, if the caller's is another.
    """

    key: bytes
    device: str
    offset: int
    size: int
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    own: tuple[tuple[Spec, ...], tuple[Spec, ...]] | None


class NotCompiled(Message):
    failure: Failure
    missing: tuple[str, ...] = ()


class Prepared(Message):
    failure: Failure | None = None


class Done(Message):
    """Carries the spilled outputs, if there are any."""

    ticket: int
    outputs: tuple[Output, ...] = ()
    failure: Failure | None = None


Task: TypeAlias = Load | Install | QuerySupport | QueryDevices | CheckPlugins
CompileResult: TypeAlias = Compiled | NotCompiled | QueryResult
Command: TypeAlias = Prepare | Share | Run | Interrupt | DropSegment | DropModel | TrimModel | Poll
Reply: TypeAlias = Ready | Offer | CompileResult | Prepared | Done

FORKS = msgspec.msgpack.Decoder(Fork)
EXITS = msgspec.msgpack.Decoder(Exited)
TASKS: msgspec.msgpack.Decoder[Task | Proceed] = msgspec.msgpack.Decoder(Task | Proceed)
COMMANDS: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
REPLIES: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)
