"""An HTTP request, as a route sees it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Protocol

from trilane.clients.gateway.core.calls import Call
from trilane.clients.gateway.core.service import Service
from trilane.clients.gateway.http.bodies import Body
from trilane.clients.gateway.http.connection import Connection
from trilane.clients.gateway.http.messages import Head, Response
from trilane.clients.gateway.http.stations import STATIONS, Station
from trilane.runtime.constraints import Priority

LARGE_AS_JSON_BYTES = 4096
"""Outputs of more bytes take long to write as JSON."""


class Host(Protocol):
    """The server of a request."""

    service: Service

    def move_to(self, station: Station, connection: Connection) -> None:
        """Raise, so that the request starts again at that station, unless this is the one."""

    async def before_long_work(self, connection: Connection) -> None:
        """Say that this connection's request is going to keep the process busy."""

    def keeps_idle(self) -> bool:
        """Whether a connection may wait here for its next request."""


class Request:
    """A request whose head has been read. ``calls`` end once its answer has been written."""

    def __init__(self, host: Host, connection: Connection, head: Head) -> None:
        self.host, self.service, self.connection = host, host.service, connection
        self.head, self.headers = head, head.headers
        self.body = Body(connection, head.headers, host.service.options.max_body_bytes)
        self.calls: list[Call] = []
        self.name = self.version = ""
        self.sequel: Callable[[], Awaitable[Response | None]] | None = None
        """What to do after the answer. It may take on further requests, and leave one's answer."""

    def move_to(self, priority: Priority | None) -> None:
        self.host.move_to(STATIONS[priority], self.connection)

    async def weigh(self, is_long: bool) -> None:
        if is_long:
            await self.host.before_long_work(self.connection)

    async def wait_for(self, call: Call, large_bytes: int) -> None:
        """Wait for a call's outcome. Answering is long work if its outputs are that large."""
        self.connection.watch()
        await self.weigh(await call.wait() > large_bytes)
