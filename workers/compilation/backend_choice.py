"""Choosing the backend that gets a model, and reporting on the backends and what they support."""

from __future__ import annotations

import contextlib
import copy
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from trilane.runtime.errors import (
    InvalidModelError,
    NotSupportedError,
    OperationFailedError,
    ResourceExhaustedError,
    TrilaneError,
)
from trilane.runtime.reports import Device, Performance, Verdict
from trilane.runtime.system import shm
from trilane.workers.backends.base import Backend
from trilane.workers.backends.core import (
    CoreBackend,
    carries_variables,
    is_mostly_native,
    objection,
)
from trilane.workers.backends.litert_usage import withholds_state
from trilane.workers.backends.registry import Registry
from trilane.workers.backends.source import ModelSource
from trilane.workers.backends.versions import TooOldError, check_version
from trilane.workers.compute.benchmark import measure_gflops
from trilane.workers.compute.importers import formats, listing
from trilane.workers.compute.importers.refusals import UnsupportedNodesError
from trilane.workers.compute.native.target import host
from trilane.workers.compute.ops.custom import CUSTOM_OPERATORS

log = logging.getLogger("trilane")

_T = TypeVar("_T")
_NUMPY_TIME = Performance(2, 2, 2)
"""The compute core's relative time for a model that leaves much to its numpy kernels."""
_REFUSALS = InvalidModelError, ResourceExhaustedError, OperationFailedError, NotSupportedError
"""The errors after which the next backend is tried, the most telling first."""


class _UnreadyError(NotSupportedError):
    """A backend's engine is missing, is too old, or fails to start."""


def on_best_backend(
    registry: Registry,
    device: str,
    source: ModelSource,
    attempt: Callable[[Backend, str], _T],
    suits_core: Callable[[], bool],
) -> _T:
    """Call ``attempt`` with each suitable backend and its version, until one does not refuse.

    ``suits_core`` gives the answer of ``belongs_on_core``, and is called only if there is a choice.
    If every backend refuses, the error gives all their reasons.
    """
    refusals: list[TrilaneError] = []
    for backend in _candidates(registry, device, source, suits_core):
        try:
            version = _version(backend)
            for skipped in (error for error in refusals if isinstance(error, _UnreadyError)):
                log.warning("trilane: trying a model on %r, since %s", backend.name, skipped)
            return attempt(backend, version)
        except _REFUSALS as error:
            # A backend that is offered every file calls all those malformed that are not its own.
            is_foreign = backend.formats is None and device == "auto"
            if not (is_foreign and isinstance(error, InvalidModelError)):
                refusals.append(copy.copy(error))  # Its traceback would hold the attempt's memory.
    if not refusals and source.format is None:
        formats.identify(source.data)  # This raises an error that says what the file is.
    if not refusals:
        readers = (b.name for b in registry.backends.values() if source.format in (b.formats or ()))
        raise NotSupportedError(
            f"the device {device!r} does not read {source.format} models, which are for "
            f"{' or '.join(map(repr, readers))}."
        )
    if isinstance(malformed := objection(source), InvalidModelError):
        refusals.append(malformed)  # It tends to say best what is wrong, whichever device refused.
    raise _together(refusals[::-1])


def belongs_on_core(source: ModelSource) -> bool:
    """Whether the compute core runs a model mostly as native code, or alone carries its state."""
    return is_mostly_native(source) or (
        source.format == "tflite" and carries_variables(source) and withholds_state(source)
    )


def _together(refusals: list[TrilaneError]) -> TrilaneError:
    """Join the backends' errors into one of the most telling kind, whose own reasons lead."""
    kind = next(kind for kind in _REFUSALS if any(isinstance(x, kind) for x in refusals))
    ordered = sorted(refusals, key=lambda error: not isinstance(error, kind))
    *first, last = dict.fromkeys(map(str, ordered))
    message = " Also, ".join([*(f"{text.rstrip('.')}." for text in first), last])
    if kind is not NotSupportedError:
        return kind(message)
    reasons: dict[str, str] = {}
    for refusal in reversed(refusals):
        reasons |= refusal.reasons if isinstance(refusal, UnsupportedNodesError) else {}
    return UnsupportedNodesError(message, reasons)


