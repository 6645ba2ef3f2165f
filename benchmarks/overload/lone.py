"""A lone request beside a program that keeps busy the very core that the daemon used last."""

from __future__ import annotations

import math
import time
from functools import partial
from multiprocessing.connection import Connection

import trilane
from benchmarks.overload import work
from benchmarks.support.arrivals import Submit
from benchmarks.support.busy_program import core_used_by, keep_busy
from benchmarks.support.harness import Helper, p50, timed_ms, yes_or_no
from tests.support import models

HEADERS = [
    "Priority",
    "Idle, ms",
    "Beside the program, ms",
    "First request: idle, ms",
    "First request: beside it, ms",
    "Slowest first request, ms (idle)",
    "Within 1.2x",
]
_LEAD_S = 0.2
_WINDOW_S, _PAUSE_S = 0.3, 0.03
_TIMEOUT_MS = 1000
CAPTION = f"""\
A lone request's median time. For each window the busy program is pinned anew, {_LEAD_S} s before
the first request. A request that times out counts as its {_TIMEOUT_MS:,} ms. The program leaves
it one core, so the idle control has `max_cores=1`. Beside the program it may have helpers."""

Windows = list[list[float]]


def _busy_on_request(pipe: Connection) -> None:
    """Compute on the CPU that a message names, until the next message."""
    while True:
        cpu = pipe.recv()
        pipe.send(None)
        keep_busy(cpu, lambda: not pipe.poll())
        pipe.send(pipe.recv())


def _run(submit: Submit) -> None:
    error = submit(timeout_ms=_TIMEOUT_MS).exception()
    if error and not isinstance(error, trilane.RequestTimeoutError):
        raise error


def _window(submit: Submit) -> list[float]:
    time.sleep(_LEAD_S)
    times, end = [], time.monotonic() + _WINDOW_S
    while time.monotonic() < end:
        times.append(timed_ms(partial(_run, submit)))
        time.sleep(_PAUSE_S)
    return times


def _cells(idle: Windows, busy: Windows) -> list[object]:
    every = [p50([ms for window in side for ms in window]) for side in (idle, busy)]
    firsts = [[window[0] for window in side] for side in (idle, busy)]
    pairs = every, [p50(side) for side in firsts]
    return [
        *(cell for a, b in pairs for cell in (f"{a:.1f}", f"{b:.1f} ({b / a:.2f}x)")),
        f"{max(firsts[1]):.1f} ({max(firsts[0]):.1f})",
        yes_or_no(all(b <= 1.2 * a and b < _TIMEOUT_MS for a, b in pairs)),
    ]


def measure(ms: float, seconds: float) -> list[list[object]]:
    sides: dict[trilane.Priority, tuple[Windows, Windows]] = {p: ([], []) for p in trilane.Priority}
    with work.start_daemon() as daemon, Helper(_busy_on_request) as program:
        client = daemon.connect(name="lone")
        model = client.load(models.work(), device="core", warm=list(sides))
        control = work.on_one_core(client, warm=list(sides))
        inputs = work.core_inputs(control, ms)
        for priority in sides:  # so that each worker has planned for this shape
            list(model.map([inputs] * 2 * work.CORES, priority=priority))
        for _ in range(math.ceil(1.2 * seconds)):
            for priority, (idle, busy) in sides.items():
                submit = partial(model.submit, *inputs, priority=priority)
                daemon.settled()
                idle.append(_window(partial(control.submit, *inputs, priority=priority)))
                program.ask(core_used_by(client, partial(_run, submit)))
                busy.append(_window(submit))
                program.ask("stop")
    return [[priority.name, *_cells(*windows)] for priority, windows in sides.items()]
