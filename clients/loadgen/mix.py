"""What load to make. A mix file has these fields, and the command line has them as flags."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta

from trilane.runtime.config.settings import PriorityName
from trilane.runtime.protocol.records import MAX_NAME_CHARS, MAX_RANK

MAX_STREAMS = 64
MAX_ARRIVALS = 10_000_000
"""The most requests that one stream may send."""

Shape: TypeAlias = Annotated[list[Annotated[int, Meta(ge=0)]], Meta(max_length=MAX_RANK)]


class Stream(msgspec.Struct, kw_only=True):
    """One client's share of the load.

    ``inputs`` gives a file or a shape by an input's name. What is left out is random.
    """

    model: Annotated[str, Meta(min_length=1)]
    name: Annotated[str, Meta(max_length=MAX_NAME_CHARS)] = ""
    device: str = "auto"
    signature: str | None = None
    max_cores: Annotated[int, Meta(ge=1)] | None = None
    max_batch: Annotated[int, Meta(ge=1)] = 1
    priority: PriorityName = "mid"
    timeout_ms: Annotated[float, Meta(gt=0)] = 3000
    notimode: Literal["interrupt", "polling"] = "interrupt"
    inputs: dict[str, str | Shape] = {}
    arrivals: Literal["fixed", "poisson", "closed"] | None = None
    rate: Annotated[float, Meta(gt=0, le=100_000)] | None = None
    concurrency: Annotated[int, Meta(ge=1, le=1024)] | None = None

    def __post_init__(self) -> None:
        self.arrivals = self.arrivals or ("fixed" if self.rate else "closed")
        if self.arrivals == "closed" and self.rate:
            raise ValueError("a closed loop has no 'rate'. Give it a 'concurrency'")
        if self.arrivals != "closed" and (self.concurrency or not self.rate):
            raise ValueError(
                f"{self.arrivals} arrivals need a 'rate' a second, and no 'concurrency'"
            )


class Mix(msgspec.Struct, kw_only=True, rename={"checks": "assert"}):
    """A whole mix file: its streams, how long they run, and the assertions about them."""

    stream: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=MAX_STREAMS)]
    seconds: Annotated[float, Meta(gt=0, le=86_400)] = 10
    seed: Annotated[int, Meta(ge=0)] = 0
    checks: str | list[str] = []
