"""A worker process: it runs what the broker sends, one thing at a time."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import NoReturn, assert_type

from msgspec.structs import replace

from trilane.runtime.config.settings import MIB, Settings
from trilane.runtime.errors import NotSupportedError, ResourceExhaustedError
from trilane.runtime.protocol import tickets
from trilane.runtime.protocol import worker as messages
from trilane.runtime.protocol.channel import Channel
from trilane.runtime.protocol.records import BurstChannel, Failure
from trilane.runtime.protocol.worker import Command, Done, Run, RunConvoy
from trilane.runtime.system import pages
from trilane.runtime.system.shm import Fd
from trilane.workers.backends.context import CONTEXT
from trilane.workers.backends.registry import Registry
from trilane.workers.errors import failure_of
from trilane.workers.execution.batch import Batch, RowsError
from trilane.workers.execution.burst import Burst
from trilane.workers.execution.checkpoints import Checkpoints, Interrupted
from trilane.workers.execution.housekeeper import Housekeeper
from trilane.workers.execution.interrupter import Interrupter
from trilane.workers.execution.io_binding import Delivery, IoBinding
from trilane.workers.execution.loaded_model import Compute, LoadedModel
from trilane.workers.execution.segments import Imported, Segment
from trilane.workers.execution.spreading import Spreading
from trilane.workers.execution.step_binding import StepBinding
from trilane.workers.execution.surplus import LONG_RUN_S

log = logging.getLogger("trilane")

_BATCH_FAILED = "trilane: a batch on %r failed, so its requests run one by one: %r"
_MAX_BINDINGS = 512
_LINGER_S = 0.001
"""A worker stays awake this long for its next request, since a core that has slept runs slowly.
After a shorter request it waits only as long as that took, to leave a busy machine's cores free."""
_PROMPT_S = 0.003
"""It stays awake only if that request came this soon after the one before."""
_BRIEF_S = 0.00005
"""Nor does it stay awake for less than this, since the broker cannot send another so soon."""


