"""Clause 7: limits refuse at once, by name, and never keep a higher level out."""

import numpy as np
import pytest

import trilane
from tests.support import models
from tests.support.models import QUICK, X
from tests.support.waiting import until
from trilane import RequestStatus as Status
from trilane import ResourceExhaustedError

MIB = 2**20


@pytest.mark.parametrize("spaced", [False, True])
def test_of_ten_sent_exactly_the_limit_is_accepted_and_a_high_still_gets_in(serve, spaced):
    daemon = serve(max_client_requests=4)
    work = daemon.connect().load(models.work(), device="core", timeout_ms=None)
    jobs = [daemon.start_endless(work)]
    for _ in range(9):
        jobs.append(work.submit(*QUICK))
        if spaced:
            until(lambda: daemon.stats()["totals"]["submitted"] == len(jobs))
    for job in jobs[4:]:
        with pytest.raises(ResourceExhaustedError, match=r"4 MID requests.*max_client_requests"):
            job.result()
        assert job.status is Status.REJECTED
    assert work.run(*QUICK, priority="high")[0].shape == (4,)
    assert not any(job.done() for job in jobs[:4])
    jobs[0].cancel()
    assert [job.result()[0].shape for job in jobs[1:4]] == [(4,)] * 3


def test_the_total_limit_spans_clients_and_the_stats_name_the_flooder(serve):
    daemon = serve(max_requests=3)
    flooder, other = (
        daemon.connect(name=name).load(models.work(), device="core", timeout_ms=None)
        for name in ("flooder", "other")
    )
    flood = [daemon.start_endless(flooder), *(flooder.submit(*QUICK) for _ in range(7))]
    flood[-1].exception()
    with pytest.raises(ResourceExhaustedError, match=r"the daemon has 3 MID.*max_requests"):
        other.run(*QUICK)
    other.run(*QUICK, priority="high")
    usage = {(row["name"], row["priority"]): row for row in daemon.stats()["usage"]}
    assert usage["flooder", "mid"]["rejected"] == 5
    assert usage["other", "high"]["preemptions_caused"] == 1


def test_a_buffer_over_the_limit_is_refused_with_the_sizes(serve):
    client = serve(max_client_memory_mb=8).connect()
    first = client.buffer(6 * MIB, np.uint8)
    with pytest.raises(ResourceExhaustedError, match=r"3.0 MiB.*6.0 MiB.*max_client_memory_mb.*8"):
        client.buffer(3 * MIB, np.uint8)
    first.close()
    whole = client.buffer(8 * MIB, np.uint8)
    whole.array[:] = 1
    assert until(lambda: client.stats()["apps"][0]["allocated_bytes"] == 14 * MIB)


def test_a_buffer_larger_than_the_machine_is_refused(serve):
    client = serve(max_client_memory_mb=2**31).connect()
    with pytest.raises(ResourceExhaustedError, match="the machine has"):
        client.buffer(2**50, np.uint8)


def test_a_low_flood_does_not_use_up_the_memory_that_the_same_clients_high_needs(serve):
    daemon = serve(max_client_memory_mb=16)
    client = daemon.connect()
    daemon.start_endless(client.load(models.work(), device="core"))
    add = client.load(models.add(shape=[MIB // 4]), device="core", timeout_ms=None)
    array = np.ones(MIB // 4, np.float32)
    floods = [[add.submit(array, priority=level) for _ in range(20)] for level in ("low", "mid")]
    for flood in floods:
        assert not flood[0].done() and flood[-1].status is Status.REJECTED
        assert "max_client_memory_mb" in str(flood[-1].exception())
    assert (add.run(array, priority="high")[0] == 2).all()


def test_outputs_over_the_limit_fail_their_request_only(serve):
    repeat = serve(max_client_memory_mb=1).connect().load(models.repeat(), device="core")
    with pytest.raises(ResourceExhaustedError, match=r"4.0 MiB.*max_client_memory_mb"):
        repeat.run([1.0], [1024, 1024], timeout_ms=None)
    assert repeat.run([1.0], [2, 3], timeout_ms=None)[0].tolist() == [[1, 1, 1]] * 2


def test_map_waits_out_overload_but_not_what_can_never_fit(serve):
    daemon = serve(max_client_requests=1, max_client_memory_mb=4)
    add = daemon.connect().load(models.add(shape=[None]), device="core")
    reused = np.empty(4, np.float32)

    def items():
        for i in range(60):
            reused[:] = i
            yield reused

    assert [r[0][0] for r in add.map(items(), max_in_flight=8)] == list(range(1, 61))
    assert daemon.stats()["totals"]["rejected"] > 0
    sizes = [MIB // 8] * 6 + [2 * MIB, 4]
    results = list(add.map((np.ones(n, np.float32) for n in sizes), return_exceptions=True))
    kinds = [trilane.Result] * 6 + [ResourceExhaustedError, trilane.Result]
    assert [type(result) for result in results] == kinds


def test_clients_models_and_buffers_are_limited(serve):
    daemon = serve(max_clients=1, max_client_models=1, max_client_buffers=2, max_model_mb=1)
    client = daemon.connect()
    with pytest.raises(ResourceExhaustedError, match="max_clients"):
        daemon.connect()
    with pytest.raises(ResourceExhaustedError, match=r"2.0 MiB.*max_model_mb"):
        client.load(bytes(2 * MIB))
    model = client.load(models.add(), device="core")
    with pytest.raises(ResourceExhaustedError, match="max_client_models"):
        client.load(models.add(2), device="core")
    for amount in range(20):  # the room is free as soon as close returns
        model.close()
        model = client.load(models.add(amount), device="core")
        assert model.submit(X).result()[0][0] == amount
    buffers = [client.buffer(1, np.uint8) for _ in range(2)]
    with pytest.raises(
        ResourceExhaustedError, match=f"{len(buffers)} segments.*max_client_buffers"
    ):
        client.buffer(1, np.uint8)
