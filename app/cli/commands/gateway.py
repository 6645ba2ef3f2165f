"""``trilane gateway``: serve the daemon's models over HTTP and gRPC."""

from __future__ import annotations

import argparse
import os
import signal

from trilane.cli.extras import import_extra, require_extra
from trilane.runtime.config.settings import MIB, parse_pairs
from trilane.runtime.constraints import Priority, parse_member, parse_timeout
from trilane.runtime.errors import InvalidArgumentError


def main(arguments: argparse.Namespace) -> int:
    processes = import_extra("trilane.clients.gateway.processes", "gateway")
    if arguments.grpc_port is not None:
        require_extra("grpc", "grpc")
    models = parse_pairs("--model", "NAME=FILE", arguments.model)
    token = os.environ.get("TRILANE_TOKEN") if arguments.token is None else arguments.token
    if token is not None and not (token.strip() and token.isascii()):
        raise InvalidArgumentError("the token must be ASCII text, and not empty.")
    if not arguments.host:
        raise InvalidArgumentError("--host is empty. To listen on every interface, give 0.0.0.0.")
    if arguments.max_body_mb < 1:
        raise InvalidArgumentError(f"--max-body-mb must be 1 or more, got {arguments.max_body_mb}.")
    if any("/" in name for name in models):
        raise InvalidArgumentError("a model's name is part of a URL's path, so it can have no '/'.")
    options = processes.GatewayOptions(
        token and token.strip(),
        parse_member(Priority, "--max-priority", arguments.max_priority),
        parse_timeout("--timeout-ms", arguments.timeout_ms),
        arguments.max_body_mb * MIB,
    )
    signal.signal(signal.SIGTERM, _exit_cleanly)
    gateway = processes.Gateway(arguments.address, models, options)
    gateway.serve(arguments.host, arguments.port, arguments.grpc_port, _announce)
    return 0


def _exit_cleanly(*_: object) -> None:
    raise SystemExit(0)


def _announce(urls: list[str]) -> None:
    print(f"trilane's gateway is ready at {' and '.join(urls)}", flush=True)
