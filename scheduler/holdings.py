"""The models and shared memory that clients hold in the daemon."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable

from trilane.runtime import memory
from trilane.runtime.errors import InvalidArgumentError, ResourceExhaustedError, TrilaneError
from trilane.runtime.memory import Fd, format_size
from trilane.runtime.protocol import Failure, Load, Loaded, NotLoaded
from trilane.runtime.settings import MIB, Settings
from trilane.runtime.worker_protocol import Compile, Compiled, NotCompiled
from trilane.scheduler.access import Ceilings
from trilane.scheduler.children import Template
from trilane.scheduler.compilers import Compilers
from trilane.scheduler.lanes import Lanes
from trilane.scheduler.records import App, Call, Model, Segment
from trilane.scheduler.warming import Warming

log = logging.getLogger("trilane")


class Holdings:
    """Registers them within the limits, and releases each after its last open request.

    ``on_compiled`` hears when a model's compilation ends, with the failure if there was one.
    """

    def __init__(
        self,
        settings: Settings,
        ceilings: Ceilings,
        template: Template,
        lanes: Lanes,
        warming: Warming,
        on_compiled: Callable[[Model, Failure | None], None],
    ) -> None:
        self._settings = settings
        self._ceilings = ceilings
        self._lanes = lanes
        self._warming = warming
        self._on_compiled = on_compiled
        self._compilers = Compilers(template, self._on_result)
        self._model_ids = itertools.count(1)

    def attach(self, app: App, segment_id: int, fd: Fd | None) -> None:
        """Clients are told the limits and keep to them, so a refusal ends the connection."""
        size, settings = memory.sealed_size(fd), self._settings
        assert fd is not None
        if segment_id in app.segments:
            raise InvalidArgumentError(f"segment {segment_id} is attached already.")
        if len(app.segments) >= settings.max_client_buffers:
            raise ResourceExhaustedError(
                f"this client holds {len(app.segments)} segments of shared memory, "
                "which is the daemon's max_client_buffers."
            )
        total = app.allocated_bytes - app.freed_bytes + size
        if total > settings.max_client_memory_mb * MIB:
            raise ResourceExhaustedError(
                f"{format_size(total)} of shared memory is over the daemon's "
                f"max_client_memory_mb of {settings.max_client_memory_mb}."
            )
        app.segments[segment_id] = Segment(segment_id, fd, size)
        app.allocated_bytes += size

    def detach(self, app: App, segment_id: int) -> None:
        if segment := app.segments.get(segment_id):
            segment.closed = True
            self._release_segment(app, segment)

    def load(self, app: App, load: Load, source: Fd | None) -> None:
        if load.model in app.models:
            raise InvalidArgumentError(f"model {load.model} is loaded already.")
        try:
            size = memory.sealed_size(source, frozen=True)
            self._check_load(app, load, size)
        except TrilaneError as error:
            self._refuse(app, NotLoaded(load.model, Failure.of(error)))
            return
        assert source is not None
        model = Model(next(self._model_ids), load.model, app, load.name, load.warm, size=size)
        app.models[load.model] = model
        limits = self._settings.max_tensors, self._settings.max_model_nesting
        wishes = load.input_wishes, load.output_wishes
        order = Compile(load.device, load.size, load.sidecars, *limits, *wishes)
        self._compilers.compile(model, order, source)

    def unload(self, app: App, client_id: int) -> None:
        app.failed_loads.pop(client_id, None)
        if model := app.models.get(client_id):
            model.closed = True
            self._release_model(model)

    def close_all(self, app: App) -> None:
        for segment_id in list(app.segments):
            self.detach(app, segment_id)
        for client_id in list(app.models):
            self.unload(app, client_id)

    def hold(self, call: Call) -> None:
        call.model.users += 1
        for segment in call.segments:
            segment.users += 1

    def let_go(self, call: Call) -> None:
        call.model.users -= 1
        self._release_model(call.model)
        for segment in call.segments:
            segment.users -= 1
            self._release_segment(call.app, segment)

    def _check_load(self, app: App, load: Load, size: int) -> None:
        settings = self._settings
        for priority in load.warm:
            self._ceilings.check(app.peer.uid, priority)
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
        total = size + sum(model.size for model in app.models.values())
        if total > settings.max_client_models_mb * MIB:
            raise ResourceExhaustedError(
                f"this client's models would take {format_size(total)}, over the daemon's "
                f"max_client_models_mb of {settings.max_client_models_mb}. Close one first."
            )

    def _refuse(self, app: App, answer: NotLoaded) -> None:
        """The cause is kept for the requests that are on their way already."""
        app.failed_loads[answer.model] = answer.failure
        if len(app.failed_loads) > self._settings.max_client_models:
            del app.failed_loads[next(iter(app.failed_loads))]
        app.link.send(answer)

    def _release_segment(self, app: App, segment: Segment) -> None:
        if segment.closed and not segment.users:
            del app.segments[segment.id]
            app.freed_bytes += segment.size
            self._lanes.drop_segment(app.id, segment.id)

    def _release_model(self, model: Model) -> None:
        if model.closed and not model.users:
            del model.app.models[model.client_id]
            model.image = None
            self._compilers.abandon(model)
            self._warming.remove(model)
            self._lanes.drop_model(model)

    def _on_result(self, model: Model, result: Compiled | NotCompiled, image: Fd | None) -> None:
        link = model.app.link
        if isinstance(result, Compiled) and image is None:
            error = ResourceExhaustedError("the daemon is out of file descriptors.")
            result = NotCompiled(Failure.of(error))
        if isinstance(result, NotCompiled):
            self.unload(model.app, model.client_id)
            self._refuse(model.app, NotLoaded(model.client_id, result.failure, result.missing))
            self._on_compiled(model, result.failure)
            return
        log.info("app %r loaded %r on %s", model.app.name, model.name, result.device)
        model.compiled, model.image = result, image
        model.size = memory.sealed_size(image, frozen=True)
        loaded = Loaded(model.client_id, result.device, result.inputs, result.outputs)
        self._warming.add(model, lambda: link.send(loaded))
        self._on_compiled(model, None)
