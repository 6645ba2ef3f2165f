"""Reading a request's body, within a limit that holds after decompression too."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Mapping

import numpy as np

from trilane.clients.gateway.core.errors import RefusalError
from trilane.clients.gateway.http.connection import RECEIVE_BYTES, Connection
from trilane.runtime.errors import InvalidArgumentError

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_CHUNK_LINE = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*(;[^\r\n]*)?\r\n")
_MAX_LINE_BYTES = 4096


class Body:
    """A body that is read as far as it is needed."""

    def __init__(self, connection: Connection, headers: Mapping[str, str], max_bytes: int) -> None:
        self._start = bytearray()
        self._whole: memoryview | None = None
        self._connection, self._max_bytes = connection, max_bytes
        self._encoding = headers.get("content-encoding", "identity").lower()
        self._framing = headers.get("transfer-encoding", "").lower()
        self._left = int(headers.get("content-length", "").lstrip("0") or 0)
        """The bytes still to come: of the whole body, or of the present chunk."""
        self._framed_bytes = self._left
        self._more_chunks = bool(self._framing)
        self._asks_first = headers.get("expect", "").lower() == "100-continue"
        bits = _WINDOW_BITS.get(self._encoding)
        self._stream = zlib.decompressobj(bits) if bits else None
        self.size = None if self._stream or self._more_chunks else self._left
        """The size of the whole content, if the headers tell it."""

    @property
    def content(self) -> memoryview:
        """What has been read, decompressed. No more can be read while a view of it lasts."""
        return memoryview(self._start) if self._whole is None else self._whole

    @property
    def has_arrived(self) -> bool:
        """Whether all of it has been taken from the connection."""
        return not (self._left or self._more_chunks)

    @property
    def is_whole(self) -> bool:
        return self.has_arrived and not (self._stream and not self._stream.eof)

    def check(self) -> None:
        """Refuse a body whose headers show already that it cannot be taken."""
        if self._framing not in ("", "chunked"):
            message = f"the Transfer-Encoding must be chunked, got {self._framing!r:.40}."
            raise RefusalError("unknown_encoding", message)
        if self._encoding != "identity" and not self._stream:
            message = f"the Content-Encoding must be gzip or deflate, got {self._encoding!r:.40}."
            raise RefusalError("unknown_encoding", message)
        self._check_size(self._framed_bytes)

    async def read_start(self, size: int) -> bool:
        """Read ``size`` bytes of content or all of it, unless the caller sends far more for that.

        Returns whether it did so. This bounds the work that a request can cause before it is known
        whose turn it is.
        """
        connection = self._connection
        if self.size is not None and min(size, self.size) <= len(connection.unread):
            self._start += connection.take(min(size, self.size))
            self._left -= len(self._start)
            return True
        transcript = connection.transcript or []
        most = sum(map(len, transcript)) + size + _MAX_LINE_BYTES
        for _ in range(size // 64 + 2):  # Each piece takes some work, however small it is.
            if len(self._start) >= size or self.is_whole:
                return True
            if sum(map(len, transcript)) >= most:
                break
            await self._read_piece(size - len(self._start))
        return False

    async def read_all(self) -> memoryview:
        if self.size is not None and self._left > len(self._connection.unread):
            whole = np.empty(self.size, np.uint8).data  # Its pages cost nothing until bytes come.
            whole[: len(self._start)] = self._start
            await self.read_into([whole[len(self._start) :]])
            self._whole = whole
        while not self.is_whole:
            await self._read_piece(self._max_bytes + 1 - len(self._start))
        return self.content

    async def read_into(self, targets: Iterable[memoryview]) -> None:
        """Read the rest of a body of known size straight into these places, which it just fills."""
        await self._invite()
        for target in targets:
            await self._connection.read_into(target)
            self._left -= len(target)

    def skip(self) -> bool:
        """Drop the rest of the body if that is here already, and return whether none is to come."""
        if self._left and not self._more_chunks:
            self._left -= len(self._connection.take(self._left))
        return self.has_arrived

    async def _read_piece(self, most: int) -> None:
        """Add up to ``most`` bytes to the content."""
        if self._stream is None:
            self._start += await self._take(most)
            return
        piece = self._stream.unconsumed_tail or await self._take(RECEIVE_BYTES)
        try:
            self._start += (plain := self._stream.decompress(piece, most))
        except zlib.error as error:
            raise InvalidArgumentError(f"the body is not {self._encoding}: {error}.") from None
        self._check_size(len(self._start))
        is_cut_short = self.has_arrived and not (piece or plain or self._stream.eof)
        if is_cut_short or self._stream.unused_data:
            raise InvalidArgumentError(f"the body is not one whole {self._encoding} stream.")

    async def _take(self, most: int) -> bytes:
        """Take the next bytes of the body as it was sent, less the framing of its chunks."""
        connection = self._connection
        if self._asks_first:
            await self._invite()
        if self._more_chunks and not self._left:
            await self._start_chunk()
        if self._left and not connection.unread:
            await connection.receive()
        piece = connection.take(min(self._left, most))
        self._left -= len(piece)
        return piece

    async def _start_chunk(self) -> None:
        if self._framed_bytes and await self._line() != b"\r\n":
            raise InvalidArgumentError("a chunk of the body is longer than it says.")
        if not (match := _CHUNK_LINE.fullmatch(await self._line())):
            raise InvalidArgumentError("a chunk of the body does not start with its size.")
        self._left = int(match[1], 16)
        self._framed_bytes += self._left
        self._check_size(self._framed_bytes)
        trailer_bytes = 0
        while self._more_chunks and not self._left:
            trailer_bytes += len(line := await self._line())
            if trailer_bytes > _MAX_LINE_BYTES:
                raise InvalidArgumentError(f"the trailers are over {_MAX_LINE_BYTES:,} bytes.")
            self._more_chunks = line != b"\r\n"

    async def _line(self) -> bytes:
        if (line := await self._connection.take_until(b"\r\n", _MAX_LINE_BYTES)) is None:
            raise InvalidArgumentError("the body is not in chunks, as its headers say.")
        return line

    async def _invite(self) -> None:
        """Tell a caller who waits for leave, as curl does, to send the body."""
        if self._asks_first and not self._connection.unread and not self.has_arrived:
            await self._connection.write([b"HTTP/1.1 100 Continue\r\n\r\n"])
        self._asks_first = False

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            message = f"the body is over the gateway's max-body-mb of {self._max_bytes >> 20}."
            raise RefusalError("too_large", message)
