"""The model behind an endpoint: keeping it loaded in the daemon, and running it on a frame."""

from __future__ import annotations

import asyncio
import logging
import os
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from blake3 import blake3

from trilane.clients.aio.client import Client, Model
from trilane.clients.aio.waiter import in_thread
from trilane.clients.frigate.boxes import Decoder
from trilane.clients.frigate.frames import ImageInput
from trilane.clients.frigate.messages import Frame
from trilane.clients.models.registration import Registration
from trilane.clients.transport.connection import Reply
from trilane.clients.transport.endpoint import connect
from trilane.runtime.constraints import Overrides, Priority
from trilane.runtime.errors import (
    InvalidArgumentError,
    RequestTimeoutError,
    TrilaneError,
    UnavailableError,
)
from trilane.runtime.tensors import Array

_log = logging.getLogger("trilane.frigate")

_WATCH_S = 0.25
_SHARE_OF_TIMEOUT = 0.9
"""The rest is for the frame's way here and the reply's way back."""


@dataclass(frozen=True)
class DetectorOptions:
    """``address`` is the daemon's, and ``timeout_ms`` is how long Frigate waits for a reply."""

    path: Path
    address: str | None
    device: str
    priority: Priority
    timeout_ms: float | None


class Detector:
    """Runs one model file, on whichever daemon is up."""

    def __init__(self, options: DetectorOptions) -> None:
        self.file_name = options.path.name
        self._options = options
        self._size, self._digest = _fingerprint(options.path)
        self._limit_ms = options.timeout_ms and options.timeout_ms * _SHARE_OF_TIMEOUT
        self._registration: Registration | None = None
        self.was_loaded = asyncio.Event()
        self.has_tried = asyncio.Event()
        """Set once the model is loaded, or no daemon was found to load it."""

    async def serve(self) -> NoReturn:
        """Load the model once a daemon is up, and again after each of its restarts."""
        while True:
            try:
                endpoint = await in_thread(partial(connect, self._options.address, "frigate"))
                async with Client(endpoint):
                    constraints = Overrides(priority=self._options.priority)
                    constraints["timeout_ms"] = self._limit_ms
                    await self._load(Registration(endpoint, None, None, None, constraints))
                    await self._watch()
            except UnavailableError as error:
                if not self.has_tried.is_set():
                    _log.warning("Waiting for the daemon: %s", error)
                self.has_tried.set()
                await asyncio.sleep(_WATCH_S)

    async def _load(self, registration: Registration) -> None:
        path, device = self._options.path, self._options.device
        await in_thread(partial(registration.upload, path, device, None, None, None))
        self._input = ImageInput(registration.inputs)
        self._registration = registration
        self.was_loaded.set()
        self.has_tried.set()

    async def _watch(self) -> NoReturn:
        """Give the model to a restarted daemon at once, so that the next frame need not wait."""
        was_up = True
        while True:
            await asyncio.sleep(_WATCH_S)
            is_up = self._register() is not None
            if is_up != was_up:
                _log.warning("The daemon is back." if is_up else "The daemon has gone.")
            was_up = is_up

    def _register(self) -> Future[Reply] | None:
        """Return the model's load by the present daemon, or ``None`` if there is no daemon."""
        assert self._registration is not None
        try:
            return self._registration.register(self._registration.endpoint.connection()).reply
        except TrilaneError:
            return None

    async def settle(self) -> None:
        """Wait for the first load, or for a load by a restarted daemon that is under way."""
        await self.was_loaded.wait()
        if (load := self._register()) and not load.done():
            await asyncio.shield(asyncio.wrap_future(load))

    async def has_content(self, content: memoryview) -> bool:
        """Whether those are the bytes of the model's file."""
        if len(content) != self._size:
            return False
        return await in_thread(lambda: blake3(content.cast("B")).digest()) == self._digest

    async def detect(self, frame: Frame) -> Array:
        """Return a frame's rows. At the time limit this raises, and the daemon stops the work."""
        if self._registration is None:
            raise UnavailableError("the model is not loaded yet.")
        decoder = Decoder(frame.model_type, self._registration.outputs)
        pixels, height, width = self._input.fit(frame.pixels)
        done = asyncio.Event()
        job = Model(self._registration).submit(pixels, callback=lambda _: done.set())
        try:
            # The daemon has the same limit, but a frozen one would not report it.
            async with asyncio.timeout(self._limit_ms and self._limit_ms / 1000):
                await done.wait()
            return decoder.decode(job.result(), height, width)
        except TimeoutError:
            raise RequestTimeoutError(
                f"there was no result in time for Frigate's {self._options.timeout_ms:g} ms. If "
                "that lasts, use a smaller model, or raise both Frigate's `request_timeout_ms` and "
                "--timeout-ms."
            ) from None


def _fingerprint(path: Path) -> tuple[int, bytes]:
    """Return a file's size and hash. A wrong path is thus reported without a daemon."""
    try:
        if not path.is_file():
            raise InvalidArgumentError(f"the model {os.fspath(path)!r} is not a file.")
        return path.stat().st_size, blake3().update_mmap(path).digest()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {os.fspath(path)!r}: {error}.") from None
