"""The oldest release of each engine that Trilane works with."""

from __future__ import annotations

import re

OLDEST = {"onnxruntime": "1.31.1", "litert": "2.2"}
"""By device. The extras in pyproject.toml ask for the same, but an engine may come without them."""


class TooOldError(Exception):
    """An engine is installed, but in a release that Trilane does not work with."""


def check_version(device: str, found: str) -> None:
    if device in OLDEST and _numbers(found) < _numbers(OLDEST[device]):
        raise TooOldError(f"it is {found}, and Trilane needs {OLDEST[device]} or later")


def _numbers(version: str) -> list[int]:
    return [*map(int, re.findall(r"\d+", version)), 0, 0, 0][:3]
