"""The reports that a daemon gives: its devices, a model's support and profile, traces, reloads."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct


class Performance(Struct, frozen=True):
    """A figure for each numeric type of model. A model has the type of most of its weights."""

    float16: float
    float32: float
    quant8: float


class Device(Struct, frozen=True, kw_only=True):
    """One entry of ``client.devices()``.

    ``relative_time`` is the time that the device declares it needs for work that takes the compute
    core 1. ``gflops`` is the compute core's measured rate. ``detail`` says why a device is not
    ready or is slow, and what would help. ``slots`` is ``None`` for a device that runs on the
    cores, and ``auto`` says whether ``device="auto"`` may choose it.
    """

    name: str
    status: Literal["ready", "missing", "error"]
    detail: str | None = None
    type: str | None = None
    version: str | None = None
    formats: tuple[str, ...] | None = None
    relative_time: Performance | None = None
    gflops: Performance | None = None
    boot_ms: float | None = None
    caches: bool = False
    custom_operators: tuple[str, ...] = ()
    slots: int | None = None
    provider: str | None = None
    auto: bool = True


class Verdict(Struct, frozen=True):
    """Whether a device can run one node of a model, and if not, why."""

    node: str
    operator: str
    supported: bool
    reason: str | None = None


class Timing(Struct, frozen=True):
    """One step of a run. ``nodes`` are those of the model file whose work it does.

    ``start_ms`` counts from the run's start, and ``weight_bytes`` are part of ``read_bytes``. What
    the device cannot measure is ``None``.
    """

    operator: str
    nodes: tuple[str, ...]
    start_ms: float
    time_ms: float
    read_bytes: int | None = None
    written_bytes: int | None = None
    weight_bytes: int | None = None
    cycles: int | None = None
    share: float = 0.0


class NodeTiming(Struct, frozen=True):
    """A node of the model file, and how many ``steps`` do its work.

    A fused step cannot be divided, so it counts for its first node. A node that only ever follows
    another has that one as ``fused_into``, and no figures of its own.
    """

    name: str
    steps: int
    time_ms: float | None
    share: float | None
    read_bytes: int | None
    written_bytes: int | None
    fused_into: str | None


class Profile(Struct, frozen=True):
    """What ``model.profile`` returns: the steps of the median run, out of so many ``runs``."""

    device: str
    runs: int
    total_ms: float
    image_bytes: int
    steps: tuple[Timing, ...]
    nodes: tuple[NodeTiming, ...]


class Span(Struct, gc=False):
    """One unbroken stretch of a request on a core. Its times are on CLOCK_MONOTONIC.

    ``began`` is "started", "resumed" or "moved", or "running" if it is older than the trace.
    ``ended`` is "suspended", "waiting", "moved" or the name of an outcome, or "running" if it has
    not ended. A helper's stretch begins with "borrowed" and ends with "returned". A call has the
    ``request`` and ``app`` that it belongs to, and the model that made it as its ``caller``.

    On an ``accelerator``, ``core`` is the slot. A batch has the names of its first member.
    """

    core: int
    request: int
    app: str
    model: str
    priority: str
    start_s: float
    began: str
    end_s: float
    ended: str
    caller: str | None = None
    accelerator: str | None = None
    batch_size: int = 1


class ReloadReport(Struct, frozen=True, kw_only=True):
    """What a reload did, by the models' names.

    ``cold`` has those for whose warm-up no core was free. ``outdated`` pairs each app that stays
    on an old version with that model. ``need_restart`` names settings, and not models.
    """

    added: list[str]
    changed: list[str]
    removed: list[str]
    unchanged: list[str]
    cold: list[str]
    outdated: list[tuple[str, str]]
    need_restart: list[str]

    def sentences(self) -> list[str]:
        lists = {
            "Added": self.added,
            "Changed": self.changed,
            "Removed": self.removed,
            "Unchanged": self.unchanged,
            "Not warmed, since no core was free": self.cold,
            "These settings have changed, and need a restart": self.need_restart,
        }
        said = [f"{title}: {', '.join(names)}." for title, names in lists.items() if names]
        said += (
            f"The app {app!r} stays on an old version of {model!r}, since the new one has other "
            "tensors. It gets that by calling client.model again."
            for app, model in self.outdated
        )
        return said or ["No model is installed."]
