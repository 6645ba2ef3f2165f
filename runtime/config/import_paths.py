"""How the operator names Python code: ``package.module:attribute``."""

from __future__ import annotations

import os
import re

_REFERENCE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None


def refers_to_code(source: str) -> bool:
    """Whether an installed model is code. A file of that very name comes first."""
    return is_reference(source) and not os.path.exists(source)
