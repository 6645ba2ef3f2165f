"""Text for a terminal."""

from __future__ import annotations

import sys


def plain(text: object) -> str:
    """Names come from apps and model files, and must not be able to drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def note(text: str) -> None:
    """Say something that is no part of the report."""
    print(plain(text), file=sys.stderr, flush=True)
