"""Traces in the Trace Event Format's JSON, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Mapping

from trilane.cli.files import write_atomically
from trilane.runtime.text import plain


class Trace:
    """A trace of one process with named tracks. Its methods take times in milliseconds."""

    def __init__(self, title: str) -> None:
        self._tracks: dict[str, int] = {}
        self._events: list[dict[str, object]] = []
        self._add("M", "process_name", 0, {"name": plain(title)})

    def track(self, name: str) -> int:
        """Return a track's number, and add the track if it is new."""
        if name not in self._tracks:
            self._tracks[name] = len(self._tracks) + 1
            self._add("M", "thread_name", self._tracks[name], {"name": plain(name)})
        return self._tracks[name]

    def span(
        self, track: str, name: str, start_ms: float, time_ms: float, facts: Mapping[str, object]
    ) -> None:
        self._add("X", name, self.track(track), facts, ts=start_ms * 1000, dur=time_ms * 1000)

    def save(self, path: str) -> None:
        with write_atomically(path) as file:
            file.write(json.dumps({"traceEvents": self._events, "displayTimeUnit": "ms"}).encode())

    def _add(
        self, phase: str, name: str, track: int, facts: Mapping[str, object], **times_us: float
    ) -> None:
        place = {"pid": 1, "tid": track + 1}
        self._events.append({"ph": phase, "name": plain(name), **place, **times_us, "args": facts})
