"""``trilane serve``: run the daemon."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from typing import Any

from trilane.cli.config import read_config
from trilane.runtime.config.address import Address
from trilane.runtime.config.settings import Settings, parse_pairs, parse_settings
from trilane.runtime.text import plain
from trilane.scheduler.daemon import serve
from trilane.scheduler.host.systemd import Notifier


def main(arguments: argparse.Namespace) -> int:
    serve(settings_from(arguments), _announce, notifier=Notifier.from_environment())
    return 0


def settings_from(arguments: argparse.Namespace) -> Settings:
    """Combine the config file with the flags, which win over it and add to its lists and tables."""
    flags = {
        key: value for key, value in vars(arguments).items() if key in Settings.__struct_fields__
    }
    stored: dict[str, Any] = {} if arguments.config is None else read_config(arguments.config)
    if "cores" in flags or "cpus" in flags:
        stored |= {"cores": None, "cpus": None}
    if "model" in flags or "backend" in flags:
        flags["import_path"] = [*flags.get("import_path", ()), os.getcwd()]
    for key, form in (("user_priority", "USER=PRIORITY"), ("model", "NAME=FILE")):
        if key in flags:
            pairs = parse_pairs(f"--{key.replace('_', '-')}", form, flags[key])
            flags[key] = stored.get(key, {}) | pairs
    for key in flags.keys() & {"backend", "import_path"}:
        flags[key] = [*flags[key], *stored.get(key, ())]
    return parse_settings(stored | flags)


def _announce(address: Address, cores: Sequence[int]) -> None:
    count = f"{len(cores)} core{'' if len(cores) == 1 else 's'}"
    print(f"trilane is ready at {plain(address)}, on {count}", flush=True)
