"""The daemon's models, and the references that clients and the operator have to them."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator

from trilane.runtime.config.settings import MIB, Settings
from trilane.runtime.errors import InvalidArgumentError, ResourceExhaustedError, TrilaneError
from trilane.runtime.protocol import client as messages
from trilane.runtime.protocol import worker as compiler
from trilane.runtime.protocol.client import Failure, Load, ModelQuery, NotLoaded, Use
from trilane.runtime.protocol.worker import Compiled, NotCompiled
from trilane.runtime.system import shm
from trilane.runtime.system.shm import Fd, format_size
from trilane.scheduler.errors import too_high
from trilane.scheduler.io.loop import Loop
from trilane.scheduler.models.compile_queue import CompileQueue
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
        notify: Callable[[policy.Event | pool.Event], None],
    ) -> None:
        self.models: dict[int, Model] = {}
        self._loop, self._settings, self._notify = loop, settings, notify
        self._queue = CompileQueue(fork_server, self._on_offer, self._on_result)
        self._ids = itertools.count(1)
        self._by_key: dict[bytes, Model] = {}
        self._unannounced: dict[pool.Reference, tuple[Client, messages.Loaded, Fd | None]] = {}
        self._install_error: TrilaneError | None = None
        check = compiler.CheckPlugins()
        self._plugin_check = self._begin(None, 0, "", check) if settings.backend else None
        self._installed = {
            name: self._begin(None, 0, name, compiler.Install(name)) for name in settings.model
        }

    def has_installed(self) -> bool:
        """Whether the operator's plug-ins and models are in place. Raises if one cannot be."""
        if self._install_error is not None:
            raise self._install_error
        checked = self._plugin_check is None or self._plugin_check.closed
        return checked and all(ref.model.compiled for ref in self._installed.values())

    def query(self, client: Client, query: ModelQuery, source: Fd | None) -> None:
        """Begin to load a model for a client, or to answer its query."""
        if query.model in client.models:
            raise InvalidArgumentError(f"model {query.model} is loaded already.")
        try:
            size = _size_of(query, source)
            self._check(client, query, size)
        except TrilaneError as error:
            self._refuse(client, NotLoaded(query.model, Failure.of(error)))
            return
        if isinstance(query, Use):
            ref = ModelRef(query.model, client, query.name, self._installed[query.name].model)
            ref.model.refs.append(ref)
        else:
            name = query.name if isinstance(query, Load) else ""
            ref = self._begin(client, query.model, name, query, source)
            ref.model.size = size
        if isinstance(query, Load | Use):
            ref.warm = () if self._settings.power == "save" else query.warm
            ref.max_cores = query.max_cores
        client.models[ref.id] = ref
        if ref.model.compiled:
            self._on_compiled(ref, ref.model.compiled)

    def unload(self, client: Client, ref_id: int) -> None:
        client.failed_loads.pop(ref_id, None)
        if ref := client.models.get(ref_id):
            self._close(ref)

    def announce(self, reference: pool.Reference) -> None:
        """Tell a client that its model is loaded, once the pool has warmed it as far as it can."""
        client, loaded, notes = self._unannounced.pop(reference)
        if client.takes_notes:
            client.lifeline.send(loaded, notes)
        else:
            client.lifeline.send(messages.ShortLoaded.of(loaded))

    def release(self, ref: ModelRef) -> None:
        """Free the reference once it is closed and no request uses it.

        The model is freed with its last reference.
        """
        if not ref.closed or ref.users:
            return
        if ref.client is not None:
            del ref.client.models[ref.id]
            self._unannounced.pop((ref.client.id, ref.id), None)
            self._notify(pool.ReferenceReleased((ref.client.id, ref.id)))
        model = ref.model
        model.refs.remove(ref)
        if not model.refs:
            del self.models[model.id]
            if model.compiled:
                del self._by_key[model.compiled.key]
            model.image = model.notes = None
            self._queue.remove(model)
            self._notify(pool.ModelUnloaded(model.id))

    def _close(self, ref: ModelRef) -> None:
        ref.closed = True
        self.release(ref)

    def _begin(
        self,
        client: Client | None,
        ref_id: int,
        name: str,
        task: compiler.Task,
        source: Fd | None = None,
    ) -> ModelRef:
        """Make a model with one reference, and queue its task for a compiler."""
        model = Model(next(self._ids), name)
        model.refs.append(ModelRef(ref_id, client, name, model))
        self.models[model.id] = model
        self._queue.add(model, client, task, source)
        return model.refs[0]

    def _check(self, client: Client, query: ModelQuery, size: int) -> None:
        """Raise if the client may not have this model, or has no room for it."""
        settings = self._settings
        for priority in query.warm if isinstance(query, Load | Use) else ():
            if priority > client.max_priority:
                raise too_high(client, priority)
        cap = query.max_cores if isinstance(query, Load | Use) else None
        if cap is not None and cap < settings.cores_per_worker:
            raise InvalidArgumentError(
                f"max_cores is {cap}, but each request takes {settings.cores_per_worker}, which "
                "is the daemon's cores_per_worker."
            )
        if isinstance(query, Use) and query.name not in self._installed:
            names = ", ".join(map(repr, self._installed)) or "none"
            raise InvalidArgumentError(
                f"no such model is installed; the daemon has {names}. "
                "Its operator can add one with `trilane serve --model NAME=FILE`."
            )
        if len(client.models) >= settings.max_client_models:
            raise ResourceExhaustedError(
                f"this client has {len(client.models)} models loaded, which is the daemon's "
                "max_client_models. Close one first."
            )
        if size > settings.max_model_mb * MIB:
            raise ResourceExhaustedError(
                f"its {format_size(size)} are over the daemon's max_model_mb of "
                f"{settings.max_model_mb}."
            )
        held = {ref.model for ref in client.models.values() if not ref.model.installed}
        total = size + sum(model.size for model in held)
        if size and total > settings.max_client_models_mb * MIB:
            raise ResourceExhaustedError(
                f"this client's models would take {format_size(total)}, over the daemon's "
                f"max_client_models_mb of {settings.max_client_models_mb}. Close one first."
            )

    def _refuse(self, client: Client, answer: NotLoaded) -> None:
        """Send a refusal, and keep its cause for the requests that are on their way already."""
        client.failed_loads[answer.model] = answer.failure
        if len(client.failed_loads) > self._settings.max_client_models:
            del client.failed_loads[next(iter(client.failed_loads))]
        client.lifeline.send(answer)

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
                self._on_no_model(ref, result, fd)
        elif not self._on_offer(model, result.key):  # Two clients may have compiled it at once.
            model.compiled, model.image, model.size = result, fd, result.size
            self._by_key[result.key] = model
            for ref in list(model.refs):
                self._on_compiled(ref, result)

    def _on_compiled(self, ref: ModelRef, compiled: Compiled) -> None:
        """Have the pool warm the model, and let the requests that waited for it queue."""
        if (client := ref.client) is None:
            return
        types = {spec.dtype for spec in (*compiled.inputs, *compiled.outputs)}
        if types & messages.LATER_TYPES and not client.takes_later_types:
            self._on_no_model(ref, NotCompiled(Failure.of(messages.lacks_types())), None)
            return
        log.info("app %r loaded %r on %s", client.name, ref.name, compiled.device)
        notes = ref.model.notes
        loaded = messages.Loaded(
            ref.id, compiled.device, compiled.inputs, compiled.outputs, notes is not None
        )
        self._unannounced[client.id, ref.id] = client, loaded, notes
        self._notify(
            pool.WarmUpWanted((client.id, ref.id), ref.model.id, ref.warm, compiled.device)
        )
        released = (policy.Compiled(each, ref.model.id) for each in _take_held(ref))
        self._loop.spread(map(self._notify, released))

    def _on_no_model(
        self, ref: ModelRef, result: NotCompiled | messages.QueryResult, fd: Fd | None
    ) -> None:
        """Pass on a compiler's failure or its answer to a query, and fail any requests on it."""
        self._close(ref)
        if (client := ref.client) is None:
            if isinstance(result, NotCompiled):
                self._install_error = self._why_not_installed(ref.name, result.failure)
            return
        if isinstance(result, NotCompiled):
            failure = result.failure
            self._refuse(client, NotLoaded(ref.id, failure, result.missing))
        else:
            failure = Failure.of(InvalidArgumentError(f"{ref.id} is a query, and not a model."))
            client.lifeline.send(result, fd)
        failed = (policy.Failed(each, failure) for each in _take_held(ref))
        self._loop.spread(map(self._notify, failed))

    def _why_not_installed(self, name: str, failure: Failure) -> TrilaneError:
        if not name:
            return failure.to_error()
        subject = f"cannot install the model {name!r} from {self._settings.model[name]!r}"
        return Failure(failure.code, f"{subject}: {failure.message}").to_error()


def _size_of(query: ModelQuery, source: Fd | None) -> int:
    if isinstance(query, Load) and query.if_known and source is not None:
        return query.size  # The file is the client's own, and its file system could block us.
    has_file = isinstance(query, Load | messages.QuerySupport)
    return shm.sealed_size(source, frozen=True) if has_file else 0


def _take_held(ref: ModelRef) -> Iterator[int]:
    """Yield the held requests in order, including any that are held meanwhile."""
    while ref.held:
        del ref.held[request_id := next(iter(ref.held))]
        yield request_id
