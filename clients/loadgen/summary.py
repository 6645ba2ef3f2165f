"""A stream's figures, and the assertions that are made about them."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trilane.clients.loadgen.driver import Tally
from trilane.runtime.constraints import OUTCOME_NAMES
from trilane.runtime.errors import InvalidArgumentError

COUNTS = (*OUTCOME_NAMES, "unsent")
LATENCIES = "p50", "p90", "p99", "p99.9", "max"

_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "==": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_FIGURE = "|".join([r"p\d\d?(?:\.\d+)?", "max", "throughput", *COUNTS])
_CHECK = re.compile(
    rf"\s*(?:(.+)\.)?({_FIGURE})\s*({'|'.join(_COMPARISONS)})\s*(\d+(?:\.\d+)?)\s*(?:ms)?\s*",
    re.IGNORECASE | re.DOTALL,
)
_LEAST_LAG_MS, _LAG_SHARE, _BUSY = 2.0, 0.25, 0.8


def figure(tally: Tally, name: str) -> float:
    """Return a count, the throughput, or a latency such as "p99", by its name.

    A percentile is that of all requests, so it is infinite once enough did not finish.
    """
    if name in COUNTS:
        return tally.outcomes[name]
    if name == "throughput":
        return tally.outcomes["finished"] / tally.seconds
    return _percentile(tally.latencies_ms, 100 if name == "max" else float(name[1:]))


def _percentile(values: Sequence[float], percent: float) -> float:
    return float(np.percentile(values, percent, method="inverted_cdf")) if values else math.inf


def warning(tally: Tally, polls: bool) -> str | None:
    """Say why the generator, and not the daemon, may have set the pace, if it may have."""
    lag_ms = _percentile(tally.lags_ms, 99) if tally.lags_ms else 0
    finished = [ms for ms in tally.latencies_ms if ms < math.inf]
    if lag_ms > max(_LEAST_LAG_MS, _LAG_SHARE * _percentile(finished or [0], 99)):
        return f"it sent requests late, by {lag_ms:.1f} ms at p99, which their latency includes"
    if tally.cpu_share > _BUSY and not polls:
        return f"it used {tally.cpu_share:.0%} of a core"
    return None


class Check(NamedTuple):
    """An assertion about one figure of one stream, such as "camera.p99<20"."""

    text: str
    stream: str
    figure: str
    comparison: str
    bound: float

    def holds(self, tally: Tally) -> bool:
        return bool(_COMPARISONS[self.comparison](figure(tally, self.figure), self.bound))


def parse_check(text: str, streams: Sequence[str]) -> Check:
    """Parse an assertion. If there is only one stream, it need not be named."""
    if not (match := _CHECK.fullmatch(text)):
        raise InvalidArgumentError(
            f"cannot read the assertion {text!r}. One reads 'camera.p99<20', with any percentile "
            f"in ms, max, throughput, or the count {', '.join(COUNTS)}."
        )
    stream = match[1] or (streams[0] if len(streams) == 1 else None)
    if stream is None or stream not in streams:
        raise InvalidArgumentError(
            f"the assertion {text!r} must name one of the streams {list(streams)}."
        )
    return Check(text, stream, match[2].lower(), match[3], float(match[4]))
