"""`client.load` of MiniLM on the core: compiled, from the cache, and from a compiled file."""

from __future__ import annotations

import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import trilane
from benchmarks.harness import options, p50, print_report
from tests.support import real_models
from tests.support.daemon import TRILANE, Daemon


def load_ms(client: trilane.Client, path: Path, warm: list[str]) -> float:
    started = time.perf_counter()
    with client.load(path, device="core", warm=warm):
        return (time.perf_counter() - started) * 1000


def main() -> None:
    arguments, path = options(__doc__, rounds=15), real_models.minilm()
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
        for _ in range(arguments.rounds):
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


if __name__ == "__main__":
    main()
