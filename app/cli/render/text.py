"""Text for a terminal."""

from __future__ import annotations

import sys

from trilane.runtime.text import plain


def note(text: str) -> None:
    """Say something that is no part of the report."""
    print(plain(text), file=sys.stderr, flush=True)
