"""``trilane compile``."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from trilane.cli.model_file import opened
from trilane.cli.text import note
from trilane.clients.sources import name_of
from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.memory import format_size
from trilane.workers.compute import compiled_file


def main(arguments: argparse.Namespace) -> int:
    target = Path(os.path.realpath(os.path.expanduser(arguments.output)))
    with opened("compile", arguments.model) as file:
        if target.exists() and (target.samefile(file.path) or not target.is_file()):
            raise InvalidArgumentError(f"{arguments.output!r} is the model itself, or is no file.")
        _, image = file.compile()
    _replace(target, compiled_file.front(image, name_of(file.path)), image)
    note(f"Wrote {arguments.output}, {format_size(target.stat().st_size)}.")
    return 0


def _replace(target: Path, *parts: bytes | memoryview) -> None:
    """An app that loads it meanwhile gets the old file or the new one."""
    partial = target.with_name(f".trilane-{os.urandom(8).hex()}")
    try:
        with partial.open("xb") as file:
            try:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {str(target)!r}: {error.strerror}.") from None
