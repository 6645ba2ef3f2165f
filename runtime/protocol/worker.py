"""The messages between the broker and the daemon's other processes."""

from __future__ import annotations

import signal
from typing import Any, Literal, TypeAlias

import msgspec

from trilane.runtime.constraints import Priority
from trilane.runtime.protocol import client as wire
from trilane.runtime.protocol import records
from trilane.runtime.protocol.client import Message
from trilane.runtime.protocol.records import Failure, Spec

Role: TypeAlias = Literal["workers", "yielding-workers", "compilers"]
"""What a fork server forks. Yielding workers give way to every other program."""

INTERRUPT_SIGNAL = signal.SIGSTKFLT
"""This follows each ``Interrupt``, to reach a worker whose main thread is in a native call.

A model's subprocesses inherit it as blocked, so it is a signal that no program uses.
"""

CALLS_CLIENT = "<calls>"
"""The name of the client through which a worker's Python models call other models."""

# To a fork server, and back.


class Fork(Message):
    """Fork a child, whose socket this carries. ``label`` goes into its process name."""

    child: int
    label: str
    priority: Priority
    is_for_slot: bool = False  # It is the worker of an accelerator's slot.


class Exited(Message):
    """A child has ended. ``code`` is its exit status, or minus the number of the signal."""

    child: int
    code: int


# To a compiler, which also takes ``Load``, ``QuerySupport`` or ``QueryDevices``.


class Install(Message):
    """Compile a model that the daemon's settings name: a path, or a reference to a factory."""

    source: str
    import_path: tuple[str, ...]
    device: str = "auto"


class Convert(Message):
    """Put conversions around the model whose image this carries. ``Compiled`` answers."""

    compiled: Compiled
    input_conversions: records.ConversionSpecs
    output_conversions: records.ConversionSpecs


class ReadSettings(Message):
    """Read the config file at this path, and add the flags. ``QueryResult`` has the settings."""

    config: bytes
    flags: dict[str, Any]


class CheckPlugins(Message):
    """Check that the plug-ins in the daemon's settings can be imported."""


class Proceed(Message):
    """Go on compiling. If the daemon had what was offered, it would kill the compiler instead."""

    core_crash: str | None = None
    """How an earlier compiler ended while the compute core had this model, if one did."""


# To a worker.


class LoadModel(Message):
    """Load the model whose image this carries. ``ModelLoaded`` answers."""

    model: int
    compiled: Compiled


class Trial(Message):
    """Run a loaded model on zeros, to warm it. ``Done`` answers."""

    model: int


class Share(Message):
    """Take the segment that this carries, which the next request needs."""

    client: int
    segment: int
    file_range: records.FileRange | None


class Run(Message):
    """Run a request. ``Done`` answers. ``wish`` is how many CPUs the broker thinks it can use."""

    request: int
    client: int
    model: int
    name: str
    inputs: tuple[records.Input, ...]
    outputs: tuple[records.OutputSlot, ...]
    profile_runs: int
    burst: records.BurstChannel | None
    wish: int = 1
    takes_later_types: bool = True  # whether its client has the capability
    state: records.StatePairs = ()
    generates: bool = False


class RunConvoy(Message):
    """Run a request, and then its followers, which have other inputs and outputs.

    Each follower needs a ticket, and the request before it must have given these ``outputs``.
    One ``Done`` answers, for the last that ran. The first of these carries the tickets' socket.
    """

    first: Run
    followers: list[tuple[tuple[records.Input, ...], tuple[records.OutputSlot, ...]]]
    outputs: tuple[records.Output, ...]


class Member(Message):
    """Keep this request for the next ``RunBatch``."""

    run: Run


class RunBatch(Message):
    """Run the members that came before as one, of at most so many rows.

    ``Computed`` answers if that gave outputs, and in any case a ``Done`` for the batch comes last.
    """

    request: int
    max_rows: int


class Deliver(Message):
    """Write the outputs of these members. A ``Done`` answers for each that then has them."""

    members: tuple[int, ...]


class Spread(Message):
    """Put helpers on the CPUs that are lent to this ``worker``. Carries the loan table."""

    worker: int


class Interrupt(Message):
    """End the present request or trial run at its next checkpoint.

    If that has ended already, the worker reads this while it is idle and ignores it, so it cannot
    affect a later one.
    """


