"""``trilane frigate``: be a detector for Frigate, the camera recorder."""

from __future__ import annotations

import argparse
import asyncio
import os
from pathlib import Path

from trilane.clients.frigate.detector import DetectorOptions
from trilane.clients.frigate.server import serve
from trilane.runtime.constraints import Priority, parse_member, parse_timeout
from trilane.runtime.text import plain
from trilane.scheduler.host.logs import logging_at


def main(arguments: argparse.Namespace) -> int:
    options = DetectorOptions(
        Path(os.path.expanduser(arguments.model)),
        arguments.address,
        arguments.device,
        parse_member(Priority, "--priority", arguments.priority),
        parse_timeout("--timeout-ms", arguments.timeout_ms),
    )
    with logging_at("info"):
        asyncio.run(serve(arguments.endpoint, options, _announce))
    return 0


def _announce(endpoint: str) -> None:
    print(f"trilane's detector for Frigate is ready at {plain(endpoint)}", flush=True)
