"""What a daemon is asked to do, and what is measured then. Both serve real and simulated ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Scene:
    """Clients that send LOW requests, and one more that sends HIGH ones at random moments."""

    run_s: float = 0.0
    """How long a LOW request computes. A tiny one takes only the time of the worker's own code."""
    clients: int = 0
    way: Literal["run", "map"] = "run"
    """With "run", each client has one request open, on a direct connection."""
    rate: float | None = None
    """The LOW requests a second that the clients aim at. By default they never pause."""
    wish: int = 1
    """How many cores a LOW request could use. Only a simulated one takes this."""
    urgent: Literal["tiny", "resnet", "resnet on one core"] | None = None
    """The model of the HIGH requests, if there are any."""
    urgent_gap_s: float = 0.004
    """The mean pause between two of them."""

    @property
    def period_s(self) -> float:
        """The mean time from one request of a client to its next, at that rate."""
        return self.clients / self.rate if self.rate else 0


@dataclass
class Figures:
    """What happened in the seconds that were measured."""

    seconds: float = 0.0
    low_done: int = 0
    latencies_s: list[float] = field(default_factory=list)
    """Of the HIGH requests, from the call to its return."""
    broker_s: float = 0.0
    """The CPU time of the broker's main thread. That of ZeroMQ's threads counts as the clients'."""
    clients_s: float = 0.0
    workers_s: float = 0.0
    dispatcher_s: float = 0.0
    """This part of ``broker_s``, and the count of packets, are known only in a simulation."""
    packets: int = 0

    @property
    def per_second(self) -> float:
        return self.low_done / self.seconds

    def add(self, other: Figures) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def for_each(self, total: float) -> float:
        """Divide a total among all the requests."""
        return total / (self.low_done + len(self.latencies_s))


@dataclass(frozen=True)
class Costs:
    """What the simulation charges. The dispatcher's time is not here, since it really runs."""

    client_s: Mapping[str, float]
    """A client's CPU time for a request, by the way of sending it."""
    worker_s: Mapping[str, float]
    """A worker's, apart from the model's computing."""
    signal_s: float
    """The broker's, to suspend, resume or pin a worker."""
    resnet_s: float
    resnet_gain: float
    """How many times as fast ResNet-18 is on two cores as on one."""
    resnet_wish: int
    packet_s: float = 0.0
    """The broker's time to read or write a packet."""
    request_s: float = 0.0
    """Its time to check, count and answer a request."""
    wake_s: float = 0.0
    """From a packet's sending until a process that slept reads it."""
    cold_s: float = 0.0
    """What a request takes longer after a pause, in which caches have gone cold."""

    def speed(self, cores: int) -> float:
        """Extend the gain on two cores to any number, by Amdahl's law."""
        serial = min(max(2 / self.resnet_gain - 1, 0), 1)
        return 1 / (serial + (1 - serial) / cores)
