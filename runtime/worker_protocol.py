"""The messages between the broker and the daemon's other processes."""

from __future__ import annotations

from typing import Literal, TypeAlias

import msgspec

from trilane.runtime.protocol import Failure, Input, Message, Output, Part, Room, Spec, Wish

Role: TypeAlias = Literal["workers", "yielding-workers", "compilers"]
"""What a template forks."""

# To a template, and back.


class Fork(Message):
    """Carries the child's socket. ``label`` goes into its process name."""

    child: int
    label: str


class Exited(Message):
    """``code`` is the exit status, or minus the number of the signal."""

    child: int
    code: int


# To a worker or a compiler.


class Compile(Message):
    """Carries the client's frozen memfd."""

    device: str
    size: int
    sidecars: tuple[Part, ...]
    max_tensors: int
    max_nesting: int
    input_wishes: tuple[Wish, ...]
    output_wishes: tuple[Wish, ...]


class Prepare(Message):
    """Carries a model's image. With ``warm``, the worker also does a trial run."""

    ticket: int
    model: int
    name: str
    compiled: Compiled
    warm: bool


class Share(Message):
    """Carries a segment that the next run needs."""

    app: int
    segment: int


class Run(Message):
    ticket: int
    app: int
    model: int
    inputs: tuple[Input, ...]
    outputs: tuple[Room, ...]
    max_spill_bytes: int


class Stop(Message):
    """End this run or trial run at its next checkpoint, if it is still going."""

    ticket: int


class DropSegment(Message):
    app: int
    segment: int


class DropModel(Message):
    model: int


# From a worker or a compiler.


class Ready(Message):
    """Carries the child's pidfd."""

    pid: int


class Compiled(Message):
    """Carries the frozen image. ``own`` is the model's signature, if the caller's is another."""

    device: str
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


Command: TypeAlias = Compile | Prepare | Share | Run | Stop | DropSegment | DropModel
Reply: TypeAlias = Ready | Compiled | NotCompiled | Prepared | Done

FORKS = msgspec.msgpack.Decoder(Fork)
EXITS = msgspec.msgpack.Decoder(Exited)
COMMANDS: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
REPLIES: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)
