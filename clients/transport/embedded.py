"""A private daemon that ends with the process that started it."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping

import msgspec
from msgspec.structs import replace

from trilane.clients.transport import abandonment
from trilane.runtime.config.address import candidates, runtime_directory
from trilane.runtime.config.settings import parse_settings
from trilane.runtime.errors import UnavailableError
from trilane.runtime.protocol.channel import Channel, socket_pair
from trilane.runtime.protocol.client import Disconnect, Started

_START_WAIT_S = 120
_CHECK_S = 0.05
_EXIT_WAIT_S = 10
_START_MESSAGES: msgspec.msgpack.Decoder[Started | Disconnect] = msgspec.msgpack.Decoder(
    Started | Disconnect
)


@contextlib.contextmanager
def _deferring_sighup() -> Iterator[None]:
    """Block SIGHUP, which a new daemon then inherits until it can take that for a reload."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class EmbeddedDaemon:
    """Starts a daemon, and waits until it serves.

    The daemon ends when its socket to us closes. A parent-death signal would not do, since that
    comes as soon as the thread that started the daemon ends.
    """

    def __init__(self, options: Mapping[str, object]) -> None:
        settings = parse_settings(options)
        self._temporary: list[str] = []
        if settings.address is None:
            self._temporary.append(tempfile.mkdtemp(prefix="trilane-", dir=runtime_directory()))
        self.address = candidates(self._temporary[0] if self._temporary else settings.address)[0]
        # Plug-ins and installed models can then import whatever their owner can.
        import_path = (*settings.import_path, *map(os.path.abspath, sys.path))
        settings = replace(settings, address=str(self.address))
        if settings.model or settings.backend:
            settings = replace(settings, import_path=import_path)
        near, far = socket_pair()
        self._channel = Channel(near, _START_MESSAGES)
        arguments = [str(far.fileno()), msgspec.json.encode(settings).decode(), *self._temporary]
        with far, _deferring_sighup():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "trilane.scheduler", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[far.fileno()],
                start_new_session=True,  # Ctrl-C is for the client, which may carry on
            )
        try:
            self._wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def _wait_until_ready(self) -> None:
        self._channel.socket.settimeout(_CHECK_S)
        message, give_up_at = None, time.monotonic() + _START_WAIT_S
        with contextlib.suppress(EOFError):
            while message is None and time.monotonic() < give_up_at:
                abandonment.check()
                with contextlib.suppress(TimeoutError):
                    message, _ = self._channel.receive()
        if message is None:
            raise UnavailableError("the embedded daemon did not start; its errors are on stderr.")
        if isinstance(message, Disconnect):
            raise message.failure.to_error()

    def stop(self) -> None:
        """End the daemon and wait for its exit. One that takes too long is killed."""
        self._channel.socket.close()
        try:
            self._process.wait(_EXIT_WAIT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        for directory in self._temporary:  # the daemon has done so, unless it was killed
            shutil.rmtree(directory, ignore_errors=True)

    def disown(self) -> None:
        """In a forked child, let go of the parent's daemon without ending it."""
        self._channel.socket.close()
        self._process.returncode = 0
