"""``trilane serve``: run the daemon."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence

from trilane.runtime.config.address import Address
from trilane.runtime.config.settings import Settings, parse_entries, parse_pairs
from trilane.runtime.config.sources import Sources
from trilane.runtime.text import plain
from trilane.scheduler.daemon import serve
from trilane.scheduler.host.systemd import Notifier


def main(arguments: argparse.Namespace) -> int:
    sources = _sources(arguments)
    again = sources if sources.can_be_read_again() else None
    serve(sources.read(), _announce, sources=again, notifier=Notifier.from_environment())
    return 0


def settings_from(arguments: argparse.Namespace) -> Settings:
    """Return the settings alone. tests/compatibility asks every release for them by this name."""
    return _sources(arguments).read()


def _sources(arguments: argparse.Namespace) -> Sources:
    flags = {
        key: value for key, value in vars(arguments).items() if key in Settings.__struct_fields__
    }
    if "model" in flags or "backend" in flags:
        flags["import_path"] = [*flags.get("import_path", ()), os.getcwd()]
    for key, form, parse in (
        ("user_priority", "USER=PRIORITY", parse_pairs),
        ("model", "NAME=FILE", parse_entries),
        ("accelerator", "NAME=TABLE", parse_entries),
    ):
        if key in flags:
            flags[key] = parse(f"--{key.replace('_', '-')}", form, flags[key])
    return Sources(arguments.config, flags)


def _announce(address: Address, cores: Sequence[int]) -> None:
    count = f"{len(cores)} core{'' if len(cores) == 1 else 's'}"
    print(f"trilane is ready at {plain(address)}, on {count}", flush=True)
