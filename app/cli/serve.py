"""``trilane serve``."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

from trilane.cli.config import read_config
from trilane.runtime.address import Address
from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.settings import Settings, parse_settings
from trilane.runtime.text import plain
from trilane.scheduler.daemon import serve
from trilane.scheduler.systemd import Notifier


def main(arguments: argparse.Namespace) -> int:
    serve(settings_from(arguments), _announce, notifier=Notifier.from_environment())
    return 0


def settings_from(arguments: argparse.Namespace) -> Settings:
    """Flags win over the config file."""
    flags = {
        key: value for key, value in vars(arguments).items() if key in Settings.__struct_fields__
    }
    stored: dict[str, Any] = {} if arguments.config is None else read_config(arguments.config)
    if "cores" in flags or "cpus" in flags:
        stored |= {"cores": None, "cpus": None}
    if "user_priority" in flags:
        pairs = dict(map(_user_and_level, flags["user_priority"]))
        flags["user_priority"] = stored.get("user_priority", {}) | pairs
    return parse_settings(stored | flags)


def _user_and_level(text: str) -> tuple[str, str]:
    user, _, level = text.rpartition("=")
    if not user:
        raise InvalidArgumentError(f"--user-priority must be USER=LEVEL, got {text!r}.")
    return user, level


def _announce(address: Address, cores: Sequence[int]) -> None:
    count = f"{len(cores)} core{'' if len(cores) == 1 else 's'}"
    print(f"trilane is ready at {plain(address)}, on {count}", flush=True)
