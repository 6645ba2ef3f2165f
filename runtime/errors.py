"""The errors that Trilane raises, and their names on the wire."""

from __future__ import annotations

from typing import ClassVar


class TrilaneError(Exception):
    """The base of every error that Trilane raises. ``code`` is the error's name on the wire."""

    code: ClassVar[str] = "operation_failed"


class InvalidArgumentError(TrilaneError, ValueError):
    """An option or a call is wrong, such as an unknown priority or a closed model."""

    code = "invalid_argument"


class InvalidDataError(TrilaneError, ValueError):
    """A tensor has the wrong name, count, shape, type or values for the model."""

    code = "invalid_data"


class InvalidModelError(TrilaneError, ValueError):
    """What was given to ``load`` is not a well-formed model."""

    code = "invalid_model"


class NotSupportedError(TrilaneError, NotImplementedError):
    """The model is well formed, but needs something that the device lacks."""

    code = "not_supported"


class OperationFailedError(TrilaneError, RuntimeError):
    """The backend failed, or its process died."""

    code = "operation_failed"


class ResourceExhaustedError(TrilaneError, RuntimeError):
    """A limit was reached. The message names it."""

    code = "resource_exhausted"


class DroppedError(TrilaneError, RuntimeError):
    """A stream dropped this frame in favour of another."""

    code = "dropped"


class RequestTimeoutError(TrilaneError, TimeoutError):
    """The deadline passed before the work was done."""

    code = "timeout"


class UnavailableError(TrilaneError, ConnectionError):
    """The daemon cannot be reached, or it went away before it answered."""

    code = "unavailable"


class PermissionDeniedError(TrilaneError, PermissionError):
    """This user may not use the daemon, a priority or a file."""

    code = "permission_denied"


_BY_CODE = {kind.code: kind for kind in TrilaneError.__subclasses__()}


def error_from_code(code: str, message: str) -> TrilaneError:
    """Rebuild an error that another process sent."""
    return _BY_CODE.get(code, OperationFailedError)(message)
