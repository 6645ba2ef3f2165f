"""Text for a terminal."""

from __future__ import annotations

import sys

from trilane.runtime.text import plain


def note(text: str) -> None:
    """Print a line on stderr, so that it stays out of the report on stdout."""
    print(plain(text), file=sys.stderr, flush=True)
