"""Whether an engine is as recent as Trilane's extra for it asks, according to pyproject.toml."""

from __future__ import annotations

import contextlib
import re
from importlib import metadata


class TooOldError(Exception):
    """An engine is installed, but in a release that Trilane does not work with."""


def check_version(extra: str, found: str) -> None:
    """Raise ``TooOldError`` if the package's own metadata wants a later version for an extra."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        for requirement in metadata.requires("trilane") or ():
            bound = re.fullmatch(r"([\w.-]+) ?>= ?([\d.]+) ?; extra == ['\"](.+)['\"]", requirement)
            if bound and bound[3] == extra and _numbers(found) < _numbers(bound[2]):
                raise TooOldError(f"{bound[1]} is {found}, and Trilane needs {bound[2]} or later")


def _numbers(version: str) -> list[int]:
    return [*map(int, re.findall(r"\d+", version)), 0, 0, 0][:3]
