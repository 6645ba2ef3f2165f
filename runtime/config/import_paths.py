"""References to Python code in the settings, which read ``package.module:attribute``."""

from __future__ import annotations

import os
import re

_REFERENCE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def refers_to_code(source: str) -> bool:
    """Whether an installed model is a reference to code. A file of that name takes precedence."""
    return is_reference(source) and not os.path.exists(source)
