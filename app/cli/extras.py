"""Modules that need one of the package's extras."""

from __future__ import annotations

import importlib
from types import ModuleType

from trilane.runtime.errors import NotSupportedError


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module, or say which extra would install the package that it lacks."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise NotSupportedError(
            f"this needs the package {error.name}. Install Trilane's extra {extra!r}: "
            f'pip install ".[{extra}]" in its folder.'
        ) from None
