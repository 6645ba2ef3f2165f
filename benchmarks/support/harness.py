"""What the benchmarks share: alternating windows, a flooding client, and the report."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import platform
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import zmq

import trilane
from trilane.cli import architectures
from trilane.cli.flood import Flood
from trilane.cli.inputs import random_inputs

SPAWN = multiprocessing.get_context("spawn")

T = TypeVar("T")


def options(description: str | None, **defaults: int | str) -> argparse.Namespace:
    """Parse the command line, which has a flag for each of these defaults."""
    return _parser(description, defaults).parse_args()


def _parser(description: str | None, defaults: Mapping[str, object]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    for name, default in defaults.items():
        flag = name.replace("_", "-")
        parser.add_argument(
            f"--{flag}", type=type(default), default=default, help=f"default: {default}"
        )
    return parser


def row_options(
    description: str | None, rows: Sequence[str], seconds: float, **more: int
) -> argparse.Namespace:
    """Parse the command line of a benchmark whose rows can be run one by one."""
    parser = _parser(description, {"seconds": float(seconds), **more})
    names = f"any of: {', '.join(rows)}"
    parser.add_argument("--only", nargs="+", choices=rows, default=rows, metavar="ROW", help=names)
    return parser.parse_args()


def sleep_until(moment: float) -> None:
    time.sleep(max(moment - time.monotonic(), 0))


def shuffled(items: Iterable[T]) -> list[T]:
    """Return them in a new order, so that no contender always follows the same one."""
    listed = list(items)
    return random.sample(listed, len(listed))


def alternate(
    contenders: Mapping[str, Callable[[], object]], rounds: int, calls: int
) -> dict[str, list[float]]:
    """Return each call's milliseconds. Contenders take turns; a turn's first call is not timed."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in shuffled(contenders.items()):
            call()
            times[name] += [timed_ms(call) for _ in range(calls)]
    return times


def timed_ms(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1000


def cpu_us(pid: int) -> float:
    """Return the CPU time of a process's living threads."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1000


def p50(values: Sequence[float]) -> float:
    return float(np.percentile(values, 50))


def p99(values: Sequence[float]) -> float:
    return float(np.percentile(values, 99))


def machine() -> str:
    with open("/proc/cpuinfo") as cpuinfo:
        names = (line.partition(":")[2].strip() for line in cpuinfo if "model name" in line)
        cpu = next(names, platform.machine())
    return (
        f"{len(os.sched_getaffinity(0))} x {cpu}, Linux {platform.release()}, "
        f"Python {platform.python_version()}, numpy {np.__version__}"
    )


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format a table in Markdown."""
    lines = (" | ".join(map(str, row)) for row in (headers, ["---"] * len(headers), *rows))
    return "\n".join(f"| {line} |" for line in lines)


def yes_or_no(met: bool) -> str:
    return "yes" if met else "**no**"


def print_report(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{machine()}\n\n{table(headers, rows)}")


class Helper:
    """Runs ``serve(*arguments, pipe)`` in a process and a session of its own, as another client."""

    def __init__(self, serve: Callable[..., None], *arguments: object) -> None:
        self._pipe, far = SPAWN.Pipe()
        self._process = SPAWN.Process(target=_serve_apart, args=(serve, *arguments, far))
        self._process.start()
        self.pid = self._process.pid
        far.close()

    def send(self, message: object) -> None:
        self._pipe.send(message)

    def receive(self) -> Any:
        return self._pipe.recv()

    def ask(self, message: object) -> Any:
        self.send(message)
        return self.receive()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._process.join()


def _serve_apart(serve: Callable[..., None], *arguments: object) -> None:
    os.setsid()
    with contextlib.suppress(EOFError):
        serve(*arguments)


@contextlib.contextmanager
def bare_echo() -> Iterator[Callable[[], object]]:
    """Give a baseline call, which sends 16 bytes to another process and back with pyzmq."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        Helper(_echo, f"ipc://{folder}/echo"),
        zmq.Context() as context,
        context.socket(zmq.REQ) as sock,
    ):
        sock.connect(f"ipc://{folder}/echo")
        try:
            yield lambda: (sock.send(bytes(16)), sock.recv())
        finally:
            sock.send(b"")


def _echo(endpoint: str, _: Connection) -> None:
    with zmq.Context() as context, context.socket(zmq.REP) as sock:
        sock.bind(endpoint)
        while message := sock.recv():
            sock.send(message)


class Flooder(Helper):
    """Fills every core on request. Each request is a ResNet-50, and two are open for each core."""

    def __init__(self, address: str) -> None:
        super().__init__(_flood_on_request, address)

    @contextlib.contextmanager
    def at(self, priority: str | None) -> Iterator[None]:
        self.ask(priority)
        yield
        self.ask(None)


def _flood_on_request(address: str, pipe: Connection) -> None:
    with trilane.connect(address, name="flood") as client:
        model = client.load(architectures.resnet50(), device="core", warm=["low", "mid"])
        inputs, depth = random_inputs(model.inputs), 2 * client.stats()["cores"]
        with contextlib.ExitStack() as flood:
            while True:
                name = pipe.recv()
                flood.close()
                if name is not None:
                    priority = trilane.Priority[name.upper()]
                    flood.enter_context(Flood(model, inputs, priority, depth))
                pipe.send(None)
