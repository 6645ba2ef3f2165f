"""`client.load` on the core: MiniLM by each way there is, and every model with the cache off."""

from __future__ import annotations

import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import trilane
from benchmarks.support.harness import options, p50, print_report, table, yes_or_no
from benchmarks.zoo import catalogue
from tests.support import real_models
from tests.support.daemon import TRILANE, Daemon

LARGEST_BYTES = 100 * 10**6
COMPILE_TARGET_MS = 3000


def load_ms(client: trilane.Client, path: Path, warm: list[str]) -> float:
    started = time.perf_counter()
    with client.load(path, device="core", warm=warm):
        return (time.perf_counter() - started) * 1000


def compare_ways(rounds: int) -> None:
    """Load MiniLM by compiling it, from the cache, and from a compiled file."""
    path = real_models.minilm()
    with (
        tempfile.TemporaryDirectory() as folder,
        Daemon(cache_mb=0) as uncached,
        Daemon(cache_dir=folder) as cached,
    ):
        compiled = Path(folder, "minilm.tvn")
        subprocess.run([*TRILANE, "compile", path, "-o", compiled], check=True)
        ways = {
            "Compiling, with the cache off": (uncached.connect(), path),
            "From the cache": (cached.connect(), path),
            "From a compiled file": (uncached.connect(), compiled),
        }
        daemons = uncached, cached
        cold, warm = defaultdict(list), defaultdict(list)
        load_ms(*ways["From the cache"], [])
        for _ in range(rounds):
            for times, lanes in ((cold, []), (warm, ["mid"])):
                for name, way in ways.items():
                    for daemon in daemons:
                        daemon.settled()  # the last model is gone, and its compiler too
                    times[name].append(load_ms(*way, lanes))
    slowest = next(iter(ways))
    rows = [
        [
            name,
            *(f"{p50(t[name]):.0f} ({p50(t[slowest]) / p50(t[name]):.1f}x)" for t in (cold, warm)),
        ]
        for name in ways
    ]
    print_report(["Load", "p50 ms, `warm=[]`", "p50 ms, with a trial run"], rows)


def time_compiling(only: str, count: int) -> None:
    """Compile each model of under 100 MB. Its slowest time is the one that is judged."""
    rows, cases = [], {case.read: case for case in catalogue(only)}  # one case for each file
    with tempfile.TemporaryDirectory() as folder, Daemon(cache_mb=0) as daemon:
        client = daemon.connect()
        for case in cases.values():
            if len(source := case.read()) >= LARGEST_BYTES:
                continue
            path, times = Path(folder, case.short_name), []
            path.write_bytes(source)
            try:
                for _ in range(count):
                    daemon.settled()
                    times.append(load_ms(client, path, []))
            except trilane.NotSupportedError:
                rows.append([case.name, "-", "not supported", "-", yes_or_no(False)])
                continue
            figures = f"{len(source) / 10**6:.2f}", f"{p50(times):.0f}", f"{max(times):.0f}"
            rows.append([case.name, *figures, yes_or_no(max(times) <= COMPILE_TARGET_MS)])
    headers = ["Model", "File, MB", "Compiling, p50 ms", "Max ms", f"Within {COMPILE_TARGET_MS} ms"]
    print(f"\n{table(headers, rows)}")


def main() -> None:
    """``--rounds 0`` leaves out the first table, and ``--compiles 0`` the second."""
    arguments = options(__doc__, rounds=15, compiles=3, only="")
    if arguments.rounds:
        compare_ways(arguments.rounds)
    if arguments.compiles:
        time_compiling(arguments.only, arguments.compiles)


if __name__ == "__main__":
    main()
