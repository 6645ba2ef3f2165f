"""A tiny request's round trip, against a bare pyzmq echo between two processes."""

from __future__ import annotations

import os
from functools import partial

import zmq

from benchmarks.harness import SPAWN, alternate, options, p50, p99, print_report
from tests.support import models
from tests.support.daemon import Daemon


def echo(endpoint: str) -> None:
    os.setsid()  # as the daemon does
    with zmq.Context() as context, context.socket(zmq.REP) as sock:
        sock.bind(endpoint)
        while message := sock.recv():
            sock.send(message)


def main() -> None:
    arguments = options(__doc__, rounds=40, calls=500)
    with Daemon() as daemon, zmq.Context() as context, context.socket(zmq.REQ) as sock:
        endpoint = f"ipc://{daemon.folder}/echo"
        server = SPAWN.Process(target=echo, args=(endpoint,), daemon=True)
        server.start()
        sock.connect(endpoint)
        payload = models.X.tobytes()

        def bare() -> None:
            sock.send(payload)
            sock.recv()

        model = daemon.connect().load(models.add(), device="core")
        contenders = {
            "bare pyzmq echo": bare,
            "`run`": partial(model.run, models.X),
            "`run`, POLLING": partial(model.run, models.X, notimode="polling"),
            "`submit().result()`": lambda: model.submit(models.X).result(),
        }
        times = alternate(contenders, arguments.rounds, arguments.calls)
        sock.send(b"")
        server.join()
    yardstick = p50(times["bare pyzmq echo"])
    print_report(
        ["16 bytes each way", "p50 µs", "p99 µs", "p50 ÷ echo"],
        [
            [name, f"{p50(ms) * 1000:.0f}", f"{p99(ms) * 1000:.0f}", f"{p50(ms) / yardstick:.2f}x"]
            for name, ms in times.items()
        ],
    )


if __name__ == "__main__":
    main()
