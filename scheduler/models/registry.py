"""The daemon's models. Equal ones are one, which lasts as long as anybody has a hold on it."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable
from functools import partial

from trilane.runtime.config.settings import MIB, Settings
from trilane.runtime.errors import (
    InvalidArgumentError,
    ResourceExhaustedError,
    TrilaneError,
)
from trilane.runtime.protocol.client import (
    Failure,
    Load,
    Loaded,
    ModelQuery,
    NotLoaded,
    QueryResult,
    QuerySupport,
    Use,
)
from trilane.runtime.protocol.worker import (
    CheckPlugins,
    Compiled,
    CompileResult,
    Install,
    NotCompiled,
    Task,
)
from trilane.runtime.system import shm
from trilane.runtime.system.shm import Fd, format_size
from trilane.scheduler.frontend.access import too_high
from trilane.scheduler.models.compile_queue import Compilers
from trilane.scheduler.pool.lanes import Lanes
from trilane.scheduler.pool.warmup import Warming
from trilane.scheduler.processes.children import ForkServer
from trilane.scheduler.state import Client, Model, ModelRef

log = logging.getLogger("trilane")


def _size_of(question: ModelQuery, source: Fd | None) -> int:
    if isinstance(question, Load) and question.if_known and source is not None:
        return question.size  # to ask a stranger's file system could take any time
    return shm.sealed_size(source, frozen=True) if isinstance(question, Load | QuerySupport) else 0


class ModelRegistry:
    """``on_compiled`` hears when an app's model is ready for requests, or why it never will be.

    A question about a model or the devices is treated as a model, until a compiler answers it.
    """

    def __init__(
        self,
        settings: Settings,
        fork_server: ForkServer,
        lanes: Lanes,
        warming: Warming,
        on_compiled: Callable[[Client, ModelRef, Failure | None], None],
    ) -> None:
        self.models: dict[int, Model] = {}
        self._settings = settings
        self._lanes = lanes
        self._warming = warming
        self._on_compiled = on_compiled
        self._compilers = Compilers(fork_server, self._on_offer, self._on_finding)
        self._ids = itertools.count(1)
        self._by_key: dict[bytes, Model] = {}
        self._install_error: TrilaneError | None = None
        self._vetting = self._begin(None, 0, "", CheckPlugins()) if settings.backend else None
        self._installed = {
            name: self._begin(None, 0, name, Install(name)) for name in settings.model
        }

    def has_installed(self) -> bool:
        """Whether the operator's plug-ins and models are in place. Raises if one cannot be."""
        if self._install_error is not None:
            raise self._install_error
        vetted = self._vetting is None or self._vetting.closed
        return vetted and all(ref.model.compiled for ref in self._installed.values())

    def ask(self, app: Client, question: ModelQuery, source: Fd | None) -> None:
        if question.model in app.models:
            raise InvalidArgumentError(f"model {question.model} is loaded already.")
        try:
            size = _size_of(question, source)
            self._check(app, question, size)
        except TrilaneError as error:
            self._refuse(app, NotLoaded(question.model, Failure.of(error)))
            return
        if isinstance(question, Use):
            ref = ModelRef(question.model, app, question.name, self._installed[question.name].model)
            ref.model.refs.append(ref)
        else:
            name = question.name if isinstance(question, Load) else ""
            ref = self._begin(app, question.model, name, question, source)
            ref.model.size = size
        if isinstance(question, Load | Use) and self._settings.power != "save":
            ref.warm = question.warm
        app.models[ref.id] = ref
        if ref.model.compiled:
            self._announce(ref, ref.model.compiled)

    def unload(self, app: Client, client_id: int) -> None:
        app.failed_loads.pop(client_id, None)
        if ref := app.models.get(client_id):
            self._close(ref)

    def trim(self, app: Client, client_id: int) -> None:
        if ref := app.models.get(client_id):
            for worker in self._lanes:
                worker.trim_model(ref.model)

    def release(self, ref: ModelRef) -> None:
        """If it is closed and unused."""
        if not ref.closed or ref.users:
            return
        if ref.app is not None:
            del ref.app.models[ref.id]
        model = ref.model
        model.refs.remove(ref)
        self._warming.remove(ref)
        if not model.refs:
            del self.models[model.id]
            if model.compiled:
                del self._by_key[model.compiled.key]
            model.image = None
            self._compilers.abandon(model)
            self._lanes.drop_model(model)

    def _close(self, ref: ModelRef) -> None:
        ref.closed = True
        self.release(ref)

    def _begin(
        self, app: Client | None, client_id: int, name: str, task: Task, source: Fd | None = None
    ) -> ModelRef:
        model = Model(next(self._ids), name)
        model.refs.append(ModelRef(client_id, app, name, model))
        self.models[model.id] = model
        self._compilers.start(model, app, task, source)
        return model.refs[0]

    def _check(self, app: Client, question: ModelQuery, size: int) -> None:
        settings = self._settings
        for priority in question.warm if isinstance(question, Load | Use) else ():
            if priority > app.ceiling:
                raise too_high(app, priority)
        if isinstance(question, Use) and question.name not in self._installed:
            names = ", ".join(map(repr, self._installed)) or "none"
            raise InvalidArgumentError(
                f"no such model is installed; the daemon has {names}. "
                "Its operator can add one with `trilane serve --model NAME=FILE`."
            )
        if len(app.models) >= settings.max_client_models:
            raise ResourceExhaustedError(
                f"this client has {len(app.models)} models loaded, which is the daemon's "
                "max_client_models. Close one first."
            )
        if size > settings.max_model_mb * MIB:
            raise ResourceExhaustedError(
                f"its {format_size(size)} are over the daemon's max_model_mb of "
                f"{settings.max_model_mb}."
            )
        held = {ref.model for ref in app.models.values() if not ref.model.installed}
        total = size + sum(model.size for model in held)
        if size and total > settings.max_client_models_mb * MIB:
            raise ResourceExhaustedError(
                f"this client's models would take {format_size(total)}, over the daemon's "
                f"max_client_models_mb of {settings.max_client_models_mb}. Close one first."
            )

    def _refuse(self, app: Client, answer: NotLoaded) -> None:
        """The cause is kept for the requests that are on their way already."""
        app.failed_loads[answer.model] = answer.failure
        if len(app.failed_loads) > self._settings.max_client_models:
            del app.failed_loads[next(iter(app.failed_loads))]
        app.connection.send(answer)

    def _on_offer(self, model: Model, key: bytes) -> bool:
        """Move the model's holds to an equal one, if there is one."""
        equal = self._by_key.get(key)
        if equal is None or equal.compiled is None:
            return False
        del self.models[model.id]
        equal.refs += model.refs
        for ref in model.refs:
            ref.model = equal
        for ref in model.refs:
            self._announce(ref, equal.compiled)
        return True

    def _on_finding(self, model: Model, finding: CompileResult, fd: Fd | None) -> None:
        if fd is None and not isinstance(finding, NotCompiled):
            error = ResourceExhaustedError("the daemon is out of file descriptors.")
            finding = NotCompiled(Failure.of(error))
        if not isinstance(finding, Compiled):
            for ref in list(model.refs):
                self._end(ref, finding, fd)
        elif not self._on_offer(model, finding.key):  # two apps may have compiled it at once
            model.compiled, model.image, model.size = finding, fd, finding.size
            self._by_key[finding.key] = model
            for ref in list(model.refs):
                self._announce(ref, finding)

    def _announce(self, ref: ModelRef, compiled: Compiled) -> None:
        if (app := ref.app) is None:
            return
        log.info("app %r loaded %r on %s", app.name, ref.name, compiled.device)
        loaded = Loaded(ref.id, compiled.device, compiled.inputs, compiled.outputs)
        self._warming.add(ref, partial(app.connection.send, loaded))
        self._on_compiled(app, ref, None)

    def _end(self, ref: ModelRef, finding: NotCompiled | QueryResult, fd: Fd | None) -> None:
        self._close(ref)
        if (app := ref.app) is None:
            if isinstance(finding, NotCompiled):
                self._install_error = self._why_not_installed(ref.name, finding.failure)
        elif isinstance(finding, NotCompiled):
            self._refuse(app, NotLoaded(ref.id, finding.failure, finding.missing))
            self._on_compiled(app, ref, finding.failure)
        else:
            app.connection.send(finding, fd)
            self._on_compiled(app, ref, Failure.of(InvalidArgumentError("that is no model.")))

    def _why_not_installed(self, name: str, failure: Failure) -> TrilaneError:
        if not name:
            return failure.to_error()
        subject = f"cannot install the model {name!r} from {self._settings.model[name]!r}"
        return Failure(failure.code, f"{subject}: {failure.message}").to_error()
