"""Answering Frigate's detectors, until SIGTERM or SIGINT.

Frigate's socket can send nothing more until it has a reply, and the protocol has no errors. So
every message gets a reply, which says "no detections" if anything fails, and the log has the cause.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import NoReturn

import zmq
import zmq.asyncio

from trilane.clients.frigate import messages
from trilane.clients.frigate.detector import Detector, DetectorOptions
from trilane.clients.frigate.listener import listen
from trilane.runtime.errors import ResourceExhaustedError, TrilaneError

_log = logging.getLogger("trilane.frigate")

_LOAD_WAIT_S = 10
"""A handshake may wait so long for the endpoint, and again for its reply. Frigate allows 30 s."""
_MAX_OPEN_FRAMES = 8
"""For each caller. Frigate has only one at a time."""
_REPEAT_S = 600
_MAX_WARNINGS = 100


async def serve(endpoint: str, options: DetectorOptions, on_ready: Callable[[str], None]) -> None:
    """Serve with or without a daemon. ``on_ready`` gets the endpoint once the model is loaded."""
    stopped = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    detector = Detector(options)
    work = _serve_at(endpoint, detector, on_ready), detector.serve(), stopped.wait()
    tasks = [asyncio.create_task(each) for each in work]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    for task in done:
        task.result()


async def _serve_at(endpoint: str, detector: Detector, on_ready: Callable[[str], None]) -> None:
    """Listen once the model is loaded, unless that would take too long for a first handshake."""
    await _wait_for_load(detector.has_tried.wait())
    with listen(endpoint) as router:
        _log.info("Listening at %s", bound := router.getsockopt_string(zmq.LAST_ENDPOINT))
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_Server(router, detector).run())
            await detector.was_loaded.wait()
            on_ready(bound)


async def _wait_for_load(load: Awaitable[object]) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LOAD_WAIT_S):
            await load


class _Server:
    """Answers each message in a task of its own, so that no caller waits for another."""

    def __init__(self, router: zmq.asyncio.Socket, detector: Detector) -> None:
        self._router, self._detector = router, detector
        self._open_frames: Counter[bytes] = Counter()
        self._warnings = _Warnings()

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as answers:
            while True:
                answers.create_task(self._answer(await self._router.recv_multipart(copy=False)))
                await asyncio.sleep(0)  # Receiving does not yield while messages are waiting.

    async def _answer(self, message: list[zmq.Frame]) -> None:
        """Reply whatever happens, even if the server is stopped meanwhile."""
        start = next((at + 1 for at, part in enumerate(message) if not len(part)), 1)
        envelope, reply = [part.bytes for part in message[:start]], messages.NO_DETECTIONS
        try:
            match messages.parse([part.buffer for part in message[start:]]):
                case messages.Handshake(name):
                    reply = messages.READY  # Frigate never asks again after any other reply.
                    await self._shake_hands(name)
                case messages.Upload(content):
                    reply = messages.upload_reply(False)
                    reply = messages.upload_reply(await self._accepts(content))
                case messages.Frame() as frame:
                    reply = await self._detect(envelope[0], frame)
        except TrilaneError as error:
            self._warnings.add(f"Answered with no detections: {error}")
        except Exception as error:
            self._warnings.add(f"Answered with no detections, after an unexpected {error!r:.300}")
        finally:
            await self._router.send_multipart([*envelope, reply])

    async def _shake_hands(self, name: object) -> None:
        if name != (ours := self._detector.file_name):
            self._warnings.add(
                f"Frigate asked for the model {name!r:.200}, and gets {ours!r}, which --model "
                "names. Check that Frigate's `model` settings and labels are that model's."
            )
        await _wait_for_load(self._detector.settle())

    async def _accepts(self, upload: memoryview) -> bool:
        if not (is_ours := await self._detector.has_content(upload)):
            self._warnings.add(
                f"Refused an upload that differs from {self._detector.file_name!r}. To serve "
                "another model, start again with that file as --model."
            )
        return is_ours

    async def _detect(self, caller: bytes, frame: messages.Frame) -> bytes:
        if self._open_frames[caller] >= _MAX_OPEN_FRAMES:
            raise ResourceExhaustedError(f"a caller has {_MAX_OPEN_FRAMES} frames open already.")
        self._open_frames[caller] += 1
        try:
            return messages.detections_reply(await self._detector.detect(frame))
        finally:
            self._open_frames -= Counter([caller])  # That drops a caller who has none left.


class _Warnings:
    """Logs a line once in ten minutes, however many frames have its cause."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._forget_at = 0.0

    def add(self, line: str) -> None:
        if (now := time.monotonic()) >= self._forget_at:
            self._logged, self._forget_at = set(), now + _REPEAT_S
        if len(self._logged) >= _MAX_WARNINGS and line not in self._logged:
            line = f"There are over {_MAX_WARNINGS} warnings, so more are left out for a while."
        if line not in self._logged:
            self._logged.add(line)
            _log.warning("%s", line)
