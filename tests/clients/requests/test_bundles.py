"""How far ``map`` reads ahead, what it sends together, and the routes that requests take."""

import itertools
import operator
import signal
import socket

import msgpack
import numpy as np
import pytest
import zmq

import trilane
import trilane.aio
from tests.compatibility.test_capabilities import downgrade  # noqa: F401
from tests.support import models
from tests.support.models import ENDLESS, QUICK, X
from tests.support.waiting import until
from trilane.clients.requests import map_window
from trilane.clients.transport import sender
from trilane.runtime.protocol.client import TOKEN_BYTES

ITEMS = [X + number for number in range(300)]
FIRSTS = list(range(1, 301))


@pytest.fixture(autouse=True)
def _all_is_quick(monkeypatch):
    """Has requests count as short and items as quick, however busy the machine is."""
    monkeypatch.setattr(map_window, "_QUEUED_MS", 1e9)
    monkeypatch.setattr(map_window, "_QUICK_ITEM_S", 1e9)


@pytest.fixture
def sent(monkeypatch):
    """The route and the request ids of each packet of requests that this process sends."""
    packets = []

    def tap(kind, route, socket_type, skipped):
        def tapped(sock, data, *rest, send=kind.send):
            if sock.type == socket_type:
                tag, first, *_ = msgpack.unpackb(data[skipped:])
                if tag in ("submit", "submits"):
                    packets.append((route, [first] if tag == "submit" else [s[1] for s in first]))
            return send(sock, data, *rest)

        monkeypatch.setattr(kind, "send", tapped)

    tap(socket.socket, "direct", socket.SOCK_SEQPACKET, 0)
    tap(zmq.Socket, "zeromq", zmq.PUSH, TOKEN_BYTES)
    return packets


def largest(sent):
    return max(len(ids) for _, ids in sent)


def firsts(results):
    return [result[0][0] for result in results]


def most_ahead(model, items, wrap=lambda source: source, **options):
    """The most items that a map had taken, and not yet given results for."""
    source = iter(items)
    results = model.map(wrap(source), **options)
    return max(len(items) - operator.length_hint(source) - n for n, _ in enumerate(results))


@pytest.mark.parametrize("priority", ["low", "mid", "high"])
def test_tiny_requests_travel_in_bundles_and_in_order(add, sent, priority):
    results = list(add.map(ITEMS, priority=priority))
    assert firsts(results) == FIRSTS and len(sent) < 30
    assert [number for _, ids in sent for number in ids] == [result.id for result in results]


async def test_so_do_those_of_asyncio(daemon, sent):
    async with trilane.aio.connect(daemon.address) as client:
        add = await client.load(models.add(), device="core")
        assert firsts([result async for result in add.map(ITEMS)]) == FIRSTS
    assert len(sent) < 30


def test_a_bundle_keeps_to_the_daemons_limit_on_messages(serve, sent):
    add = serve(max_message_kb=1).connect().load(models.add(), device="core")
    assert firsts(add.map(ITEMS, max_in_flight=64)) == FIRSTS and 8 < largest(sent) < 32


def test_an_older_daemon_gets_no_bundle(serve, downgrade, sent):  # noqa: F811
    downgrade()
    add = serve().connect().load(models.add(), device="core")
    assert firsts(add.map(ITEMS)) == FIRSTS and largest(sent) == 1


def test_a_window_that_has_outgrown_the_daemons_limit_loses_no_item(serve):
    daemon = serve(max_client_requests=6)
    assert firsts(daemon.connect().load(models.add(), device="core").map(ITEMS)) == FIRSTS
    assert 0 < daemon.stats()["totals"]["rejected"] < len(ITEMS)


