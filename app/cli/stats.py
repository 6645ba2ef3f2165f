"""``trilane stats``."""

from __future__ import annotations

import argparse
from typing import Any

from trilane.cli.tables import print_json, print_table
from trilane.clients import dialing
from trilane.runtime.address import candidates
from trilane.runtime.constraints import OUTCOMES


def main(arguments: argparse.Namespace) -> int:
    stats = dialing.fetch_stats(dialing.find(candidates(arguments.address)))
    if arguments.json:
        print_json(stats)
    else:
        _print_report(stats)
    return 0


def _print_report(stats: dict[str, Any]) -> None:
    print(
        f"trilane {stats['version']}: {stats['status']}, pid {stats['pid']}, cores {stats['cpus']}"
    )
    for title, counts in (("queued", stats["queues"]), ("totals", stats["totals"])):
        print(f"{title}: " + ", ".join(f"{name} {count}" for name, count in counts.items()))
    outcomes = [status.name.lower() for status in OUTCOMES]
    _section(stats["workers"], ["priority", "state"], ["pid", "core", "app", "request"])
    _section(stats["apps"], ["name", "status"], ["id", "pid", "uid", "active_requests"])
    _section(stats["usage"], ["name", "priority"], [*outcomes, "run_ms"])
    _section(stats["models"], ["name", "device"], ["id", "references", "image_bytes"])


def _section(rows: list[dict[str, Any]], labels: list[str], figures: list[str]) -> None:
    if rows:
        keys = labels + figures
        print()
        print_table(keys, ([row[key] for key in keys] for row in rows), labels=len(labels))
