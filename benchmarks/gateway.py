"""A HIGH caller's latency through the gateway, beside LOW callers of small and of large requests.

One HIGH caller uses tritonclient over HTTP, and one over gRPC. Each is due to send 16 bytes every
10 ms, and a request that a late answer holds up counts that wait. The LOW callers send a body that
was made beforehand, over and over, and do not parse the answer. A window lasts until their last
request has ended, so it covers every phase of one. The rows take turns in shuffled order.
"""

from __future__ import annotations

import contextlib
import http.client
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from multiprocessing.connection import Connection
from typing import NamedTuple

import grpc
import msgspec
import numpy as np
from tritonclient.grpc import service_pb2

from benchmarks.peers.sides import HOST, TINY, Gateway, GatewayOverGrpc, Side, Trilane
from benchmarks.support.harness import (
    Helper,
    p50,
    p99,
    print_report,
    row_options,
    shuffled,
    sleep_until,
    timed_ms,
    yes_or_no,
)
from tests.support.daemon import Daemon
from tests.support.gateway import gateway

_MODEL = "identity_rows"
_PERIOD_S, _LEAD_S = 0.01, 0.05
_LOW = {"priority": 3, "timeout": 60_000_000}
_LARGE = 50_000_000
_TARGET = 2


class Row(NamedTuple):
    """What the LOW callers send. ``control`` is the row that this one is compared with."""

    title: str
    form: str | None = None
    size: int = TINY.nbytes
    has_header: bool = False
    control: str | None = None
    has_own_gateway: bool = False


_ROWS = {
    "idle": Row("None"),
    "small": Row("16 bytes over HTTP, the control", "binary"),
    "json": Row("50 MB of JSON", "json", _LARGE, False, "small"),
    "json-header": Row("The same, with `Trilane-Priority: low`", "json", _LARGE, True, "small"),
    "binary": Row("50 MB of binary", "binary", _LARGE, False, "small"),
    "binary-header": Row("The same, with the header", "binary", _LARGE, True, "small"),
    "small-grpc": Row("16 bytes over gRPC, the control", "grpc"),
    "grpc": Row("50 MB over gRPC", "grpc", _LARGE, False, "small-grpc"),
    "grpc-second": Row(
        "The same, to a second gateway for LOW", "grpc", _LARGE, False, "small-grpc", True
    ),
}


@cache
def _body(form: str, size: int) -> tuple[bytes, dict[str, str]]:
    """Make a LOW request of about this size, and its headers."""
    x = np.random.default_rng(0).random(size // (19 if form == "json" else 4), np.float32)
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, x.size]}
    if form == "grpc":
        request = service_pb2.ModelInferRequest(
            model_name=_MODEL,
            inputs=[tensor],
            parameters={key: {"int64_param": value} for key, value in _LOW.items()},
            raw_input_contents=[x.tobytes()],
        )
        return request.SerializeToString(), {}
    if form == "json":
        inputs = [tensor | {"data": x.tolist()}]
        return msgspec.json.encode({"inputs": inputs, "parameters": _LOW}), {}
    inputs = [tensor | {"parameters": {"binary_data_size": x.nbytes}}]
    head = msgspec.json.encode(
        {"inputs": inputs, "parameters": _LOW | {"binary_data_output": True}}
    )
    return head + x.tobytes(), {"Inference-Header-Content-Length": str(len(head))}


class Ports(NamedTuple):
    """The gateway's ports, and the gRPC port of a second gateway with ``--max-priority low``."""

    http: int
    grpc: int
    low_grpc: int


def _sender(row: Row, ports: Ports, stack: contextlib.ExitStack) -> Callable[[], int]:
    """Connect, and return a call that makes one request and gives the size of its answer."""
    body, headers = _body(row.form, row.size)
    if row.form == "grpc":
        unlimited = [("grpc.max_receive_message_length", -1)]
        port = ports.low_grpc if row.has_own_gateway else ports.grpc
        channel = stack.enter_context(grpc.insecure_channel(f"{HOST}:{port}", unlimited))
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        return lambda: len(infer(body))
    connection = http.client.HTTPConnection(HOST, ports.http)
    stack.callback(connection.close)
    headers = headers | ({"Trilane-Priority": "low"} if row.has_header else {})
    scratch = bytearray(2**20)

    def post() -> int:
        connection.request("POST", f"/v2/models/{_MODEL}/infer", body, headers)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return sum(iter(lambda: response.readinto(scratch), 0))

    return post