def test_only_short_small_requests_from_a_source_that_cannot_block_grow_the_window(
    client, monkeypatch
):
    add = client.load(models.add(shape=[None]), device="core")
    assert most_ahead(add, ITEMS) == 32
    assert most_ahead(add, ITEMS, lambda source: (x for x in source)) == 4
    assert most_ahead(add, ITEMS, max_in_flight=6) == 6
    assert most_ahead(add, ITEMS, timeout_ms=60_000) == 4
    assert most_ahead(add, [np.zeros(2**15, np.float32)] * 50) == 4
    for limit in ("_QUEUED_MS", "_QUICK_ITEM_S"):
        with monkeypatch.context() as patch:
            patch.setattr(map_window, limit, 1e-9)
            assert most_ahead(add, ITEMS) == 4


@pytest.mark.parametrize("core", ["idle", "busy"])
def test_no_item_waits_for_the_next(daemon, add, sent, core):
    def finished():
        return daemon.stats()["totals"]["finished"] - before

    def items():
        yield from ITEMS[:40]
        until(lambda: finished() == 40)
        add.submit(X).result()  # By then the client has heard of the others too.
        blocker = daemon.start_endless(work) if core == "busy" else None
        sent.clear()
        yield from ITEMS[40:count]
        sizes = [len(ids) for _, ids in sent]
        assert blocker is None or blocker.cancel()
        assert sizes == [1]  # That one feeds the core, and the others are held until it ends.
        until(lambda: finished() == count + 1)

    with daemon.connect() as other:
        work = other.load(models.work(), device="core", timeout_ms=None)
        before, count = daemon.stats()["totals"]["finished"], 44 if core == "busy" else 41
        assert firsts(add.map(items(), max_in_flight=32)) == FIRSTS[:count]


@pytest.mark.parametrize("call", ["submit", "run"])
def test_a_request_does_not_overtake_those_that_are_held(add, sent, call):
    class Meddler:
        def __array__(self, *_, **__):
            getattr(add, call)(X)
            return X

    assert firsts(add.map([X, X, Meddler()])) == [1, 1, 1]
    ids = [number for _, ids in sent for number in ids]
    assert len(sent[0][1]) == 2 and len(ids) == 4 and ids == sorted(ids)


def test_closing_a_map_cancels_its_bundles(daemon, work):
    before = daemon.stats()["totals"]["cancelled"]
    results = work.map([QUICK] * 40 + [ENDLESS] * 100)
    assert len(list(itertools.islice(results, 40))) == 40
    results.close()
    totals = daemon.stats()["totals"]
    assert totals["open"] == 0 and totals["cancelled"] - before >= 16


@pytest.mark.parametrize("priority", ["low", "mid", "high"])
def test_zeromq_does_not_overtake_a_lone_request(daemon, add, sent, monkeypatch, priority):
    def behind_a_backlog(sock, data, *rest, send=socket.socket.send):
        for _ in range(200):  # The broker reads one of these in each turn.
            send(sock, msgpack.packb(["cancel", 0]))
        return send(sock, data, *rest)

    add.run(X, priority=priority)
    ended = []
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(socket.socket, "send", behind_a_backlog)
            jobs = [add.submit(X, priority=priority, callback=ended.append)]
        jobs.append(add.submit(X, priority=priority, callback=ended.append))
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    until(lambda: len(ended) == 2)
    assert ended == jobs and [route for route, _ in sent[1:]] == ["direct", "zeromq"]


def test_a_finaliser_that_sends_in_the_middle_of_a_flush_repeats_no_request(
    daemon, add, monkeypatch
):
    flushing, flush, encode = [], sender.Sender.flush, sender.encode

    def flush_and_encode(message):
        flush(flushing[-1])
        return encode(message)

    monkeypatch.setattr(sender.Sender, "flush", lambda self: flushing.append(self) or flush(self))
    monkeypatch.setattr(sender, "encode", flush_and_encode)
    before = daemon.stats()["totals"]["submitted"]
    assert firsts(add.map(ITEMS)) == FIRSTS
    assert flushing and daemon.settled()["totals"]["submitted"] == before + len(ITEMS)
