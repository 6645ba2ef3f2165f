"""`client.load` of MiniLM on the core: compiled, from the cache, and from a compiled file."""

from __future__ import annotations

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import trilane
from benchmarks.harness import alternate, options, p50, print_report
from tests.support import real_models
from tests.support.daemon import TRILANE, Daemon


def load(client: trilane.Client, path: Path, warm: list[str]) -> None:
    client.load(path, device="core", warm=warm).close()


def main() -> None:
    arguments, path = options(__doc__, rounds=10, calls=2), real_models.minilm()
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
        cold, warm = (
            alternate(
                {name: partial(load, *way, lanes) for name, way in ways.items()},
                arguments.rounds,
                arguments.calls,
            )
            for lanes in ([], ["mid"])
        )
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
