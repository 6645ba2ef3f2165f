"""A model that one worker has loaded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import msgspec
import numpy as np

from trilane.runtime.protocol.worker import Compiled
from trilane.runtime.strings import as_sent
from trilane.runtime.system import pages, shm
from trilane.runtime.system.shm import Fd
from trilane.runtime.tensors import Array, Signature, as_checked, signature_from_wire
from trilane.workers.backends.base import Checkpoint, Executable, Places, Results
from trilane.workers.backends.registry import Registry
from trilane.workers.compute.workspace import check_memory
from trilane.workers.conversion.packing import Packing
from trilane.workers.conversion.tensors import Conversion
from trilane.workers.execution.profiling import summarise

Compute: TypeAlias = Callable[[Sequence[Array], Checkpoint], Sequence[Array]]
_Step: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]


class LoadedModel:
    """An executable with its conversions. ``run`` and ``signature`` are as on the wire.

    ``run_unpacked`` and ``callers`` differ from those in that text and bytes are not packed. A
    model ``on_slot`` is given only copies of its inputs, and no places. So its device never has the
    caller's memory, and may go on with a run whose caller has heard the outcome.
    """

    def __init__(
        self, registry: Registry, compiled: Compiled, file: Fd, threads: int, on_slot: bool = False
    ) -> None:
        self.file = file
        self._image = image = shm.map_frozen(file)[: compiled.size]
        self.executable = registry.open(compiled.device, image, threads)
        self.interruptible = type(self.executable).interrupt is not Executable.interrupt
        inputs, outputs = self._own = signature_from_wire(compiled.inputs, compiled.outputs)
        callers = Signature(tuple(as_checked(x, compiled.device) for x in inputs), outputs)
        self.signature = Signature(*(tuple(map(as_sent, specs)) for specs in callers))
        self.step_signature = Signature(*(x + self.executable.hidden_specs for x in self.signature))
        self.callers, self._compiled, self._on_slot = callers, compiled, on_slot
        self.has_failed_a_batch = False
        self._preparations: list[_Step] = []
        self._completions: list[_Step] = []
        self.run: Compute = self.executable.run
        self._converted_outputs: set[int] = set()
        if on_slot:
            self._wrap(_copies_of, list)
        if compiled.own is not None:
            self._own = signature_from_wire(*compiled.own)
            conversion = Conversion(callers, self._own, compiled.scalings)
            self._wrap(conversion.convert_inputs, conversion.convert_outputs)
            self._converted_outputs = conversion.changed_outputs
        self.run_unpacked, self.packing = self.run, Packing(callers, check_memory)
        if not outputs or self.signature != callers:
            self._wrap(self.packing.unpack_inputs, self.packing.pack_outputs)

    def _wrap(self, before: _Step, after: _Step) -> None:
        self._preparations.insert(0, before)
        self._completions.append(after)
        self.run = partial(_between, before, after, self.run)

    def step(
        self, places: Places, inputs: Sequence[Array], checkpoint: Checkpoint
    ) -> Sequence[Array]:
        """Do as ``run``, for a step of a session. Hidden variables are never converted.

        A converted output gets no place. Its converted value is copied there afterwards, and would
        overwrite any other output that views the backend's result.
        """
        if not self._preparations:
            return self.executable.step(inputs, places, checkpoint)
        taken, given = map(len, self.signature)
        places = {out: x for out, x in places.items() if out not in self._converted_outputs}
        hidden = _copies_of(inputs[taken:]) if self._on_slot else inputs[taken:]
        inputs = [*_through(self._preparations, inputs[:taken]), *hidden]
        outputs = self.executable.step(inputs, {} if self._on_slot else places, checkpoint)
        return [*_through(self._completions, outputs[:given]), *outputs[given:]]

    def generate(self, inputs: Sequence[Array], checkpoint: Checkpoint) -> Results:
        """Do as ``run``, for each result of a generator."""
        results = self.executable.generate(_through(self._preparations, inputs), checkpoint)
        with contextlib.closing(results):
            for outputs in results:
                yield _through(self._completions, outputs)

    def warm(self, checkpoint: Checkpoint) -> None:
        """Do a trial run. Its errors are ignored, since a real request will report them."""
        with contextlib.suppress(Exception):
            self.executable.warm(self._own, checkpoint)

    def close_in_steps(self) -> Iterator[None]:
        """Close the executable and unmap the image, a little for each item."""
        yield from self.executable.close_in_steps()
        if isinstance(mapping := self._image.obj, shm.FrozenMapping):
            yield from pages.release_in_steps(mapping)

    def profiler(self, runs: int) -> Compute:
        """Return a stand-in for ``run`` whose only output is a ``Profile`` in msgpack.

        It does one run that does not count, and then the ``runs`` that do.
        """
        return partial(self._profile, runs)

    def _profile(self, runs: int, inputs: Sequence[Array], checkpoint: Checkpoint) -> list[Array]:
        inputs = _through(self._preparations, inputs)
        self.executable.run(inputs, checkpoint)
        timings = self.executable.profile(inputs, checkpoint, runs)
        profile = summarise(self._compiled.device, self._compiled.size, timings)
        return [np.frombuffer(msgspec.msgpack.encode(profile), np.uint8)]


def _copies_of(arrays: Sequence[Array]) -> Sequence[Array]:
    copies = [array.copy() for array in arrays]
    for array in copies:
        array.setflags(write=False)
    return copies


def _through(steps: Sequence[_Step], arrays: Sequence[Array]) -> Sequence[Array]:
    for step in steps:
        arrays = step(arrays)
    return arrays


def _between(
    before: _Step, after: _Step, compute: Compute, inputs: Sequence[Array], checkpoint: Checkpoint
) -> Sequence[Array]:
    return after(compute(before(inputs), checkpoint))
