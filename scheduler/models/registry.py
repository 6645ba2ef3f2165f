"""The daemon's models, and the references that clients and the operator have to them."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Container, Iterator

from trilane.runtime.config.settings import Settings
from trilane.runtime.errors import (
    InvalidArgumentError,
    ResourceExhaustedError,
    TrilaneError,
    UnavailableError,
)
from trilane.runtime.protocol import client as messages
from trilane.runtime.protocol import worker as compiler
from trilane.runtime.protocol.client import Load, NotLoaded, QueryDevices, QuerySupport
from trilane.runtime.protocol.records import Failure
from trilane.runtime.protocol.worker import Compiled, NotCompiled
from trilane.runtime.system.shm import Fd
from trilane.scheduler.io.loop import Loop
from trilane.scheduler.models import limits
from trilane.scheduler.models.compile_queue import CompileQueue
from trilane.scheduler.models.references import Conversions, InstalledRef, OperatorRef
from trilane.scheduler.policy import events as policy
from trilane.scheduler.pool import events as pool
from trilane.scheduler.processes.forkserver import ForkServer
from trilane.scheduler.state import Client, Model, ModelRef

log = logging.getLogger("trilane")


class ModelRegistry:
    """Keeps one copy of equal models, for as long as anybody has a reference to it.

    A query about a model or the devices is treated as a model until a compiler answers it, so the
    same limits and the same queue apply.
    """

    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        fork_server: ForkServer,
        accelerators: Container[str],
        notify: Callable[[policy.Event | pool.Event], None],
    ) -> None:
        self.models: dict[int, Model] = {}
        self._loop, self._settings, self._notify = loop, settings, notify
        self._queue = CompileQueue(fork_server, self._on_offer, self._on_result)
        self._accelerators, self._ids = accelerators, itertools.count(1)
        self._by_key: dict[bytes, Model] = {}
        self._unannounced: dict[pool.Reference, ModelRef] = {}

    def query(
        self, client: Client, query: Load | QuerySupport | QueryDevices, source: Fd | None
    ) -> None:
        """Begin to load a model for a client, or to answer its query."""
        limits.check_is_unused(client, query.model)
        try:
            size = limits.size_of(query, source)
            limits.check(self._settings, client, query, size)
        except TrilaneError as error:
            self.refuse(client, NotLoaded(query.model, Failure.of(error)))
            return
        model = self.begin(query.name if isinstance(query, Load) else "", client, query, source)
        model.size = size
        ref = ModelRef(query.model, client, model.name, model)
        if isinstance(query, Load):
            ref.warm = () if self._settings.power == "save" else query.warm
            ref.max_cores, ref.until_warm = query.max_cores, query.until_warm
            ref.max_batch = query.max_batch
        self.add(ref)

    def begin(
        self, name: str, owner: object, task: compiler.Task | None, source: Fd | None = None
    ) -> Model:
        """Make a model and queue its task for a compiler. A reference to it must follow at once."""
        model = Model(next(self._ids), name)
        self.models[model.id] = model
        if task is not None:
            self._queue.add(model, owner or model, task, source)
        return model

    def convert(self, model: Model, conversions: Conversions, owner: object) -> Model:
        """Begin a model that has another's image, and these conversions around it."""
        assert model.compiled is not None
        task = compiler.Convert(model.compiled, *conversions)
        converted = self.begin(model.name, owner, task, model.image)
        converted.notes, converted.size = model.notes, model.size
        return converted

    def add(self, ref: ModelRef, *, is_silent: bool = False) -> None:
        """Take a new reference, and tell its client once it is ready, unless it ``is_silent``."""
        ref.model.refs.append(ref)
        if ref.client is not None:
            ref.client.models[ref.id] = ref
        if ref.model.compiled and is_silent:
            self._want_warm(ref)
        elif ref.model.compiled:
            self._on_compiled(ref, ref.model.compiled)

    def move(self, ref: ModelRef, model: Model) -> None:
        """Give another model to a reference that is not ready yet. Its requests are still held."""
        before, ref.model = ref.model, model
        before.refs.remove(ref)
        self.add(ref)
        self._free_if_unused(before)

    def announce(self, announce: pool.Announce) -> None:
        """Say that a model is loaded, once the pool has warmed it as far as it can."""
        ref = self._unannounced.pop(announce.reference, None)
        if isinstance(ref, OperatorRef):
            ref.is_warming, ref.is_cold, ref.failure = False, announce.is_cold, announce.failure
            ref.on_change()
        elif ref is not None and (announce.is_cold or announce.failure):
            error = UnavailableError(
                f"the model {ref.name!r} is not warm: no core was free for it."
            )
            self.fail(ref, NotCompiled(announce.failure or Failure.of(error)))
        elif ref is not None:
            _send_loaded(ref)

    def unload(self, client: Client, ref_id: int) -> None:
        client.failed_loads.pop(ref_id, None)
        if ref := client.models.get(ref_id):
            ref.closed = True
            self.release(ref)

    def close(self, ref: ModelRef) -> None:
        if not ref.closed:
            ref.closed = True
            self.release(ref)

    def release(self, ref: ModelRef) -> None:
        """Free the reference once it is closed and no request uses it.

        The model is freed with its last reference.
        """
        if not ref.closed or ref.users:
            return
        if ref.client is not None and ref.client.models.get(ref.id) is ref:
            del ref.client.models[ref.id]
            ref.client.pins.discard(ref.id)
        self._unannounced.pop(ref.serial, None)
        self._notify(pool.ReferenceReleased(ref.serial))
        ref.model.refs.remove(ref)
        self._free_if_unused(ref.model)

    def refuse(self, client: Client, answer: NotLoaded) -> None:
        """Send a refusal, and keep its cause for the requests that are on their way already."""
        client.failed_loads[answer.model] = answer.failure
        if len(client.failed_loads) > self._settings.max_client_models:
            del client.failed_loads[next(iter(client.failed_loads))]
        client.lifeline.send(answer)

    def fail(
        self, ref: ModelRef, result: NotCompiled | messages.QueryResult, fd: Fd | None = None
    ) -> None:
        """Pass on a compiler's failure or its answer to a query, and fail any requests on it."""
        self.close(ref)
        if isinstance(ref, OperatorRef):
            ref.failure = result.failure if isinstance(result, NotCompiled) else None
            ref.answer = fd
            ref.on_change()
            return
        assert ref.client is not None
        if isinstance(result, NotCompiled):
            failure = result.failure
            self.refuse(ref.client, NotLoaded(ref.id, failure, result.missing))
        else:
            failure = Failure.of(InvalidArgumentError(f"{ref.id} is a query, and not a model."))
            ref.client.lifeline.send(result, fd)
        failed = (policy.Failed(each, failure) for each in _take_held(ref))
        self._loop.spread(map(self._notify, failed))

    def _free_if_unused(self, model: Model) -> None:
        if not model.refs:
            del self.models[model.id]
            if model.compiled:
                del self._by_key[model.compiled.key]
            model.image = model.notes = None
            self._queue.remove(model)
            self._notify(pool.ModelUnloaded(model.id))

    def _on_offer(self, model: Model, key: bytes) -> bool:
        """Move the model's references to an equal model, and return whether there is one."""
        equal = self._by_key.get(key)
        if equal is None or equal.compiled is None:
            return False
        del self.models[model.id]
        equal.refs += model.refs
        for ref in model.refs:
            ref.model = equal
        for ref in model.refs:
            self._on_compiled(ref, equal.compiled)
        return True

    def _on_result(self, model: Model, result: compiler.CompileResult, fd: Fd | None) -> None:
        if fd is None and not isinstance(result, NotCompiled):
            error = ResourceExhaustedError("the daemon is out of file descriptors.")
            result = NotCompiled(Failure.of(error))
        if not isinstance(result, Compiled):
            for ref in list(model.refs):
                self.fail(ref, result, fd)
        elif not self._on_offer(model, result.key):  # Two clients may have compiled it at once.
            model.compiled, model.image, model.size = result, fd, result.size
            model.accelerator = result.device if result.device in self._accelerators else None
            self._by_key[result.key] = model
            for ref in list(model.refs):
                self._on_compiled(ref, result)

    def _on_compiled(self, ref: ModelRef, compiled: Compiled) -> None:
        """Have the pool warm the model, and let the requests that waited for it queue."""
        if obstacle := limits.obstacle_to_batches(ref, compiled):
            self.fail(ref, NotCompiled(Failure.of(obstacle)))
            return
        if isinstance(ref, OperatorRef):
            ref.is_warming = bool(ref.warm or ref.model.accelerator)
            if ref.is_warming:
                self._unannounced[ref.serial] = ref
                self._want_warm(ref)
            ref.on_change()
            return
        client = ref.client
        assert client is not None
        types = {spec.dtype for spec in (*compiled.inputs, *compiled.outputs)}
        if types & messages.LATER_TYPES and not client.takes_later_types:
            self.fail(ref, NotCompiled(Failure.of(messages.lacks_types())))
            return
        if isinstance(ref, InstalledRef):
            if (conversions := ref.unapplied) is not None:
                ref.unapplied = None
                self.move(ref, self.convert(ref.model, conversions, client))
                return
            if moved := ref.moved_tensor((compiled.inputs, compiled.outputs)):
                error = InvalidArgumentError(
                    f"the model {ref.name!r} has its tensor {moved!r} at another position than "
                    "before the daemon restarted. Call client.model again."
                )
                self.fail(ref, NotCompiled(Failure.of(error)))
                return
            ref.tensors = compiled.inputs, compiled.outputs
        log.info("app %r loaded %r on %s", client.name, ref.name, compiled.device)
        if client.is_for_calls or ref.id in client.pins:  # Neither can wait for a warm-up.
            _send_loaded(ref)
        else:
            self._unannounced[ref.serial] = ref
        self._want_warm(ref)
        model = ref.model
        released = (policy.Compiled(each, model.id, model.accelerator) for each in _take_held(ref))
        self._loop.spread(map(self._notify, released))

    def _want_warm(self, ref: ModelRef) -> None:
        assert ref.model.compiled is not None
        device, is_awaited = ref.model.compiled.device, ref.client is None or ref.until_warm
        self._notify(pool.WarmUpWanted(ref.serial, ref.model.id, ref.warm, device, is_awaited))


def _send_loaded(ref: ModelRef) -> None:
    client, compiled, notes = ref.client, ref.model.compiled, ref.model.notes
    assert client is not None and compiled is not None
    loaded = messages.Loaded(
        ref.id, compiled.device, compiled.inputs, compiled.outputs, notes is not None
    )
    if client.takes_notes:
        client.lifeline.send(loaded, notes)
    else:
        client.lifeline.send(messages.ShortLoaded.of(loaded))


def _take_held(ref: ModelRef) -> Iterator[int]:
    """Yield the held requests in order, including any that are held meanwhile."""
    while ref.held:
        del ref.held[request_id := next(iter(ref.held))]
        yield request_id
