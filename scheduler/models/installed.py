"""The installed models by name, and the clients' references that follow them through reloads."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from trilane.runtime.config.settings import Settings
from trilane.runtime.constraints import Priority
from trilane.runtime.errors import InvalidArgumentError, TrilaneError
from trilane.runtime.protocol import worker as compiler
from trilane.runtime.protocol.client import NotLoaded, PinVersion, Reloaded, Use
from trilane.runtime.protocol.records import Failure
from trilane.scheduler.models import limits
from trilane.scheduler.models.references import InstalledRef, OperatorRef, conversions_of
from trilane.scheduler.models.registry import ModelRegistry
from trilane.scheduler.pool.events import Announce
from trilane.scheduler.state import Client, Model, next_serial


class InstalledModels:
    """Lets clients use the operator's models, and moves them to new versions."""

    def __init__(self, registry: ModelRegistry, settings: Settings) -> None:
        self._registry, self._settings = registry, settings
        self._plugin_check: OperatorRef | None = None
        if settings.backend or settings.accelerator:
            check = registry.begin("", None, compiler.CheckPlugins())
            self._plugin_check = self.refer_to(check, lambda: None)
        self.by_name = self.compile(settings, None, lambda: None)

    # The operator's side.

    def are_ready(self) -> bool:
        """Whether the operator's plug-ins and models are in place. Raises if one cannot be."""
        if (check := self._plugin_check) and check.failure:
            raise check.failure.to_error()
        if check and not check.is_busy:
            self._plugin_check = None
        raise_failure(self._settings, self.by_name.values())
        return not any(ref.is_busy for ref in (check, *self.by_name.values()) if ref)

    def compile(
        self, settings: Settings, owner: object, on_change: Callable[[], None]
    ) -> dict[str, OperatorRef]:
        """Begin to compile the models that these settings name. An owner's take turns."""
        begun: dict[tuple[str, str], Model] = {}
        refs = {}
        for name in settings.model:
            entry = settings.installed(name)
            if (key := (entry.source, entry.device)) not in begun:
                task = compiler.Install(entry.source, settings.import_path, entry.device)
                begun[key] = self._registry.begin(name, owner, task)
            refs[name] = self.refer_to(begun[key], on_change, name, max_batch=entry.max_batch)
        return refs

    def refer_to(
        self,
        model: Model,
        on_change: Callable[[], None],
        name: str = "",
        warm: tuple[Priority, ...] = (),
        max_batch: int = 1,
    ) -> OperatorRef:
        ref = OperatorRef(0, None, name, model, warm, max_batch=max_batch, on_change=on_change)
        self._registry.add(ref)
        return ref

    # The clients' side.

    def use(self, client: Client, query: Use | PinVersion) -> None:
        """Give a client a reference to an installed model, or a pin on the version that it has."""
        limits.check_is_unused(client, query.model)
        try:
            ref = self._follow(client, query) if isinstance(query, Use) else _pin(client, query)
            size = ref.model.size if ref.unapplied else 0
            limits.check(self._settings, client, query, size)
        except TrilaneError as error:
            self._registry.refuse(client, NotLoaded(query.model, Failure.of(error)))
            return
        if ref.is_pin:
            client.pins.add(ref.id)
        self._registry.add(ref)

    def _follow(self, client: Client, use: Use) -> InstalledRef:
        if use.name not in self.by_name:
            raise self._not_installed()
        warm = () if self._settings.power == "save" else use.warm
        model, conversions = self.by_name[use.name].model, conversions_of(use)
        ref = InstalledRef(
            use.model, client, use.name, model, warm, use.max_cores, use=use, unapplied=conversions
        )
        ref.until_warm, ref.max_batch = use.until_warm, self.max_batch_of(use)
        return ref

    def max_batch_of(self, use: Use) -> int:
        """Either the operator or the client may vouch that a model's rows are independent."""
        installed = self.by_name.get(use.name)
        return max(use.max_batch, installed.max_batch if installed else 1)

    def _not_installed(self) -> InvalidArgumentError:
        names = ", ".join(map(repr, self.by_name)) or "none"
        return InvalidArgumentError(
            f"no such model is installed; the daemon has {names}. "
            "Its operator can add one with `trilane serve --model NAME=FILE`."
        )

    # After a reload.

    def followers(self) -> list[InstalledRef]:
        refs = (ref for model in self._registry.models.values() for ref in model.refs)
        return [ref for ref in refs if isinstance(ref, InstalledRef) and ref.follows]

    def update(self, ref: InstalledRef, version: Model | None) -> None:
        """Move a reference to the new version of its model, if that has the same tensors.

        ``version`` has the reference's conversions. It is ``None`` if there can be no such model.
        """
        installed = self.by_name.get(ref.name)
        if ref.tensors is None:  # Its conversions are under way, and its client knows nothing yet.
            if installed is None:
                self._registry.fail(ref, compiler.NotCompiled(Failure.of(self._not_installed())))
            else:
                ref.unapplied, ref.max_batch = conversions_of(ref.use), self.max_batch_of(ref.use)
                self._registry.move(ref, installed.model)
            return
        self._registry.announce(Announce(ref.serial))
        client = ref.client
        assert client is not None
        compiled = version.compiled if version else None
        if version and compiled and (compiled.inputs, compiled.outputs) == ref.tensors:
            client.failed_loads.pop(ref.id, None)
            max_batch = self.max_batch_of(ref.use)
            self._replace(ref, _like(ref, model=version, is_outdated=False, max_batch=max_batch))
            news, notes = Reloaded(ref.id, compiled.device, bool(version.notes)), version.notes
        else:
            ref.is_outdated, news, notes = True, Reloaded(ref.id, None), None
            if installed is None or ref.is_vacant:
                client.failed_loads[ref.id] = _why_vacant(ref.name, installed is not None)
            if installed is None and not ref.is_vacant:
                nothing = self._registry.begin("", None, None)
                self._replace(ref, _like(ref, model=nothing, closed=True))
        if client.takes_reloads:
            client.lifeline.send(news, notes)

    def _replace(self, old: InstalledRef, new: InstalledRef) -> None:
        self._registry.add(new, is_silent=True)
        old.closed = True
        self._registry.release(old)


def raise_failure(settings: Settings, refs: Iterable[OperatorRef]) -> None:
    """Raise the first failure of these references to the models that the settings name."""
    for ref in refs:
        if ref.failure is not None:
            source = settings.installed(ref.name).source
            subject = f"cannot install the model {ref.name!r} from {source!r}"
            raise Failure(ref.failure.code, f"{subject}: {ref.failure.message}").to_error()


def _pin(client: Client, pin: PinVersion) -> InstalledRef:
    if failure := client.failed_loads.get(pin.of):
        raise failure.to_error()
    ref = client.models.get(pin.of)
    if not isinstance(ref, InstalledRef) or ref.closed or ref.is_pin:
        raise InvalidArgumentError(f"this client has no installed model {pin.of}.")
    return _like(ref, id=pin.model, is_pin=True, cap_id=ref.id)


def _like(ref: InstalledRef, **changes: Any) -> InstalledRef:
    """Return a new reference with the same options, and no requests."""
    unused: dict[str, Any] = {"held": {}, "users": 0, "closed": False, "pace": None}
    return dataclasses.replace(ref, serial=next_serial(), **unused | changes)


def _why_vacant(name: str, is_back: bool) -> Failure:
    remedy = (
        "It is back with other tensors, so call client.model again."
        if is_back
        else "Requests work again if it comes back."
    )
    return Failure.of(InvalidArgumentError(f"a reload has removed the model {name!r}. {remedy}"))
