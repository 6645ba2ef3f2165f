"""Choosing the backend that gets a model, and reporting on which of its nodes are supported."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from trilane.runtime.errors import (
    InvalidModelError,
    NotSupportedError,
    OperationFailedError,
    ResourceExhaustedError,
    TrilaneError,
)
from trilane.runtime.reports import Performance, Verdict
from trilane.runtime.system import shm
from trilane.workers.backends.base import Backend
from trilane.workers.backends.core import (
    CoreBackend,
    carries_variables,
    is_mostly_native,
    objection,
)
from trilane.workers.backends.litert_usage import withholds_state
from trilane.workers.backends.placement import MissingProviderError
from trilane.workers.backends.registry import Registry
from trilane.workers.backends.source import ModelSource
from trilane.workers.backends.versions import TooOldError, check_version
from trilane.workers.compute.importers import formats, listing
from trilane.workers.compute.importers.refusals import UnsupportedNodesError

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
    warnings: list[str] = []
    for backend in _candidates(registry, device, source, suits_core):
        try:
            version = _version(backend, is_named=device != "auto")
            for skipped in warnings:
                log.warning("trilane: trying a model on %r, since %s", backend.name, skipped)
            return attempt(backend, version)
        except _REFUSALS as error:
            # A backend that is offered every file calls all those malformed that are not its own.
            is_foreign = backend.formats is None and device == "auto"
            if not (is_foreign and isinstance(error, InvalidModelError)):
                refusals.append(copy.copy(error))  # Its traceback would hold the attempt's memory.
                if isinstance(error, _UnreadyError):
                    warnings.append(str(error))
                elif backend.name in registry.tables:
                    warnings.append(f"{backend.name!r} has refused it: {error}")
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
) -> Iterator[Backend]:
    """Yield the backends to try. For "auto", the accelerators that ask for it come first."""

    def readers(backends: Iterable[Backend]) -> list[Backend]:
        return [b for b in backends if b.formats is None or source.format in b.formats]

    if device == "auto":
        yield from readers(registry.find(name) for name, x in registry.tables.items() if x.auto)
        yield from _fastest_first(readers(registry.on_cores), source, suits_core)
    else:
        yield from readers([registry.find(device)])


def _fastest_first(
    readers: list[Backend], source: ModelSource, suits_core: Callable[[], bool]
) -> list[Backend]:
    """Among equals the compute core leads, and plug-ins follow in a fixed order."""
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


def _version(backend: Backend, *, is_named: bool) -> str:
    try:
        check_version(backend.name, version := backend.version())
    except Exception as error:
        verdict = "cannot be used, since" if is_named else "might run it, but"
        raise _UnreadyError(
            f"the device {backend.name!r} {verdict} {why_unready(backend, error)}"
        ) from None
    return version


def why_unready(backend: Backend, error: Exception) -> str:
    if isinstance(error, MissingProviderError):
        return str(error)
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
