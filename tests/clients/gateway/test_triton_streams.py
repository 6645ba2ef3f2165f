"""Streaming inference over gRPC, through the real ``tritonclient``."""

import contextlib
import queue

import numpy as np
import pytest
import tritonclient.grpc.aio
from tritonclient.utils import InferenceServerException

from tests.clients.gateway.test_triton_grpc import PATIENT, client_of, priority_of, tensors
from tests.support import devices, pipelines
from tests.support.gateway import gateway
from tests.support.models import X
from tests.support.waiting import PATIENCE_S, until

SETTINGS = devices.installing("add")
SETTINGS["model"] += pipelines.installed("count", "paced", "words")


class Stream:
    def __init__(self, remote, **options):
        self.remote, self._received = remote, queue.SimpleQueue()
        remote.start_stream(lambda result, error: self._received.put(error or result), **options)

    def send(self, *arguments, **options):
        """If the stream has ended already, the reason is what is received next."""
        with contextlib.suppress(InferenceServerException):
            self.remote.async_stream_infer(*arguments, **options)

    def next(self):
        return self._received.get(timeout=PATIENCE_S)

    def finish(self):
        """Say that no more requests will come, and return all that is still to be received."""
        self.remote.stop_stream()
        return [self.next() for _ in range(self._received.qsize())]


@contextlib.contextmanager
def stream_to(process, **options):
    with client_of(process) as remote:
        try:
            yield Stream(remote, **options)
        finally:
            remote.stop_stream(cancel_requests=True)


@pytest.fixture(scope="module")
def process(shared_daemon):
    with gateway(shared_daemon.address, **PATIENT) as process:
        yield process


@pytest.fixture
def stream(process, daemon):
    with stream_to(process) as stream:
        yield stream


def sentence(text):
    return tensors(text=np.array([text.encode()], object))


def word_of(result):
    return result.as_numpy("word").item().decode()


def counting(limit, folder, size=1):
    folder = np.array([bytes(folder)], object)
    return tensors(input_0=np.array(limit), input_1=np.array(size), input_2=folder)


def pauses(*seconds):
    return tensors(input_0=np.float64(seconds))


def is_final(result):
    return result.get_response().parameters["triton_final_response"].bool_param


def test_each_yield_is_a_response_with_the_requests_id_and_priority(stream):
    stream.send("words", sentence("one at a time"), request_id="mine", priority=1)
    results = stream.finish()
    assert list(map(word_of, results)) == ["one", "at", "a", "time"]
    assert [result.as_numpy("length") for result in results] == [3, 2, 1, 4]
    assert {(result.get_response().id, priority_of(result)) for result in results} == {("mine", 1)}


@pytest.mark.parametrize("text", ["two words", ""])
def test_an_empty_final_response_comes_if_it_is_asked_for(stream, text):
    stream.send("words", sentence(text), request_id="mine", enable_empty_final_response=True)
    *results, last = stream.finish()
    assert list(map(word_of, results)) == text.split() and not any(map(is_final, results))
    assert is_final(last) and last.get_response().id == "mine" and not last.get_response().outputs


def test_a_model_that_does_not_yield_answers_each_request_once(stream):
    for i in range(200):
        stream.send("add", tensors(x=X + i), request_id=str(i))
    found = [(int(y.get_response().id), y.as_numpy("y")[0]) for y in stream.finish()]
    assert sorted(found) == [(i, i + 1) for i in range(200)]


def test_requests_without_ids_are_answered_in_order(stream):
    stream.send("paced", pauses(0.05, 0.01), priority=3)
    stream.send("paced", pauses(0), priority=1)
    assert [result.as_numpy("output_0") for result in stream.finish()] == [0.05, 0.01, 0]


def test_several_requests_keep_their_own_order(stream):
    texts = {name: [f"{name}{i}" for i in range(30)] for name in "abc"}
    for name, words in texts.items():
        stream.send("words", sentence(" ".join(words)), request_id=name)
    results = stream.finish()
    for name, words in texts.items():
        assert [word_of(y) for y in results if y.get_response().id == name] == words


def test_a_result_comes_before_its_request_ends_and_a_higher_request_passes_that(stream):
    stream.send("paced", pauses(0, 600), request_id="slow", priority=3)
    assert stream.next().as_numpy("output_0") == 0
    stream.send("add", tensors(x=X), request_id="urgent", priority=1)
    assert stream.next().as_numpy("y").tolist() == [1, 2, 3, 4]


def test_an_error_follows_the_results_before_it_and_the_stream_goes_on(stream, tmp_path):
    stream.send("count", counting(-2, tmp_path))
    assert [stream.next().as_numpy("output_0") for _ in range(2)] == [0, 1]
    assert "it has run out" in stream.next().message()
    for model, inputs, reason in ("nope", [], "nope"), ("add", tensors(x=X[:3]), "needs shape"):
        stream.send(model, inputs)
        assert reason in stream.next().message()
    stream.send("paced", pauses(600), timeout=50_000)
    assert "50 ms" in stream.next().message()
    stream.send("words", sentence("still here"))
    assert list(map(word_of, stream.finish())) == ["still", "here"]


def test_cancelling_closes_the_generator(stream, daemon, tmp_path):
    stream.send("count", counting(10**9, tmp_path))
    stream.next()
    stream.remote.stop_stream(cancel_requests=True)
    until((tmp_path / "closed").exists)
    daemon.settled()


def test_the_streams_deadline_ends_its_requests(process, daemon):
    with stream_to(process, stream_timeout=0.5) as stream:
        stream.send("paced", pauses(600), timeout=600_000_000)
        assert stream.finish()[-1].status() == "StatusCode.DEADLINE_EXCEEDED"
        daemon.settled()


async def test_a_slow_reader_holds_the_generator_back(process, daemon, tmp_path):
    async def requests():
        yield {"model_name": "count", "inputs": counting(200, tmp_path, size=2**17)}

    async def made_after_other_work():
        for _ in range(20):
            await remote.infer("add", tensors(x=X), priority=3)
        return (tmp_path / "made").stat().st_size

    async with client_of(process, tritonclient.grpc.aio) as remote:
        responses = remote.stream_infer(requests())
        first, _ = await anext(responses)
        made = 0
        while made < (made := await made_after_other_work()):
            assert made < 100
        rest = [result.as_numpy("output_0")[-1] async for result, _ in responses]
        assert [first.as_numpy("output_0")[-1], *rest] == list(range(200))


def test_the_token_and_the_highest_priority_hold_in_a_stream(daemon):
    with gateway(daemon.address, token="sesame", max_priority="low", **PATIENT) as process:
        with stream_to(process) as stream:
            stream.send("add", tensors(x=X))
            assert stream.next().status() == "StatusCode.UNAUTHENTICATED"
        with stream_to(process, headers={"authorization": "Bearer sesame"}) as stream:
            stream.send("add", tensors(x=X), priority=1)
            assert "LOW" in stream.next().message()
            stream.send("add", tensors(x=X))
            assert priority_of(stream.next()) == 3


def test_a_stream_outlives_the_daemon(serve):
    daemon = serve(**SETTINGS | {"model": pipelines.installed("paced")})
    with gateway(daemon.address, **PATIENT) as process, stream_to(process) as stream:
        stream.send("paced", pauses(0, 600))
        stream.next()
        daemon.kill()
        assert "daemon" in stream.next().message()
        daemon.start()
        stream.send("paced", pauses(0))
        assert [result.as_numpy("output_0") for result in stream.finish()] == [0]