class Worker:
    """Handles the broker's commands in order, and answers each request, load and trial run once."""

    def __init__(
        self, broker: Channel[Command], settings: Settings, registry: Registry, has_slot: bool
    ) -> None:
        self._broker, self._registry, self._has_slot = broker, registry, has_slot
        self._members: list[Run] = []
        self._threads = settings.cores_per_worker
        self._max_spill_bytes = settings.max_client_memory_mb * MIB
        self._models: dict[int, LoadedModel] = {}
        self._segments: dict[tuple[int, int], Segment] = {}
        self._model_id = 0
        self._spreading = Spreading(broker, self._threads)
        self._tickets: Fd | None = None
        self._bindings: dict[tuple[int, ...], IoBinding] = {}
        """The recent bindings, by client, model and the first input's place, or all for a step."""
        self._interrupter = Interrupter(self._interrupt)
        self._unwound: TracebackType | None = None
        """An interrupted run's frames. They may hold much memory, so they outlive the answer."""
        self._housekeeper = Housekeeper(broker, self._models)
        self._ended = self._answered_at = 0.0
        self._cpu_s = 0.0
        """The CPU clock after the last long run. Reading it for each would slow tiny ones."""
        self._ran_short = False
        """Whether the last request failed for want of memory."""
        self._awake_until = 0.0
        self._linger_s = 0 if settings.power == "save" or has_slot else _LINGER_S
        checks = Checkpoints(broker, self._housekeeper.unmapping, self._drop_segment)
        self._checkpoints, self._checkpoint, self._deferred = checks, checks.check, checks.deferred
        yields = os.sched_getscheduler(0) == os.SCHED_IDLE
        self._run_checkpoint = checks.yield_and_check if yields else checks.check
        CONTEXT.cooperate = lambda: checks.cooperate(self._model_id)

    def serve(self) -> NoReturn:
        """Serve until the broker is gone, which raises ``EOFError`` or ``ConnectionError``."""
        while True:
            while self._deferred:
                self._handle(*self._deferred.popleft())
            if self._housekeeper.due_at != math.inf or time.monotonic() < self._awake_until:
                self._housekeeper.wait(self._checkpoints.poller, self._awake_until)
            self._handle(*self._broker.receive())

    def _handle(self, command: Command, fd: Fd | None) -> None:
        match command:
            case Run():
                self._serve_request(command)
            case RunConvoy():
                self._tickets = fd or self._tickets
                self._serve_request(command.first, command)
            case messages.RunBatch():
                members, self._members = self._members, []
                self._serve_batch(command, members)
            case messages.LoadModel():
                self._broker.send(self._load(command, fd))
                self._housekeeper.surplus.rebase()
            case messages.Trial():
                self._broker.send(self._trial(command.model))
                self._housekeeper.surplus.rebase()
            case _:
                self._take_note(command, fd)

    def _take_note(self, command: messages.Notice, fd: Fd | None) -> None:
        match command:
            case messages.Share():
                segment = Imported(fd, command.file_range) if command.file_range else Segment(fd)
                self._segments[command.client, command.segment] = segment
                self._housekeeper.make_room(segment)
            case messages.Member():
                self._members.append(command.run)
            case messages.Spread():
                self._spreading.attach(command.worker, fd)
            case messages.DropSegment():
                self._drop_segment(command)
            case messages.DropModel():
                self._bindings = {k: x for k, x in self._bindings.items() if k[1] != command.model}
                self._housekeeper.drop_model(command.model, self._models.pop(command.model))
                self._checkpoints.forget(command.model)
                self._update_interrupter()
            case messages.TrimModel():
                self._housekeeper.trim(command.model)
            case messages.Poll():
                self._awake_until = math.inf if command.on else 0.0
            case _:
                assert_type(command, messages.Interrupt | messages.Word)  # Its run has ended.

    def _serve_request(self, run: Run, convoy: RunConvoy | None = None) -> None:
        self._checkpoints.started = started = time.monotonic()
        self._checkpoints.is_interrupted, self._spreading.known_wish = False, run.wish
        done, spill = self._run(run)
        if convoy and self._tickets:
            for inputs, outputs in convoy.followers:
                if spill or done.outputs != convoy.outputs or not tickets.take(self._tickets):
                    break
                self._checkpoints.started = time.monotonic()
                done, spill = self._run(run := replace(run, inputs=inputs, outputs=outputs))
        self._answer(run, done, spill)
        del spill
        self._after_answer(run, started)

    def _serve_batch(self, command: messages.RunBatch, members: list[Run]) -> None:
        """Run a batch. The members for which it sends no ``Done`` are queued again."""
        self._checkpoints.started = started = time.monotonic()
        self._checkpoints.is_interrupted, self._spreading.known_wish = False, 1
        self._model_id, done = members[0].model, Done(command.request)
        model = self._models[self._model_id]
        batch = Batch(model, command.max_rows)
        try:
            for run in members:
                with contextlib.suppress(Exception):
                    batch.add(run, self._bind(run, model))
            batch.compute(self._run_checkpoint)
            self._deliver(batch)
        except Interrupted as stop:
            self._unwound = stop.__traceback__
        except RowsError as error:
            done.failure = Failure.of(error)
        except Exception as error:
            self._ran_short = isinstance(error, ResourceExhaustedError) or pages.is_shortage(error)
            if not (model.has_failed_a_batch or self._checkpoints.is_interrupted):
                model.has_failed_a_batch = True
                log.warning(_BATCH_FAILED, members[0].name, error)
        del batch
        self._answer(members[0], done, None)
        self._after_answer(members[0], started)

    def _deliver(self, batch: Batch) -> None:
        """Write the outputs of the members that the broker names. The others have left."""
        self._checkpoints.writing[0] = 1
        try:
            self._broker.send(messages.Computed(len(batch), batch.left_out))
            word = self._checkpoints.wait_for_word()
            for member in word.members if isinstance(word, messages.Deliver) else ():
                with contextlib.suppress(Exception):
                    outputs, spill = batch.deliver(member)
                    self._broker.send(Done(member, outputs), spill)
        finally:
            self._checkpoints.writing[0] = 0

    def _answer(self, run: Run, done: Done, spill: Fd | None) -> None:
        self._spreading.known_wish, self._answered_at = math.inf, time.monotonic()
        done.took_s = self._answered_at - self._checkpoints.started
        if self._ran_short:
            room = self._housekeeper.surplus.room
            self._after_run(run)
            # An engine may leak what it was allocating, and every later request would then fail.
            done.is_spent = self._housekeeper.surplus.room < room / 2
        self._broker.send(done, spill)

    def _after_answer(self, run: Run, started: float) -> None:
        ended, self._unwound = self._answered_at, None
        is_worthwhile = ended - started > _BRIEF_S and started - self._ended < _PROMPT_S
        if is_worthwhile and self._awake_until != math.inf:
            self._awake_until = ended + min(ended - started, self._linger_s)
        self._ended = ended
        if ended - started > LONG_RUN_S:
            self._after_run(run)

    def _drop_segment(self, drop: messages.DropSegment) -> None:
        segment = self._segments.pop((drop.client, drop.segment))
        self._bindings = {key: x for key, x in self._bindings.items() if segment not in x.used}
        self._housekeeper.drop_segment(segment)

    def _after_run(self, run: Run) -> None:
        """Account for a run's memory. If address space is short, give back what can be spared."""
        before_s, self._cpu_s = self._cpu_s, time.thread_time()
        took_s = min(self._cpu_s - before_s, time.monotonic() - self._checkpoints.started)
        self._housekeeper.record(run, took_s)
        ran_short, self._ran_short = self._ran_short, False
        if self._housekeeper.surplus.is_cramped(ran_short=ran_short):
            self._bindings.clear()
            for segment in self._segments.values():
                segment.unmap()
            self._housekeeper.trim(run.model)
            self._housekeeper.finish()
        elif ran_short:
            self._housekeeper.trim(run.model)

    def _run(self, run: Run) -> tuple[Done, Fd | None]:
        self._model_id = run.model
        model = self._models[run.model]
        try:
            binding = self._bind(run, model)
            if run.burst and self._has_slot:
                raise NotSupportedError(
                    f"a burst holds a core, and {run.name!r} runs on an accelerator, which no "
                    "client may keep to itself. Use model.request."
                )
            if run.burst:
                return self._burst(run, run.burst, partial(self._compute, model.run, binding))
            if run.generates:
                return self._generate(run, model, binding)
            compute = model.profiler(run.profile_runs) if run.profile_runs else model.run
            if type(binding) is StepBinding:
                compute = partial(model.step, binding.places)
            outputs, spill = self._compute(compute, binding)
        except Interrupted as stop:
            self._unwound = stop.__traceback__
            return Done(run.request), None
        except Exception as error:
            if self._checkpoints.is_interrupted:  # The error only follows from that.
                return Done(run.request), None
            failure = failure_of(error)
            self._ran_short = isinstance(failure.to_error(), ResourceExhaustedError)
            return Done(run.request, failure=failure), None
        return Done(run.request, outputs), spill

    def _bind(self, run: Run, model: LoadedModel) -> IoBinding:
        key: tuple[int, ...] = run.client, run.model
        for tensor in run.inputs:
            key += tensor.segment, tensor.offset
            if not run.state:
                break
        if (binding := self._bindings.get(key)) and binding.matches(run):
            return binding
        if len(self._bindings) >= _MAX_BINDINGS:
            self._bindings.clear()
        kind = StepBinding if run.state else IoBinding
        signature = model.step_signature if run.state else model.signature
        binding = kind(run, signature, self._segments, self._max_spill_bytes)
        self._bindings[key] = binding
        return binding

    def _compute(self, compute: Compute, binding: IoBinding) -> Delivery:
        try:  # This spells out ``binding.access``, whose cost a tiny request would notice.
            for segment in binding.imported:
                segment.begin_access()
            arrays = compute(binding.inputs, self._run_checkpoint)
            self._checkpoints.writing[0] = 1
            self._checkpoint()  # If it has been abandoned, the caller has its buffers back.
            return binding.deliver(arrays)
        finally:
            self._checkpoints.writing[0] = 0
            for segment in binding.imported:
                segment.end_access()

    def _generate(self, run: Run, model: LoadedModel, binding: IoBinding) -> tuple[Done, None]:
        """Send each result in a memfd of its own, so that no slot is written while it is read."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(binding.access())
            results = model.generate(binding.inputs, self._run_checkpoint)
            for arrays in stack.enter_context(contextlib.closing(results)):
                outputs, file = binding.deliver(arrays)
                size = sum(array.nbytes for array in arrays)
                with CONTEXT.lock:
                    self._broker.send(messages.Yielded(outputs, size), file)
                    del file
                    self._checkpoints.wait_for_word()
                    self._checkpoint()
        return Done(run.request), None

    def _burst(
        self, run: Run, channel: BurstChannel, compute: Callable[[], Delivery]
    ) -> tuple[Done, None]:
        def handle_commands() -> None:
            """Handle commands between the burst's runs, so that other models can be dropped."""
            self._checkpoint()
            while self._deferred:
                self._handle(*self._deferred.popleft())

        segments = {
            n: self._segments[run.client, n] for n in (channel.ring, channel.done, channel.control)
        }
        self._checkpoints.started = math.inf  # Chores are done between its runs.
        Burst(channel, segments, self._spreading.count_cpus).serve(
            compute,
            self._broker.socket.fileno(),
            handle_commands,
            self._housekeeper,
            partial(self._housekeeper.record, run),
        )
        return Done(run.request), None

    def _load(self, load: messages.LoadModel, image: Fd | None) -> messages.ModelLoaded:
        try:
            if image is None:
                raise ResourceExhaustedError("the worker is out of file descriptors.")
            self._models[load.model] = LoadedModel(
                self._registry, load.compiled, image, self._threads, self._has_slot
            )
        except Exception as error:
            return messages.ModelLoaded(failure_of(error))
        if self._has_slot:
            self._checkpoints.cooperate(load.model)
        self._update_interrupter()
        return messages.ModelLoaded()

    def _trial(self, model_id: int) -> Done:
        self._model_id, self._checkpoints.is_interrupted = model_id, False
        with contextlib.suppress(Interrupted):
            self._checkpoint()
            self._models[model_id].warm(self._checkpoint)
        return Done(None)

    def _interrupt(self) -> None:
        """Reach a backend that is in one long native call, from the interrupter's thread."""
        if model := self._models.get(self._model_id):
            model.executable.interrupt()

    def _update_interrupter(self) -> None:
        self._interrupter.keep(any(model.interruptible for model in self._models.values()))
