"""``trilane reload``: have the daemon read its installed models again."""

from __future__ import annotations

import argparse
import contextlib

from trilane.cli.render.tables import print_json
from trilane.clients.models.queries import reload
from trilane.clients.transport.endpoint import connect
from trilane.runtime.text import plain


def main(arguments: argparse.Namespace) -> int:
    with contextlib.closing(connect(arguments.address, "trilane reload")) as endpoint:
        report = reload(endpoint)
    if arguments.json:
        print_json(report)
    else:
        print("\n".join(map(plain, report.sentences())))
    return 0
