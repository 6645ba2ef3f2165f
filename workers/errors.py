"""Turning whatever a backend raises into what its caller is told."""

from __future__ import annotations

import logging

from trilane.runtime.errors import OperationFailedError, ResourceExhaustedError, TrilaneError
from trilane.runtime.protocol.records import Failure
from trilane.runtime.system import pages

log = logging.getLogger("trilane")


def failure_of(error: Exception) -> Failure:
    """Describe an error for the client. One that is not ours is logged with its traceback."""
    if isinstance(error, TrilaneError):
        return Failure.of(error)
    if pages.is_shortage(error):
        return Failure.of(ResourceExhaustedError(f"the daemon ran out of memory. {error}".strip()))
    log.error("trilane: a backend failed", exc_info=error)
    return Failure.of(OperationFailedError(f"the backend raised {type(error).__name__}: {error}"))
