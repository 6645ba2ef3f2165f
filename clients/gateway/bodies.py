"""Reading a request's body, within a limit that holds after decompression too."""

from __future__ import annotations

import asyncio
import zlib

from starlette.exceptions import HTTPException
from starlette.requests import Request

PATIENCE_S = 60
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


async def read_body(request: Request, max_bytes: int) -> bytes:
    """Read and decompress a request's body. Raises the HTTP error that says what is wrong."""
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding != "identity" and encoding not in _WINDOW_BITS:
        raise HTTPException(415, f"the Content-Encoding must be gzip or deflate, got {encoding!r}.")
    _check_size(int(request.headers.get("content-length", 0)), max_bytes)
    chunks, size = [], 0
    try:
        async with asyncio.timeout(PATIENCE_S):
            async for chunk in request.stream():
                _check_size(size := size + len(chunk), max_bytes)
                chunks.append(chunk)
    except TimeoutError:
        raise HTTPException(408, f"the body did not arrive within {PATIENCE_S} s.") from None
    if encoding == "identity":
        return b"".join(chunks)
    return await asyncio.to_thread(_decompress, b"".join(chunks), encoding, max_bytes)


def _decompress(body: bytes, encoding: str, max_bytes: int) -> bytes:
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        plain = stream.decompress(body, max_bytes + 1)
    except zlib.error as error:
        raise HTTPException(400, f"the body is not {encoding}: {error}.") from None
    _check_size(len(plain), max_bytes)
    if not stream.eof or stream.unused_data:
        raise HTTPException(400, f"the body is not one whole {encoding} stream.")
    return plain


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise HTTPException(
            413, f"the body is over the gateway's max-body-mb of {max_bytes >> 20}."
        )
