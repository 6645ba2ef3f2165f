"""``trilane loadgen``: send streams of requests, and report their latencies and outcomes."""

from __future__ import annotations

import argparse
import contextlib
import math
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, TextColumn

from trilane.cli import streams
from trilane.cli.commands.trace import save_trace
from trilane.cli.connecting import connect_or_embed
from trilane.cli.extras import import_extra
from trilane.cli.files import check_writable
from trilane.cli.mix_file import Plan, plan_from
from trilane.cli.render.progress import progress_bar
from trilane.cli.render.tables import print_json, print_table
from trilane.cli.render.text import note
from trilane.clients.loadgen import summary
from trilane.clients.loadgen.driver import Tally
from trilane.clients.loadgen.mix import Stream
from trilane.clients.monitor.recording import record
from trilane.clients.sync.client import Client
from trilane.runtime.config.address import Address
from trilane.runtime.errors import OperationFailedError
from trilane.runtime.text import plain

ASSERTION_FAILED = 3
_WARMING_S = 30.0
_PLOTTED_S, _TRACED_S = 1.0, 10.0
_POLL_EVERY_S, _LINE_EVERY_S = 0.2, 2.0


def main(arguments: argparse.Namespace) -> int:
    plan = plan_from(arguments)
    plots = import_extra("trilane.cli.render.plots", "plot") if arguments.plot else None
    for path in filter(None, (arguments.plot, arguments.trace)):
        check_writable(path)
    if plots:
        plots.format_of(arguments.plot)
    recorded_s = min(plan.seconds, _TRACED_S if arguments.trace else _PLOTTED_S if plots else 0)
    with (
        connect_or_embed(arguments) as client,
        ThreadPoolExecutor(1) as thread,
        streams.start_processes(client.address, plan) as running,
        contextlib.ExitStack() as if_interrupted,
    ):
        _wait_until_warm(client)
        start = running.start()
        middle = start + (plan.seconds - recorded_s) / 2
        recording, interrupted = None, threading.Event()
        if_interrupted.callback(interrupted.set)
        for _ in _progress(running, plan, start):
            if recorded_s and not recording and time.monotonic() >= middle - _POLL_EVERY_S:
                recording = thread.submit(
                    record, Address(Path(client.address)), recorded_s, interrupted
                )
        if_interrupted.pop_all()
        tallies = {s.name: tally for s, tally in zip(plan.streams, running.tallies(), strict=True)}
    report = _report(plan, running.devices, tallies)
    (print_json if arguments.json else _print_report)(report)
    for name, stream in report["streams"].items():
        if stream["warning"]:
            note(f"Warning: the generator was a bottleneck for {name!r}: {stream['warning']}.")
    if recording and plots:
        plots.plot_load(tallies, recording.result(), _PLOTTED_S, arguments.plot)
    if recording and arguments.trace:
        save_trace(recording.result(), arguments.trace)
    if not any(tally.outcomes["finished"] for tally in tallies.values()):
        errors = (tally.first_error for tally in tallies.values() if tally.first_error)
        cause = next(errors, "the run was too short for any. Raise --seconds.")
        raise OperationFailedError(f"no request finished: {cause}")
    return 0 if all(check["holds"] for check in report["assertions"]) else ASSERTION_FAILED


def _wait_until_warm(client: Client) -> None:
    """Wait for the workers' warm-ups, which can outlast ``load`` when several loads overlap."""
    give_up_at = time.monotonic() + _WARMING_S
    while time.monotonic() < give_up_at and any(
        w["state"] == "warming" for w in client.stats()["workers"]
    ):
        time.sleep(0.02)


def _progress(running: streams.Streams, plan: Plan, start: float) -> Iterator[None]:
    """Show progress until the streams end, and yield at each poll.

    It is a bar on a terminal, and otherwise a line now and then.
    """
    said_at = start
    with progress_bar(BarColumn(), TextColumn("{task.description}", markup=False)) as bar:
        task = bar.add_task("", total=plan.seconds)
        yield
        while not running.have_ended(_POLL_EVERY_S):
            now = time.monotonic()
            counts = ", ".join(
                f"{s.name} {n:,}" for s, n in zip(plan.streams, running.counts, strict=True)
            )
            text = plain(f"{now - start:.0f} of {plan.seconds:g} s: {counts}")
            bar.update(task, completed=now - start, description=text, refresh=True)
            if bar.disable and now >= said_at + _LINE_EVERY_S:
                said_at = now
                note(text)
            yield


def _report(plan: Plan, devices: list[str], tallies: Mapping[str, Tally]) -> dict[str, Any]:
    pairs = zip(plan.streams, devices, strict=True)
    return {
        "seconds": plan.seconds,
        "streams": {s.name: _describe(s, device, tallies[s.name]) for s, device in pairs},
        "assertions": [
            {
                "assertion": check.text,
                "value": _finite(summary.figure(tallies[check.stream], check.figure)),
                "holds": check.holds(tallies[check.stream]),
            }
            for check in plan.checks
        ],
    }


def _describe(stream: Stream, device: str, tally: Tally) -> dict[str, Any]:
    return {
        "priority": stream.priority,
        "device": device,
        "arrivals": stream.arrivals,
        "requests": len(tally.latencies_ms),
        "throughput": summary.figure(tally, "throughput"),
        "latency_ms": {name: _finite(summary.figure(tally, name)) for name in summary.LATENCIES},
        "outcomes": {name: tally.outcomes[name] for name in summary.COUNTS},
        "first_error": tally.first_error,
        "warning": summary.warning(tally, stream.notimode == "polling"),
    }


def _finite(value: float) -> float | None:
    """Replace infinity, which stands for requests that never finished and which JSON lacks."""
    return value if value < math.inf else None


def _shown(value: float | None) -> str:
    return "miss" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"


def _print_report(report: dict[str, Any]) -> None:
    each = report["streams"]
    outcomes = [
        o for o in summary.COUNTS if o == "finished" or any(s["outcomes"][o] for s in each.values())
    ]
    rows = (
        [
            name,
            s["priority"],
            *map(_shown, s["latency_ms"].values()),
            s["throughput"],
            *(_shown(s["outcomes"][o]) for o in outcomes),
        ]
        for name, s in each.items()
    )
    print_table(
        ["stream", "level", "p50 ms", *summary.LATENCIES[1:], "per s", *outcomes], rows, labels=2
    )
    for name, stream in each.items():
        if stream["first_error"]:
            print(plain(f"{name}, first error: {stream['first_error']}"))
    for check in report["assertions"]:
        word = "holds" if check["holds"] else "FAILS"
        print(plain(f"{check['assertion']} {word}: {_shown(check['value'])}"))
