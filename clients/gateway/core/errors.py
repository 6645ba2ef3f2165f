"""What a caller is told of each error, over HTTP and over gRPC."""

from __future__ import annotations

import errno
import logging
from concurrent.futures import CancelledError
from typing import NamedTuple

from trilane.runtime.errors import TrilaneError

log = logging.getLogger("trilane")

_STATUSES = {
    "invalid_argument": (400, "INVALID_ARGUMENT"),
    "invalid_data": (400, "INVALID_ARGUMENT"),
    "unauthenticated": (401, "UNAUTHENTICATED"),
    "permission_denied": (403, "PERMISSION_DENIED"),
    "not_found": (404, "NOT_FOUND"),
    "wrong_method": (405, "UNIMPLEMENTED"),
    "too_slow": (408, "DEADLINE_EXCEEDED"),
    "too_large": (413, "RESOURCE_EXHAUSTED"),
    "unknown_encoding": (415, "UNIMPLEMENTED"),
    "not_supported": (501, "UNIMPLEMENTED"),
    "timeout": (503, "DEADLINE_EXCEEDED"),
    "resource_exhausted": (503, "RESOURCE_EXHAUSTED"),
    "unavailable": (503, "UNAVAILABLE"),
}
_FAILED = 500, "INTERNAL"


class RefusalError(Exception):
    """An error of the gateway's own. Its code is a key of ``_STATUSES``, as a TrilaneError's is."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Explanation(NamedTuple):
    http_status: int
    grpc_status: str
    message: str


def shutting_down() -> RefusalError:
    return RefusalError("unavailable", "the gateway is shutting down.")


def explain(error: BaseException) -> Explanation:
    """Say what an error means to the caller. One that nobody expected goes to the log instead.

    This drops the error's traceback. Its frames hold the request's body, and often a future that
    holds the error in turn, so the body would stay until a full garbage collection.
    """
    if isinstance(error, RefusalError | TrilaneError):
        code, message = error.code, str(error)
    elif isinstance(error, CancelledError):
        code, message = "unavailable", "the request was cancelled."
    elif isinstance(error, MemoryError):
        code, message = "resource_exhausted", "the gateway is out of memory."
    elif getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
        code, message = "resource_exhausted", "the gateway has too many open files."
    else:
        log.error("the gateway could not answer a request", exc_info=error)
        code, message = "", "the gateway failed; its log has the cause."
    error.__traceback__ = None
    return Explanation(*_STATUSES.get(code, _FAILED), message)
