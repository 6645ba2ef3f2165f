"""The HTTP server, through bare sockets. Python's own ``http.client`` reads the answers."""

import contextlib
import gzip
import http.client
import itertools
import json
import socket
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.clients.gateway.test_gateway import ask, client_of, tensors
from tests.support import gateway_models
from tests.support.gateway import gateway
from tests.support.waiting import PATIENCE_S, until

SETTINGS = gateway_models.installing("rows", "difference", "length", "picky")
LENGTH = "Inference-Header-Content-Length"
LIVE = b"GET /v2/health/live HTTP/1.1\r\n\r\n"


@pytest.fixture(scope="module")
def process(shared_daemon):
    with gateway(shared_daemon.address, timeout_ms=PATIENCE_S * 1000, max_body_mb=8) as process:
        yield process


class Caller(contextlib.AbstractContextManager):
    def __init__(self, process):
        self.socket = socket.create_connection(("127.0.0.1", process.port), PATIENCE_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file, self.send = self.socket.makefile("rb"), self.socket.sendall

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def makefile(self, _):
        return Unclosed(self.file)

    def answer(self, method="POST"):
        response = http.client.HTTPResponse(self, method=method)
        response.begin()
        response.body = response.read()
        return response

    def output(self):
        """The one output of the next answer, and the priority at which it was computed."""
        response = self.answer()
        assert response.status == 200, response.body
        length = int(response.getheader(LENGTH, len(response.body)))
        answer = json.loads(response.body[:length])
        (output,) = answer["outputs"]
        flat = output["data"] if "data" in output else np.frombuffer(response.body[length:], "f")
        return np.float32(flat).reshape(output["shape"]), answer["parameters"]["priority"]


class Unclosed:
    def __init__(self, file):
        self.read, self.readline = file.read, file.readline
        self.close = self.flush = lambda: None


def rows(count):
    return np.arange(3 * count, dtype=np.float32).reshape(-1, 3)


def post(x, form="json", priority=0, *, label=None, encoding=None, chunk=0, model="rows", more=""):
    """The bytes of a request."""
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
    tensor |= {"data": x.tolist()} if form == "json" else {}
    tensor |= {"parameters": {"binary_data_size": x.nbytes}} if form == "binary" else {}
    parameters = {"priority": priority, "binary_data_output": form != "json"}
    body = b"" if form == "raw" else json.dumps({"inputs": [tensor], "parameters": parameters})
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\n{more}"
    head += f"{LENGTH}: {len(body)}\r\n" * (form != "json")
    head += f"Trilane-Priority: {label}\r\n" * bool(label)
    body = (body and body.encode()) + x.tobytes() * (form != "json")
    if encoding:
        head += f"Content-Encoding: {encoding}\r\n"
        body = {"gzip": gzip, "deflate": zlib}[encoding].compress(body, 1)
    if not chunk:
        return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
    pieces = (body[at : at + chunk] for at in range(0, len(body), chunk))
    body = b"".join(b"%X;a=b\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
    return f"{head}Transfer-Encoding: chunked\r\n\r\n".encode() + body + b"0\r\nA: b\r\n\r\n"


REQUESTS = st.fixed_dictionaries(
    {
        "x": st.sampled_from([0, 1, 900, 1200, 3000, 12_000]).map(rows),
        "form": st.sampled_from(["json", "binary", "raw"]),
        "priority": st.integers(0, 4),
        "label": st.sampled_from([None, "low", "mid", "HIGH"]),
        "encoding": st.sampled_from([None, None, "gzip", "deflate"]),
        "chunk": st.sampled_from([0, 0, 37, 50_000]),
    }
)


@settings(max_examples=120, derandomize=True, deadline=None)
@given(st.lists(REQUESTS, min_size=1, max_size=4), st.sampled_from([61, 5000, 2**30]))
def test_any_requests_on_one_connection_get_their_answers_at_their_priorities(
    process, requests, piece
):
    with Caller(process) as caller:
        for request in requests:
            sent = post(**request)
            cuts = [0, *range(piece, min(len(sent), 50 * piece), piece), len(sent)]
            for start, stop in itertools.pairwise(cuts):
                caller.send(sent[start:stop])
            y, priority = caller.output()
            np.testing.assert_array_equal(y, request["x"] + 1, strict=True)
            asked = 0 if request["form"] == "raw" else min(request["priority"], 3)
            assert priority == (asked or {"HIGH": 1, "low": 3}.get(request["label"], 2))


def test_pipelined_requests_keep_their_order_as_they_move_between_processes(process):
    priorities = [3, 1, 2, 2, 3, 3, 1]
    sent = [post(rows(n + 1), "binary", p, chunk=n % 2 * 9) for n, p in enumerate(priorities)]
    with Caller(process) as caller:
        caller.send(b"".join(sent) * 40)
        for number, expected in [*enumerate(priorities)] * 40:
            y, priority = caller.output()
            assert (len(y), priority) == (number + 1, expected)


@pytest.mark.parametrize("form", ["json", "binary", "raw"])
@pytest.mark.parametrize("count", [1, 100_000])
def test_a_caller_who_expects_100_continue_is_invited(process, form, count):
    head, end, body = post(rows(count), form, more="Expect: 100-continue\r\n").partition(
        b"\r\n\r\n"
    )
    with Caller(process) as caller:
        caller.send(head + end)
        assert caller.file.readline().startswith(b"HTTP/1.1 100") and caller.file.readline()
        caller.send(body)
        assert len(caller.output()[0]) == count


def test_health_has_a_body_except_for_head_and_an_upgrade_is_ignored(process):
    with Caller(process) as caller:
        caller.send(
            b"HEAD /v2/health/live HTTP/1.1\r\n\r\n\r\n" + LIVE.replace(b"live", b"ready?a")
        )
        assert caller.answer("HEAD").status == 200
        assert json.loads(caller.answer().body) == {"ready": True}
        caller.send(post(rows(1), more="Connection: Upgrade\r\nUpgrade: h2c\r\n"))
        assert caller.output()[0].tolist() == [[1, 2, 3]]
        caller.send(LIVE.replace(b"1.1", b"1.0"))
        assert json.loads(caller.answer().body) == {"live": True}
        assert caller.file.read() == b""


CHUNKED = b"POST /v2/models/rows/infer HTTP/1.1\r\nTransfer-Encoding: chunked\r\n"


@pytest.mark.parametrize(
    ("sent", "status", "reason"),
    [
        (b"\x16\x03\x01\x02\x00", 400, "not valid HTTP"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400, "not valid HTTP"),
        (b"GET /v2 HTTP/1.1\nHost: a\n\n", 400, "not valid HTTP"),
        (b"CONNECT a:1 HTTP/1.1\r\n\r\n", 400, "not valid HTTP"),
        (b"GET /v2 HTTP/1.1\r\nA: " + b"a" * 200_000, 413, "headers are over"),
        (CHUNKED + b"Content-Length: 3\r\n\r\n", 400, "not valid HTTP"),
        (CHUNKED + b"\r\n-1\r\n", 400, "does not start with its size"),
        (CHUNKED + b"\r\n1\r\nab\r\n", 400, "longer than it says"),
        (CHUNKED + b"\r\n" + b"f" * 16 + b"\r\n", 413, "max-body-mb"),
        (CHUNKED + b"\r\n" + b"1" * 9000, 400, "not in chunks"),
        (CHUNKED + b"\r\n0\r\n" + b"A: b\r\n" * 9000, 400, "trailers"),
        (CHUNKED.replace(b": chunked", b": gzip, chunked") + b"\r\n", 415, "must be chunked"),
        (post(rows(1)).replace(b"Length: ", b"Length: " + b"0" * 5000)[:-1] + b"]", 400, "JSON"),
        (post(rows(1), label="urgent"), 400, "Trilane-Priority must be one of"),
        (post(rows(10**6), "binary"), 413, "max-body-mb of 8"),
        (post(rows(10**5), "binary", model="nope"), 404, "no model 'nope'"),
        (post(rows(10**5).reshape(-1, 2), "binary"), 400, "needs shape"),
        (post(np.zeros(4, "f"), "raw"), 400, "needs 12 bytes, and has 16"),
        (post(rows(1), "raw", model="difference"), 400, "declares one input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_caller_hears_what_is_wrong_however_much_it_still_sends(process, sent, status, reason):
    with Caller(process) as caller:
        caller.send(sent)
        response = caller.answer()
    assert response.status == status and reason in json.loads(response.body)["error"]


def test_a_raw_body_is_one_item_for_a_model_of_bytes(process):
    with Caller(process) as caller:
        caller.send(post(rows(10_000), "raw", model="length"))
        assert np.frombuffer(caller.answer().body[-8:], np.int64) == 120_000


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_large_inputs_come_in_any_order_and_are_converted_if_need_be(process, dtype):
    a, b = np.random.default_rng(0).integers(0, 1000, (2, 300_000), np.int32)
    with client_of(process) as remote:
        for _ in range(2):
            y = remote.infer("difference", tensors(b=b.astype(dtype), a=a)).as_numpy("y")
            np.testing.assert_array_equal(y, a - b, strict=True)


def test_callers_who_leave_in_the_middle_of_a_body_leave_no_memory(process, daemon):
    def held():
        return sum(app["allocated_bytes"] - app["freed_bytes"] for app in daemon.stats()["apps"])

    sent = post(rows(600_000), "binary", 3)
    with contextlib.ExitStack() as stack:
        for _ in range(12):
            stack.enter_context(Caller(process)).send(sent[:200_000])
        until(lambda: held() >= 12 * len(sent))
    until(lambda: held() < 4 * len(sent))


@pytest.mark.parametrize(("x", "status", "reason"), [(1, 400, "must not be 1"), (2, 500, "a bug")])
def test_a_python_model_says_whose_fault_an_error_is(process, daemon, x, status, reason):
    daemon.expects_tracebacks = True
    tensor = {"name": "x", "datatype": "INT64", "shape": [], "data": [x]}
    got, answer = ask(process, "/v2/models/picky/infer", {"inputs": [tensor]})
    assert got == status and reason in answer["error"]
