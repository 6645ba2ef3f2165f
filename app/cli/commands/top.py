"""``trilane top``: watch the daemon's cores, queues and apps live."""

from __future__ import annotations

import argparse
import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from trilane.cli.render.screen import screen
from trilane.clients.monitor.activity import Activity, Stats
from trilane.clients.monitor.stats_socket import fetch_stats
from trilane.clients.transport import dialing
from trilane.runtime.config.address import Address, candidates
from trilane.runtime.errors import InvalidArgumentError, UnavailableError
from trilane.runtime.text import plain

WINDOW_S = 5.0
_FIRST_INTERVAL_S = 0.3
_PAGE = 100, 1000  # the width and height of a screen that is printed once


class _Watch:
    """Keeps the stats of the last few seconds, and forgets them if the daemon restarts."""

    def __init__(self, addresses: Sequence[Address]) -> None:
        self._addresses = addresses
        self._readings: deque[Stats] = deque()

    def read(self, width: int, height: int) -> RenderableType:
        """Fetch the stats, and return a screen of what changed within the window."""
        now, readings = fetch_stats(dialing.find(self._addresses)), self._readings
        if readings and (
            readings[-1]["pid"] != now["pid"] or readings[-1]["uptime_s"] > now["uptime_s"]
        ):
            readings.clear()
        while len(readings) > 1 and now["uptime_s"] - readings[1]["uptime_s"] >= WINDOW_S:
            readings.popleft()
        activity = Activity(readings[0] if readings else None, now)
        readings.append(now)
        return screen(now, activity, width, height)


def main(arguments: argparse.Namespace) -> int:
    if not 0.05 <= arguments.interval <= 3600:
        raise InvalidArgumentError("--interval must be from 0.05 to 3600 seconds.")
    console, watch = Console(), _Watch(candidates(arguments.address))
    if arguments.once or not sys.stdout.isatty():
        console = console if sys.stdout.isatty() else Console(width=_PAGE[0])
        watch.read(*_PAGE)
        time.sleep(arguments.interval)
        console.print(watch.read(console.width, _PAGE[1]))
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is restored
    with (
        Live(console=console, screen=True, auto_refresh=False) as live,
        _quit_key() as wants_to_quit,
    ):
        pause_s = min(_FIRST_INTERVAL_S, arguments.interval)
        while True:
            try:
                live.update(watch.read(*console.size), refresh=True)
            except UnavailableError as error:
                live.update(Text(f"Waiting for the daemon: {plain(error)}"), refresh=True)
            if wants_to_quit(pause_s):
                return 0
            pause_s = arguments.interval


@contextlib.contextmanager
def _quit_key() -> Iterator[Callable[[float], bool]]:
    """Give a function that waits up to so many seconds, and says whether q was pressed.

    Within the block, the terminal passes keys on without waiting for Enter.
    """
    keyboard = [0] if os.isatty(0) else []

    def wants_to_quit(seconds: float) -> bool:
        typed = select.select(keyboard, [], [], seconds)[0] and (os.read(0, 64).lower() or b"q")
        return b"q" in typed if typed else False

    with contextlib.ExitStack() as stack:
        for fd in keyboard:
            stack.callback(termios.tcsetattr, fd, termios.TCSADRAIN, termios.tcgetattr(fd))
            tty.setcbreak(fd)
        yield wants_to_quit
