"""The head of an HTTP request, and a whole response."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import lru_cache
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import unquote

import httptools

from trilane.clients.gateway.core.errors import RefusalError
from trilane.clients.gateway.http.connection import Connection
from trilane.runtime.errors import InvalidArgumentError

_MAX_HEAD_BYTES = 64 * 1024
_REMEMBERED_BYTES = 2048
"""A caller in a loop sends the same head each time, so a short one is parsed only once."""
_END = b"\r\n\r\n"
_STATUS_LINES = {x.value: f"HTTP/1.1 {x.value} {x.phrase}\r\n" for x in HTTPStatus}


class Head:
    """A request's line and headers. The names of the headers are in lower case."""

    def __init__(self, text: bytes) -> None:
        self.headers: dict[str, str] = {}
        self.size, self.method, self._url = len(text), "", b""
        self._parser = httptools.HttpRequestParser(self)
        try:
            with contextlib.suppress(httptools.HttpParserUpgrade):  # A server may ignore those.
                self._parser.feed_data(text)
        except httptools.HttpParserError as error:
            raise InvalidArgumentError(f"the request is not valid HTTP/1.1: {error}.") from None
        finally:
            del self._parser  # which refers to this object

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        parser = self._parser
        self.method = parser.get_method().decode()
        self.keeps_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        self.path = unquote((httptools.parse_url(self._url).path or b"").decode("latin-1"))


_remembered = lru_cache(maxsize=256)(Head)


async def read_head(connection: Connection) -> Head:
    if _END not in connection.unread:
        Head(connection.unread)  # This refuses at once what can be the start of no request.
    if (text := await connection.take_until(_END, _MAX_HEAD_BYTES)) is None:
        raise RefusalError("too_large", f"the headers are over {_MAX_HEAD_BYTES >> 10} KiB.")
    head = _remembered(text) if len(text) <= _REMEMBERED_BYTES else Head(text)
    if not head.method:
        raise InvalidArgumentError("the request is not valid HTTP/1.1. For gRPC, see --grpc-port.")
    return head


class Response(NamedTuple):
    """``headers`` are whole lines, beside those that every response has."""

    parts: Sequence[bytes | memoryview]
    status: int = 200
    headers: str = "Content-Type: application/json\r\n"

    def head(self, keeps_alive: bool) -> bytes:
        closing = "" if keeps_alive else "Connection: close\r\n"
        return (
            f"{_STATUS_LINES[self.status]}{self.headers}"
            f"Content-Length: {sum(map(len, self.parts))}\r\n{closing}\r\n"
        ).encode()