class Next(Message):
    """Go on with a generator, whose reader has room for another result."""


class DropSegment(Message):
    """Unmap a segment. ``SegmentDropped`` answers."""

    client: int
    segment: int


class DropModel(Message):
    """Close a model. ``ModelDropped`` answers."""

    model: int


class Poll(Message):
    """Stay awake between requests, or sleep."""

    on: bool


class TrimModel(Message):
    """Give back the temporary memory that a model keeps."""

    model: int


# From a worker or a compiler.


class Ready(Message):
    """The child has started. Carries its pidfd. It knows of these accelerators and their slots."""

    pid: int
    accelerators: dict[str, int]


class Offer(Message):
    """Names what is about to be compiled. Equal keys mean equal content, device and conversions."""

    key: bytes
    device: str


class Noted(Message):
    """Carries the ``Notes`` of the model whose ``Compiled`` follows, if it has any."""


class ChannelScaling(records.Record):
    """A caller's ``Scaling``, with the axis of the model's tensor that it runs along, if any."""

    scaling: records.Scaling
    axis: int | None


class Compiled(Message):
    """The model is compiled. Carries a file that never changes, which begins with the image.

    ``own`` is the model's own signature, if conversions make the caller's differ from it.
    ``scalings`` then has an entry for each input, and after those for each output.
    """

    key: bytes
    device: str
    size: int
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    own: tuple[tuple[Spec, ...], tuple[Spec, ...]] | None
    scalings: tuple[ChannelScaling | None, ...] = ()


class NotCompiled(Message):
    failure: Failure
    missing: tuple[str, ...] = ()


class ModelLoaded(Message):
    failure: Failure | None = None


class SegmentDropped(Message):
    """The worker has unmapped the segment of the oldest ``DropSegment`` that was unanswered."""


class ModelDropped(Message):
    """The worker has closed a model. Carries its image, for the broker to free."""


class Wish(Message):
    """The running request could use so many CPUs, which is more than its ``Run`` said."""

    cpus: int


class Cooperating(Message):
    """A model's runs can be abandoned: it has a checkpoint, or a slot. Carries a memfd of one byte.

    That byte is 1 while the worker may be writing outputs. The worker sets it and then looks for an
    ``Interrupt``, and the broker sends one and then reads it. So at least one sees the other.
    """

    model: int


class Yielded(Message):
    """A generator has a result of ``size`` bytes, which this carries. It waits for ``Next``."""

    outputs: tuple[records.Output, ...]
    size: int


class Computed(Message):
    """A batch has the outputs of so many members. It waits for ``Deliver``."""

    size: int
    left_out: dict[int, int]  # the rows of each member for which there was no room


class Done(Message):
    """A request has ended, or with no ``request`` a trial run. Carries any spilled outputs.

    A worker that ``is_spent`` could not get back the memory of a failed run, and must be replaced.
    """

    request: int | None
    outputs: tuple[records.Output, ...] = ()
    failure: Failure | None = None
    is_spent: bool = False
    took_s: float = 0.0


_OwnTask: TypeAlias = Install | Convert | ReadSettings | CheckPlugins
Task: TypeAlias = wire.Load | wire.QuerySupport | wire.QueryDevices | _OwnTask
CompileResult: TypeAlias = Compiled | NotCompiled | wire.QueryResult
Word: TypeAlias = Next | Deliver
"""What lets a run go on that waits for the broker."""
_Chore: TypeAlias = DropSegment | DropModel | TrimModel
Notice: TypeAlias = Spread | Share | Member | Interrupt | Word | Poll | _Chore
Command: TypeAlias = LoadModel | Trial | Run | RunConvoy | RunBatch | Notice
Reply: TypeAlias = (
    Ready
    | Offer
    | Noted
    | CompileResult
    | ModelLoaded
    | SegmentDropped
    | ModelDropped
    | Wish
    | Cooperating
    | Yielded
    | Computed
    | Done
)

FORKS = msgspec.msgpack.Decoder(Fork)
EXITS = msgspec.msgpack.Decoder(Exited)
TASKS: msgspec.msgpack.Decoder[Task | Proceed] = msgspec.msgpack.Decoder(Task | Proceed)
COMMANDS: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
REPLIES: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)
