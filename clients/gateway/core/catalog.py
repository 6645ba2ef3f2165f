"""The models that the gateway serves, each of which it keeps warm in the lanes that are in use."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Mapping
from functools import partial
from typing import Any, TypeVar

from trilane.clients.aio.waiter import in_thread
from trilane.clients.gateway.core.errors import RefusalError
from trilane.clients.models.registration import Registration
from trilane.clients.monitor.stats_socket import fetch_stats
from trilane.clients.transport.connection import Connection
from trilane.clients.transport.endpoint import Endpoint
from trilane.runtime.constraints import Priority

_T = TypeVar("_T")


class Entry:
    """A model under the name by which it is served."""

    def __init__(self, name: str, model: Registration) -> None:
        self.name, self.model = name, model
        self._kept: dict[Priority, asyncio.Task[None]] = {}
        self._checks: dict[Priority, tuple[Connection, asyncio.Task[None]]] = {}
        self._one_at_a_time = asyncio.Lock()

    def use_lane(self, lane: Priority) -> None:
        """Start to keep the model warm in this lane, unless that has been asked for already."""
        if lane not in self._kept or _has_failed(self._kept[lane]):
            self._kept[lane] = _in_background(self._keep_warm(lane))

    async def warm(self, lane: Priority) -> None:
        """Wait until the model is warm in this lane, after which the daemon keeps it so."""
        connection = self.model.endpoint.connection()
        checked_on, check = self._checks.get(lane, (None, None))
        if check is None or checked_on is not connection or _has_failed(check):
            self._checks[lane] = connection, (check := _in_background(self._check_warm(lane)))
        await asyncio.shield(check)

    async def _keep_warm(self, lane: Priority) -> None:
        async with self._one_at_a_time:
            await in_thread(partial(self.model.keep_warm, [lane]))

    async def _check_warm(self, lane: Priority) -> None:
        await self._keep_warm(lane)
        await in_thread(partial(self.model.await_warm, lane))


class Catalog:
    """The models that the gateway was given, and those that the daemon has installed.

    One that it was given hides an installed one of the same name.
    """

    def __init__(self, endpoint: Endpoint, given: Mapping[str, Registration]) -> None:
        self._endpoint = endpoint
        self._given = {name: Entry(name, model) for name, model in given.items()}
        self._installed: dict[str, Entry] = {}
        self._opening: dict[str, asyncio.Task[Entry]] = {}
        self._fetching: asyncio.Task[dict[str, Any]] | None = None

    async def stats(self) -> dict[str, Any]:
        """Return fresh stats. Callers share a fetch, which takes a thread and many descriptors."""
        if self._fetching:  # It began before this call, and so may miss a reload.
            await asyncio.shield(self._fetching)
        self._fetching = self._fetching or _in_background(self._fetch_stats())
        return await asyncio.shield(self._fetching)

    async def names(self) -> list[str]:
        return sorted({*self._given, *(await self.stats())["installed"]})

    def known(self, name: str, version: str) -> Entry | None:
        """Return a model if that takes no wait. An empty version is the only one, 1."""
        if version and version != "1":
            raise RefusalError("not_found", f"models have only the version 1, got {version!r}.")
        if entry := self._given.get(name):
            return entry
        entry = self._installed.get(name)
        return None if entry is None or entry.model.is_outdated else entry

    async def find(self, name: str, version: str = "") -> Entry:
        """Return a model. All who ask for one that has yet to be opened share the wait."""
        if entry := self.known(name, version):
            return entry
        if name not in self._opening:
            self._opening[name] = _in_background(self._open(name))
        return await asyncio.shield(self._opening[name])

    async def _fetch_stats(self) -> dict[str, Any]:
        try:
            return await in_thread(partial(fetch_stats, self._endpoint.address))
        finally:
            self._fetching = None

    async def _open(self, name: str) -> Entry:
        try:
            self._installed.pop(name, None)
            if name not in (names := await self.names()):
                message = f"there is no model {name!r:.200}; the gateway has {names}."
                raise RefusalError("not_found", message)
            model = Registration(self._endpoint, (), None, None, {})
            model.on_outdated = partial(self._installed.pop, name, None)
            await in_thread(partial(model.use, name))
            return self._installed.setdefault(name, Entry(name, model))
        finally:
            del self._opening[name]


def _in_background(work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
    """Start a task whose error is of interest only to those who await it."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task


def _has_failed(task: asyncio.Task[None]) -> bool:
    return task.done() and task.exception() is not None
