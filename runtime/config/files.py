"""Reading the TOML files that people write, with errors that name the file and the line."""

from __future__ import annotations

import contextlib
import os
import re
import tomllib
from collections.abc import Iterator
from typing import Any

from trilane.runtime.config.settings import MIB
from trilane.runtime.errors import InvalidArgumentError, TrilaneError


@contextlib.contextmanager
def blaming(*subjects: str | None) -> Iterator[None]:
    """Put the subjects, such as a file's name, in front of any of our errors from the block."""
    try:
        yield
    except TrilaneError as error:
        raise type(error)(": ".join([*filter(None, subjects), str(error)])) from None


def read_toml(path: str) -> dict[str, Any]:
    """Read a TOML file. Errors lack a subject, for ``blaming``."""
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(MIB + 1)
        if len(text) > MIB:
            raise InvalidArgumentError("may have 1 MiB at most.")
        return tomllib.loads(text)
    except OSError as error:
        raise InvalidArgumentError(f"cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidArgumentError("is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidArgumentError(
            f"is not valid TOML: {error}.{_line_at_fault(text, error)} "
            "Write each setting once, as NAME = VALUE, with any text in quotes."
        ) from None


def _line_at_fault(text: str, error: Exception) -> str:
    """Quote the line that a parser's error points to, if it points to one."""
    if found := re.search(r"\(at line (\d+), column \d+\)$", str(error)):
        line = text.split("\n")[int(found[1]) - 1]
        return f" That line is {line.strip()[:200]!r}."
    return ""


def relative_to_file(file: str, path: str) -> str:
    """Resolve a path that a file gives. If it is relative, it starts at that file's folder."""
    folder = os.path.dirname(os.path.abspath(os.path.expanduser(file)))
    return os.path.join(folder, os.path.expanduser(path))