def _call_at_low(ports: Ports, pipe: Connection) -> None:
    """Send, for each window, the requests and the bytes of answers that came in a second."""
    while True:
        row, start, end = pipe.recv()
        with contextlib.ExitStack() as stack:
            send = _sender(row, ports, stack)
            sleep_until(start)
            sizes = [send()]
            while time.monotonic() < end:
                sizes.append(send())
            pipe.send(np.array([len(sizes), sum(sizes)]) / (time.monotonic() - start))


def _call_at_high(side: Side, pipe: Connection) -> None:
    """Send, for each window, its latencies. This process's own lateness in waking is left out."""
    call = side.call(f"{_MODEL}:1")
    assert np.array_equal(call(TINY), TINY)
    while True:
        start, end, latencies_ms, held_ms = pipe.recv(), math.inf, [], 0.0
        while (due := start + len(latencies_ms) * _PERIOD_S) < end:
            sleep_until(due)
            latencies_ms.append(held_ms + timed_ms(lambda: call(TINY)))
            held_ms = max(latencies_ms[-1] - _PERIOD_S * 1000, 0)
            end = pipe.recv() if pipe.poll() else end
        pipe.send(latencies_ms)


def _window(
    row: Row, highs: Sequence[Helper], lows: Sequence[Helper], seconds: float
) -> tuple[list[list[float]], np.ndarray]:
    """Return each HIGH caller's latencies, and the LOW callers' rates together."""
    start, lows = time.monotonic() + _LEAD_S, lows if row.form else ()
    for number, high in enumerate(highs):
        high.send(start + number * _PERIOD_S / len(highs))
    for low in lows:
        low.send((row, start, start + seconds))
    rates = sum((low.receive() for low in lows), np.zeros(2))
    sleep_until(start + seconds)
    end = time.monotonic()
    for high in highs:
        high.send(end)
    return [high.receive() for high in highs], rates


def _report(latencies: dict[str, list[list[float]]], rates: dict[str, list[np.ndarray]]) -> None:
    lines = []
    for name, row in _ROWS.items():
        if name not in rates:
            continue
        per_s, bytes_per_s = np.mean(rates[name], axis=0)
        line = [row.title, f"{per_s:,.1f}", f"{bytes_per_s / 1e6:,.0f}", len(latencies[name][0])]
        ratios = []
        for ms, control in zip(latencies[name], latencies[row.control or name], strict=True):
            ratios.append(p99(ms) / p99(control))
            line += [f"{p50(ms):.2f}", f"{p99(ms):.2f}", f"{ratios[-1]:.2f}x" * bool(row.control)]
        lines.append([*line, yes_or_no(max(ratios) <= _TARGET) if row.control else ""])
    headers = ["LOW callers", "Their requests a second", "MB fetched a second", "HIGH samples"]
    for transport in ("HTTP", "gRPC"):
        headers += [f"HIGH over {transport}: p50 ms", "p99 ms", "p99 ÷ control"]
    print_report([*headers, f"Within {_TARGET}x"], lines)


def main() -> None:
    arguments = row_options(__doc__, list(_ROWS), seconds=2.5, rounds=8, callers=2)
    names = {*arguments.only, *filter(None, (_ROWS[name].control for name in arguments.only))}
    latencies, rates = defaultdict(lambda: [[], []]), defaultdict(list)
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(
            Daemon(model=f"{_MODEL}=benchmarks.peers.trilane_models:{_MODEL}")
        )
        front, behind = (
            stack.enter_context(gateway(daemon.address, grpc_port=0)),
            Trilane(daemon.address),
        )
        sides = Gateway(front.port, behind), GatewayOverGrpc(front.grpc_port, behind)
        highs = [stack.enter_context(Helper(_call_at_high, side)) for side in sides]
        second = stack.enter_context(gateway(daemon.address, grpc_port=0, max_priority="low"))
        ports = Ports(front.port, front.grpc_port, second.grpc_port)
        lows = [stack.enter_context(Helper(_call_at_low, ports)) for _ in range(arguments.callers)]
        for name in names:  # This makes the bodies, and warms every lane.
            _window(_ROWS[name], highs, lows, 0)
        for _ in range(arguments.rounds):
            for name in shuffled(names):
                found, rate = _window(_ROWS[name], highs, lows, arguments.seconds)
                rates[name].append(rate)
                for kept, more in zip(latencies[name], found, strict=True):
                    kept += more
    _report(latencies, rates)


if __name__ == "__main__":
    main()
