"""Describing the backends, for ``client.devices()``."""

from __future__ import annotations

import time

from trilane.runtime.config.accelerators import ENGINES, Accelerator
from trilane.runtime.reports import Device
from trilane.workers.backends.base import Backend
from trilane.workers.backends.core import CoreBackend
from trilane.workers.backends.placement import MissingProviderError
from trilane.workers.backends.registry import Registry
from trilane.workers.backends.versions import check_version
from trilane.workers.compilation import probes
from trilane.workers.compilation.backend_choice import why_unready
from trilane.workers.compute.benchmark import measure_gflops
from trilane.workers.compute.native.target import host
from trilane.workers.compute.ops.custom import CUSTOM_OPERATORS


def describe_all(registry: Registry) -> list[Device]:
    """Describe each backend, and then each plug-in that could not be loaded."""
    broken = registry.broken.items()
    return [
        *(_describe(x, registry.tables.get(name)) for name, x in registry.backends.items()),
        *(Device(name=name, status="error", detail=cause, auto=False) for name, cause in broken),
    ]


def _describe(backend: Backend, table: Accelerator | None) -> Device:
    version = boot_ms = failure = None
    is_missing = False
    started = time.perf_counter()
    try:
        version, boot_ms = backend.version(), (time.perf_counter() - started) * 1000
        check_version(backend.name, version)
    except Exception as error:
        failure = why_unready(backend, error)
        is_missing = isinstance(error, ImportError | MissingProviderError)
    if not failure and table and table.backend in ENGINES:
        failure = probes.why_it_fails(backend, table.backend)
    is_core = isinstance(backend, CoreBackend)
    return Device(
        name=backend.name,
        status="missing" if is_missing else "error" if failure else "ready",
        detail=failure or (_why_slow() if is_core else None),
        type=backend.type,
        version=version,
        formats=backend.formats,
        relative_time=backend.relative_time,
        gflops=measure_gflops() if is_core else None,
        boot_ms=boot_ms,
        caches=backend.caches,
        custom_operators=tuple(sorted(CUSTOM_OPERATORS)) if is_core else (),
        slots=table.slots if table else None,
        provider=table.provider if table else None,
        auto=table.auto if table else True,
    )


def _why_slow() -> str | None:
    """Say why the compute core has no native code on this host, if it has none."""
    obstacle = host().obstacle
    return obstacle and f"it runs its numpy kernels, which are far slower, since {obstacle}."
