"""Modules that need one of the package's extras."""

from __future__ import annotations

import importlib.util
from types import ModuleType

from trilane.runtime.errors import NotSupportedError


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module, or say which extra would install the package that it lacks."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise _missing(error.name, extra) from None


def require_extra(package: str, extra: str) -> None:
    """Check that a package is installed, without importing it."""
    if importlib.util.find_spec(package) is None:
        raise _missing(package, extra)


def _missing(package: str | None, extra: str) -> NotSupportedError:
    return NotSupportedError(
        f"this needs the package {package}. Install Trilane's extra {extra!r}: "
        f'pip install ".[{extra}]" in its folder.'
    )
