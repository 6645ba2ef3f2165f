"""The files that commands read and write."""

from __future__ import annotations

import contextlib
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from trilane.runtime.config.settings import MIB
from trilane.runtime.errors import InvalidArgumentError, TrilaneError


@contextlib.contextmanager
def blaming(*subjects: str | None) -> Iterator[None]:
    """Put the subjects, such as a file's name, in front of any of our errors from the block."""
    try:
        yield
    except TrilaneError as error:
        raise type(error)(": ".join([*filter(None, subjects), str(error)])) from None


@contextlib.contextmanager
def write_atomically(path: str) -> Iterator[BinaryIO]:
    """Give a file to write, which replaces ``path`` only once it is whole.

    A pipe or a device is simply written to.
    """
    target = Path(os.path.realpath(os.path.expanduser(path)))
    partial = target.with_name(f".trilane-{os.urandom(8).hex()}")
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as file:
                yield file
            return
        with partial.open("xb") as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path!r}: {error.strerror}.") from None


def check_writable(path: str) -> None:
    """Refuse a path that cannot be written, before the work whose result would be lost."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    is_special = os.path.exists(path) and not os.path.isfile(path)
    if target.is_dir() or not (is_special or os.access(target.parent, os.W_OK)):
        raise InvalidArgumentError(
            f"cannot write {path!r}: it is a folder, or its folder is missing or read-only."
        )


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
