"""What every disturbance has in common, and the loop of the process that it runs in."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import psutil

import trilane

_CALM_WITHIN_S = 3


class Finding(NamedTuple):
    """What a neighbour did, and whether the daemon treated the neighbour itself rightly."""

    text: str
    right: bool = True


class Neighbour:
    """Another app. ``set_up`` and ``prepare`` run outside the windows, and ``act`` within one."""

    title: ClassVar[str]
    background: ClassVar[str] = ""
    """What runs in the windows of both sides."""
    settings: ClassVar[dict[str, Any]] = {"cores": 2}

    def __init__(self, address: str, folder: Path, stack: contextlib.ExitStack) -> None:
        self.address, self.folder, self.stack = address, folder, stack
        self.client = self.connect("neighbour")
        self.broker = psutil.Process(self.client.stats()["pid"])
        self.counts: Counter[str] = Counter()

    def set_up(self) -> None:
        """Do what is needed once."""

    def prepare(self) -> None:
        """Do what is needed before each window."""

    def act(self, end: float) -> None:
        """Disturb until about that time. The window lasts until then, or until this returns."""
        raise NotImplementedError

    def tidy(self) -> None:
        """Remove whatever the act left that would disturb the control."""

    def finding(self) -> Finding:
        """Say what happened. Raise if the disturbance did not take place."""
        raise NotImplementedError

    def connect(self, name: str, **options: Any) -> trilane.Client:
        return self.stack.enter_context(trilane.connect(self.address, name=name, **options))

    def happened(self, what: str) -> int:
        """Return one of the counts, without which the row would measure nothing."""
        if not self.counts[what]:
            raise RuntimeError(f"the disturbance did not take place: no {what} in {self.counts}")
        return self.counts[what]

    def children(self) -> set[psutil.Process]:
        """Return the workers and compilers. Asking the broker would itself disturb the camera."""
        family = self.broker.children(recursive=True)
        return set(family) - set(self.broker.children())

    def compilers(self) -> list[psutil.Process]:
        children = self.children()
        workers = {worker["pid"] for worker in self.client.stats()["workers"]}
        return [child for child in children if child.pid not in workers and child.is_running()]

    def calm_down(self) -> None:
        """Wait a while for compilers to end, and for workers to have started and warmed."""
        give_up_at = time.monotonic() + _CALM_WITHIN_S
        while time.monotonic() < give_up_at:
            states = {worker["state"] for worker in self.client.stats()["workers"]}
            if not states & {"starting", "warming"} and not self.compilers():
                return
            time.sleep(0.05)


def repeatedly(end: float, pause_s: float) -> Iterator[None]:
    """Yield at least once, and after each pause again until that time."""
    while True:
        yield
        time.sleep(pause_s)
        if time.monotonic() >= end:
            return


def outcome_of(job: trilane.Job) -> str:
    """Wait for a job, and return "finished" or the name of its error."""
    error = job.exception()
    return "finished" if error is None else type(error).__name__


def serve(kind: type[Neighbour], address: str, folder: Path, pipe: Connection) -> None:
    """Call the methods that the pipe names, and send back what they return."""
    with contextlib.ExitStack() as stack:
        neighbour = kind(address, folder, stack)
        while True:
            method, *arguments = pipe.recv()
            pipe.send(getattr(neighbour, method)(*arguments))
