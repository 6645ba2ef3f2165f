"""``trilane stats``: show the daemon's stats as tables, as JSON or as Prometheus metrics."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from trilane.cli.render.tables import print_json, print_section
from trilane.clients.monitor.activity import (
    Activity,
    Stats,
    accelerators_in,
    percentile,
    streams_in,
)
from trilane.clients.monitor.stats_socket import fetch_stats
from trilane.clients.transport import dialing
from trilane.runtime.config.address import candidates
from trilane.runtime.constraints import OUTCOME_NAMES
from trilane.runtime.errors import InvalidArgumentError, OperationFailedError

_HOST = "127.0.0.1"


def main(arguments: argparse.Namespace) -> int:
    addresses = candidates(arguments.address)

    def fetch() -> Stats:
        return fetch_stats(dialing.find(addresses))

    if arguments.listen is not None:
        _serve_metrics(fetch, arguments.listen)
    stats = fetch()
    if arguments.prometheus:
        _print_metrics(stats)
    else:
        (print_json if arguments.json else _print_report)(stats)
    if stats["status"] == "error":
        raise OperationFailedError("the daemon's workers keep dying. Its log has the cause.")
    return 0


def _print_metrics(stats: Stats) -> None:
    from prometheus_client import generate_latest

    from trilane.clients.monitor.metrics import registry_of

    sys.stdout.buffer.write(generate_latest(registry_of(lambda: stats)))


def _serve_metrics(fetch: Callable[[], Stats], port: int) -> NoReturn:
    from prometheus_client import start_http_server

    from trilane.clients.monitor.metrics import registry_of

    try:
        server, thread = start_http_server(port, _HOST, registry_of(fetch))
    except (OSError, OverflowError) as error:
        raise InvalidArgumentError(f"cannot listen on port {port}: {error}.") from None
    print(f"trilane's metrics are at http://{_HOST}:{server.server_port}/metrics", flush=True)
    thread.join()
    raise OperationFailedError("the HTTP server has stopped.")


def _print_report(stats: Stats) -> None:
    print(
        f"trilane {stats['version']}: {stats['status']}, pid {stats['pid']}, cores {stats['cpus']}"
    )
    print(", ".join(f"{name} {count:,}" for name, count in stats["totals"].items()))
    priorities = [row._asdict() for row in Activity(None, stats).priorities()]
    _section(priorities, ["priority"], ["queued", "p50_ms", "p99_ms"])
    workers = [
        w | {"memory_mb": w["memory_bytes"] and w["memory_bytes"] / 2**20} for w in stats["workers"]
    ]
    _section(
        workers,
        ["priority", "state"],
        ["pid", "core", "app", "request", "cpu_percent", "memory_mb"],
    )
    accelerators: list[dict[str, Any]] = [
        row | {"accelerator": row["name"], "queued": sum(row["queues"].values())}
        for row in accelerators_in(stats)
    ]
    _section(accelerators, ["accelerator"], ["slots", "queued", "busy_ms", "lost_workers"])
    slots = [row | worker for row in accelerators for worker in row["workers"]]
    _section(slots, ["accelerator", "state"], ["slot", "pid", "app", "request", "cpu_percent"])
    _section(stats["apps"], ["name", "status"], ["id", "pid", "uid", "active_requests"])
    _section(stats["usage"], ["name", "priority"], [*OUTCOME_NAMES, "run_ms"])
    _section(streams_in(stats), ["app_name", "name", "model", "priority"], ["frames", "dropped"])
    _section(stats["models"], ["name", "device"], ["id", "references", "image_bytes"])
    bounds = stats["latency"]["bounds_ms"]
    by_model = [
        row
        | {f"p{p}_ms": percentile(bounds, row["counts"], p) for p in (50, 99)}
        | {"finished": sum(row["counts"])}
        for row in stats["latency"]["models"]
    ]
    _section(by_model, ["model", "priority"], ["finished", "p50_ms", "p99_ms"])
    _section(stats["bursts"], ["notimode"], ["app", "model", "core", "runs"])


def _section(rows: list[dict[str, Any]], labels: list[str], figures: list[str]) -> None:
    keys = labels + figures
    print_section(keys, [[row[key] for key in keys] for row in rows], labels=len(labels))
