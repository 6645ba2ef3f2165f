"""``trilane serve``."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Sequence

from trilane.runtime.address import Address
from trilane.runtime.settings import parse_settings
from trilane.scheduler.daemon import serve


def main(arguments: argparse.Namespace) -> int:
    flags = {name: value for name, value in vars(arguments).items() if name != "command"}
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    serve(parse_settings(flags), _announce)
    return 0


def _announce(address: Address, cores: Sequence[int]) -> None:
    count = f"{len(cores)} core{'' if len(cores) == 1 else 's'}"
    print(f"trilane is ready at {address}, on {count}", flush=True)