def _candidates(
    registry: Registry, device: str, source: ModelSource, suits_core: Callable[[], bool]
) -> list[Backend]:
    """Return the backends that read this format, the fastest first.

    Among equals the compute core leads, and plug-ins follow in a fixed order.
    """
    chosen = list(registry.backends.values()) if device == "auto" else [registry.find(device)]
    readers = [b for b in chosen if b.formats is None or source.format in b.formats]
    times = {backend.name: backend.relative_time for backend in readers}
    if len(readers) > 1 and isinstance(readers[0], CoreBackend):
        with contextlib.suppress(*_REFUSALS):  # The core's own attempt will report it.
            times[readers[0].name] = readers[0].relative_time if suits_core() else _NUMPY_TIME
    orders = {
        kind: sorted(readers, key=lambda backend: getattr(times[backend.name], kind))
        for kind in ("float16", "float32", "quant8")
    }
    if orders["float16"] == orders["float32"] == orders["quant8"]:
        return orders["float32"]  # The file then need not be parsed.
    with contextlib.suppress(InvalidModelError):  # It may be in a plug-in's own format.
        return orders[listing.weight_type(source.data, source.format, source.max_nesting)]
    return orders["float32"]


def _version(backend: Backend) -> str:
    try:
        check_version(backend.name, version := backend.version())
    except Exception as error:
        raise _UnreadyError(
            f"the device {backend.name!r} might run it, but {_why_unready(backend, error)}"
        ) from None
    return version


def _why_unready(backend: Backend, error: Exception) -> str:
    if isinstance(error, ImportError | TooOldError):
        state = "missing" if isinstance(error, ImportError) else "too old"
        return f"its engine is {state} ({error}). {backend.remedy}".strip()
    return f"its engine fails to start: {type(error).__name__}: {error}"


def support_by_node(registry: Registry, device: str, source: ModelSource) -> list[Verdict]:
    """Compile a model, and say of each node whether it is supported.

    A refusal that blames no node holds for all of them.
    """

    def attempt(backend: Backend, _: str) -> None:
        with shm.frozen_file("image") as (_fd, image):
            backend.compile(source, image)

    if device != "auto":
        registry.find(device)
    nodes, reasons = source.nodes(), {}
    try:
        on_best_backend(registry, device, source, attempt, partial(belongs_on_core, source))
    except NotSupportedError as error:
        reasons = error.reasons if isinstance(error, UnsupportedNodesError) else {}
        if reasons.keys().isdisjoint(node.name for node in nodes):
            reasons = {node.name: str(error) for node in nodes}
    return [Verdict(n.name, n.operator, n.name not in reasons, reasons.get(n.name)) for n in nodes]


def describe_all(registry: Registry) -> list[Device]:
    """Describe each backend, and then each plug-in that could not be loaded."""
    broken = registry.broken.items()
    return [
        *map(_describe, registry.backends.values()),
        *(Device(name=reference, status="error", detail=cause) for reference, cause in broken),
    ]


def _describe(backend: Backend) -> Device:
    version = boot_ms = failure = None
    started = time.perf_counter()
    try:
        version, boot_ms = backend.version(), (time.perf_counter() - started) * 1000
        check_version(backend.name, version)
    except Exception as error:
        failure = error
    is_core = isinstance(backend, CoreBackend)
    return Device(
        name=backend.name,
        status="missing" if isinstance(failure, ImportError) else "error" if failure else "ready",
        detail=_why_unready(backend, failure) if failure else _why_slow() if is_core else None,
        type=backend.type,
        version=version,
        formats=backend.formats,
        relative_time=backend.relative_time,
        gflops=measure_gflops() if is_core else None,
        boot_ms=boot_ms,
        caches=backend.caches,
        custom_operators=tuple(sorted(CUSTOM_OPERATORS)) if is_core else (),
    )


def _why_slow() -> str | None:
    """Say why the compute core has no native code on this host, if it has none."""
    obstacle = host().obstacle
    return obstacle and f"it runs its numpy kernels, which are far slower, since {obstacle}."
