"""``trilane compile``: compile a model ahead of time, to an npubin file that suits any machine."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from trilane.cli.files import write_atomically
from trilane.cli.model_file import ModelFile
from trilane.cli.render.text import note
from trilane.runtime.config.files import blaming
from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.model_files import name_of
from trilane.runtime.system.shm import format_size
from trilane.workers.compilation.notes import encoded_notes
from trilane.workers.compute.formats import compiled_file


def main(arguments: argparse.Namespace) -> int:
    target = Path(os.path.realpath(os.path.expanduser(arguments.output)))
    with blaming(f"cannot compile {arguments.model!r}"):
        file = ModelFile(arguments.model, arguments.signature)
        if target.exists() and (target.samefile(file.path) or not target.is_file()):
            raise InvalidArgumentError(f"{arguments.output!r} is the model itself, or is no file.")
        _, image = file.compile()
    notes = encoded_notes(file.data)
    with write_atomically(arguments.output) as output:
        output.writelines([compiled_file.front(image, name_of(file.path), notes), image, notes])
    note(f"Wrote {arguments.output}, {format_size(target.stat().st_size)}.")
    return 0
