"""``trilane trace``: record what runs on each core and slot, as a file for Perfetto."""

from __future__ import annotations

import argparse

from trilane.cli.files import check_writable
from trilane.cli.render.perfetto import Trace
from trilane.cli.render.text import note
from trilane.clients.monitor.recording import Recording, record
from trilane.clients.transport import dialing
from trilane.runtime.config.address import candidates
from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.text import plain

_MAX_SECONDS = 3600


def main(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.seconds <= _MAX_SECONDS:
        raise InvalidArgumentError(f"--seconds must be above 0 and up to {_MAX_SECONDS}.")
    check_writable(arguments.output)
    address = dialing.find(candidates(arguments.address))
    note(f"Recording for {arguments.seconds:g} s.")
    save_trace(record(address, arguments.seconds), arguments.output)
    return 0


def save_trace(recording: Recording, path: str) -> None:
    trace = Trace("trilane")
    for core in recording.cores:
        trace.track(f"core {core}")
    for span in recording.spans:
        facts = {
            key: plain(getattr(span, key)) for key in ("request", "app", "model", "began", "ended")
        }
        start_ms = (span.start_s - recording.start_s) * 1000
        time_ms = (span.end_s - span.start_s) * 1000
        name = f"{span.app}: {span.model}, {span.priority.upper()}"
        if span.caller is not None:
            facts["caller"] = plain(span.caller)
            name += f", for {span.caller} {span.request}"
        if span.batch_size > 1:
            facts["batch_size"] = str(span.batch_size)
            name += f", a batch of {span.batch_size}"
        track = f"{span.accelerator} slot {span.core}" if span.accelerator else f"core {span.core}"
        if start_ms + time_ms > 0:  # Another recorder may have started the trace earlier.
            trace.span(track, name, max(start_ms, 0), time_ms + min(start_ms, 0), facts)
    trace.save(path)
    gap = f", but {recording.gap}" if recording.gap else ""
    note(f"Wrote {path}, which Perfetto opens. It has {len(recording.spans):,} spans{gap}.")
