"""One reload: read the settings, compile the models, warm those that are new, and swap them in."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterator
from typing import TypeAlias

import msgspec

from trilane.runtime.config.settings import Settings
from trilane.runtime.config.sources import Sources
from trilane.runtime.constraints import Priority
from trilane.runtime.errors import InvalidArgumentError, TrilaneError
from trilane.runtime.protocol import worker as compiler
from trilane.runtime.reports import ReloadReport
from trilane.runtime.system import shm
from trilane.scheduler.io.loop import Loop
from trilane.scheduler.models.installed import InstalledModels, raise_failure
from trilane.scheduler.models.references import InstalledRef, OperatorRef, conversions_of
from trilane.scheduler.models.registry import ModelRegistry
from trilane.scheduler.state import Model

OnEnd: TypeAlias = Callable[[ReloadReport | TrilaneError], None]

_RELOADED = "model", "import_path"
"""The settings that need no restart."""


class Reload:
    """Nothing that a client can see changes before the swap, and the swap cannot fail.

    Its preparation is a generator, which yields whenever it waits for a compiler or the pool.
    """

    def __init__(
        self,
        loop: Loop,
        registry: ModelRegistry,
        installed: InstalledModels,
        settings: Settings,
        sources: Sources | None,
        on_end: OnEnd,
    ) -> None:
        self._loop, self._registry, self._installed = loop, registry, installed
        self._started_with = self._settings = settings
        self._on_end = on_end
        self._staged: dict[str, OperatorRef] = {}
        self._converted: dict[tuple[Model, bytes], OperatorRef] = {}
        self._warmed: dict[tuple[Model, Priority], OperatorRef] = {}
        self._refs: list[OperatorRef] = []
        """Every reference that it holds, and gives up when it ends."""
        self.is_preparing = True
        self._preparation = self._prepare(sources)
        self._wake()

    @property
    def waits_for(self) -> str:
        name = next((ref.name for ref in self._refs if ref.is_busy), "")
        return f"the model {name!r}" if name else "the config file"

    def abandon(self) -> None:
        """Leave everything as it was. ``on_end`` is not called."""
        self.is_preparing = False
        self._preparation.close()
        self._release()

    def _wake(self) -> None:
        self._loop.call_later(0, self._advance)  # The registry is in the middle of its own work.

    def _advance(self) -> None:
        if not self.is_preparing:
            return
        try:
            next(self._preparation)
        except StopIteration:
            self.is_preparing = False
            self._loop.spread(self._swap())
        except TrilaneError as error:
            self.abandon()
            self._on_end(error)

    def _release(self) -> None:
        while self._refs:
            self._registry.close(self._refs.pop())

    # Before the swap.

    def _prepare(self, sources: Sources | None) -> Generator[None, None, None]:
        if sources is not None:
            yield from self._read_settings(sources)
        self._staged = self._installed.compile(self._settings, self, self._wake)
        self._refs += self._staged.values()
        yield from self._wait()
        while self._prepare_for_followers():  # More may have come meanwhile.
            yield from self._wait()

    def _read_settings(self, sources: Sources) -> Iterator[None]:
        task = compiler.ReadSettings(os.fsencode(sources.config or ""), sources.flags)
        ref = self._hold(self._registry.begin("", self, task), "")
        while ref.is_busy:
            yield
        if ref.failure is not None:
            raise ref.failure.to_error()
        answer, ref.answer = ref.answer, None
        assert answer is not None
        self._settings = msgspec.msgpack.decode(shm.map_frozen(answer), type=Settings)

    def _wait(self) -> Iterator[None]:
        """Wait for all that has been begun, and raise as soon as some of it fails."""
        while True:
            raise_failure(self._settings, (ref for ref in self._refs if not self._is_misfit(ref)))
            if not any(ref.is_busy for ref in self._refs):
                return
            yield

    def _is_misfit(self, ref: OperatorRef) -> bool:
        """Whether a client's conversions do not suit a new version, which is no fault of that."""
        is_invalid = ref.failure is not None and ref.failure.code == InvalidArgumentError.code
        return is_invalid and ref in self._converted.values()

    def _prepare_for_followers(self) -> bool:
        """Begin the conversions and warm-ups that new versions still lack. Say if there are any.

        A version is warmed even for a reference that cannot follow it, whose client will want it.
        """
        count = len(self._refs)
        for ref in self._installed.followers():
            if ref.name not in self._staged or not self._is_new(ref.name):
                continue
            model, conversions = self._staged[ref.name].model, conversions_of(ref.use)
            if conversions and (key := _key_of(model, ref)) not in self._converted:
                converted = self._registry.convert(model, conversions, self)
                self._converted[key] = self._hold(converted, ref.name)
            elif (model := self._version_for(ref) or model).compiled:
                for lane in ref.warm:
                    if (model, lane) not in self._warmed:
                        self._warmed[model, lane] = self._hold(model, ref.name, lane)
        return len(self._refs) > count

    def _hold(self, model: Model, name: str, *warm: Priority) -> OperatorRef:
        self._refs.append(self._installed.refer_to(model, self._wake, name, warm))
        return self._refs[-1]

    def _is_new(self, name: str) -> bool:
        before, after = self._installed.by_name.get(name), self._staged.get(name)
        return (before and before.model) is not (after and after.model)

    def _version_for(self, ref: InstalledRef) -> Model | None:
        version = self._staged.get(ref.name)
        if version and conversions_of(ref.use):
            version = self._converted.get(_key_of(version.model, ref))
        return version.model if version and not version.closed else None

    # The swap.

    def _swap(self) -> Iterator[None]:
        """Install the new versions at once, and then move the references to them, a few a turn."""
        installed, before, after = self._installed, self._installed.by_name, self._staged
        new = set(filter(self._is_new, {*before, *after}))
        installed.by_name = after
        self._refs = [*before.values(), *(r for r in self._refs if after.get(r.name) is not r)]
        rebatched = {n for n in after.keys() & before if after[n].max_batch != before[n].max_batch}
        for ref in installed.followers():
            if ref.name in new and ref.follows:
                installed.update(ref, self._version_for(ref))
                yield
            elif not ref.is_outdated:  # The operator's word is for the installed version alone.
                ref.max_batch = installed.max_batch_of(ref.use)
        self._release()
        left = (ref for ref in installed.followers() if ref.is_outdated and not ref.is_vacant)
        apps = ((r.client.name, r.name) for r in left if r.client and not r.client.is_for_calls)
        was, now = map(msgspec.structs.asdict, (self._started_with, self._settings))
        report = ReloadReport(
            added=[name for name in after if name not in before],
            changed=[name for name in after if name in before and name in new | rebatched],
            removed=[name for name in before if name not in after],
            unchanged=[name for name in after if name not in new | rebatched],
            cold=sorted({ref.name for ref in self._warmed.values() if ref.is_cold}),
            outdated=sorted(set(apps)),
            need_restart=[key for key in now if now[key] != was[key] and key not in _RELOADED],
        )
        self._on_end(report)


def _key_of(model: Model, ref: InstalledRef) -> tuple[Model, bytes]:
    return model, msgspec.msgpack.encode(conversions_of(ref.use))
