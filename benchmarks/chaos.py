"""The chaos test for ten minutes, with its counts. Any broken promise ends it with an error."""

from __future__ import annotations

import time

from benchmarks.support.harness import options, print_report
from tests.support.chaos.phases import run_chaos


def main() -> None:
    arguments = options(__doc__, seed=1, seconds=600)
    started = time.monotonic()
    counts = run_chaos(arguments.seed, seconds=arguments.seconds)
    before, after = counts["pss_mb"]
    print_report(
        ["What", "Count"],
        [
            ["seconds", f"{time.monotonic() - started:.0f}"],
            ["requests", f"{counts['outcomes'].total():,}"],
            *([f"of which {name}", f"{n:,}"] for name, n in counts["outcomes"].most_common()),
            *([name, f"{n:,}"] for name, n in sorted(counts["acts"].items())),
            *([f"{name} killed", f"{n:,}"] for name, n in counts["kills"].most_common()),
            ["the idle daemon's PSS before and after, MB", f"{before:.0f} and {after:.0f}"],
        ],
    )


if __name__ == "__main__":
    main()
