"""OpenAI's embeddings API, through the real ``openai`` package."""

import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.clients.gateway.test_gateway import ask
from tests.support import devices, embedding_models
from tests.support.embedding_models import ENDLESS_TEXT, vector_of
from tests.support.gateway import gateway, openai_client
from tests.support.waiting import PATIENCE_S, until

OURS = "rows", "column", "crooked", "table", "whole_numbers"
SETTINGS = devices.installing("add", "echo")
SETTINGS["model"] += embedding_models.installed(*OURS)
TEXTS = ["one", 'a "quoted"\nline', "Grüße, 世界 😀", " ", "\0"]
PATIENT = {"timeout_ms": PATIENCE_S * 1000}


@pytest.fixture(scope="module")
def process(shared_daemon):
    with gateway(shared_daemon.address, max_body_mb=1, **PATIENT) as process:
        yield process


@pytest.fixture
def remote(process, daemon):
    with openai_client(process) as remote:
        yield remote


def assert_embeds(answer, texts):
    assert [item.index for item in answer.data] == list(range(len(texts)))
    assert [item.embedding for item in answer.data] == [vector_of(x).tolist() for x in texts]


def runs_at(daemon, priority):
    workers = daemon.stats()["workers"]
    return any((w["priority"], w["state"]) == (priority, "running") for w in workers)


@pytest.mark.parametrize("model", ["rows", "column"])
@pytest.mark.parametrize(
    "options",
    [{}, {"encoding_format": "float"}, {"encoding_format": None}, {"dimensions": 3, "user": "me"}],
)
def test_each_text_gets_its_vector(remote, model, options):
    assert_embeds(remote.embeddings.create(model=model, input=TEXTS, **options), TEXTS)
    assert_embeds(remote.embeddings.create(model=model, input="alone", **options), ["alone"])


def test_the_answer_has_every_field_of_the_packages_own_schema(remote):
    raw = remote.embeddings.with_raw_response.create(
        model="rows", input="a", encoding_format="float"
    )
    answer = openai.types.CreateEmbeddingResponse.model_validate_json(raw.text, strict=True)
    assert answer.model == "rows" and answer.usage.total_tokens == 0


@pytest.mark.parametrize("model", ["rows", "column"])
def test_base64_is_of_little_endian_singles(remote, model):
    (item,) = remote.embeddings.create(model=model, input="abcd", encoding_format="base64").data
    assert base64.b64decode(item.embedding) == vector_of("abcd").astype("<f4").tobytes()


def test_the_most_texts_that_a_request_may_have(remote):
    texts = [f"text {i}" * 20 for i in range(2048)]
    assert_embeds(remote.embeddings.create(model="rows", input=texts), texts)


def test_models_are_listed_and_described(remote):
    assert [model.id for model in remote.models.list()] == sorted([*OURS, "add", "echo"])
    raw = remote.models.with_raw_response.retrieve("rows")
    assert openai.types.Model.model_validate_json(raw.text, strict=True).id == "rows"
    with pytest.raises(openai.NotFoundError, match="some/other"):
        remote.models.retrieve("some/other")


@pytest.mark.parametrize(
    ("changes", "status", "reason"),
    [
        ({"input": [1, 2]}, 400, "check_embedding_ctx_length=False"),
        ({"input": [[1, 2], [3]]}, 400, "has tokens"),
        ({"input": []}, 400, "1 to 2,048 texts, got 0"),
        ({"input": ["a"] * 2049}, 400, "got 2,049"),
        ({"input": ""}, 400, "text 0 of input is empty"),
        ({"input": ["a", ""]}, 400, "text 1 of input is empty"),
        ({"input": ["a", None]}, 400, "$.input[1]"),
        ({"encoding_format": "hex"}, 400, "$.encoding_format"),
        ({"dimensions": 2}, 400, "gives 3 dimensions, and was asked for 2"),
        ({"dimensions": 4, "model": "column"}, 400, "gives 3 dimensions"),
        ({"extra_body": {"normalize": True}}, 400, "unknown field `normalize`"),
        ({"extra_headers": {"Trilane-Priority": "urgent"}}, 400, "urgent"),
        ({"model": "add"}, 400, "takes 'x' (float32, (4,))"),
        ({"model": "echo"}, 400, "no declared tensors"),
        ({"model": "table"}, 400, "(str, (None, 2))"),
        ({"model": "whole_numbers"}, 400, "gives 'vectors' (int64"),
        ({"model": "text-embedding-3-small"}, 404, "text-embedding-3-small"),
        ({"input": "a" * 2**20}, 413, ""),
        ({"model": "crooked", "input": ["1", "2"]}, 500, "not one vector for each"),
        ({"model": "crooked", "input": "nan"}, 500, "not finite"),
        ({"model": "crooked", "input": "no number"}, 400, "it takes numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_has_its_status_and_reason_in_openais_form(remote, changes, status, reason):
    with pytest.raises(openai.APIStatusError) as caught:
        remote.embeddings.create(**{"model": "rows", "input": "a"} | changes)
    error = openai.types.ErrorObject.model_validate(caught.value.body, strict=True)
    assert caught.value.status_code == status and error.message and reason in error.message
    assert error.type == ("server_error" if status == 500 else "invalid_request_error")
    assert error.code == ("model_not_found" if status == 404 else None)
    assert_embeds(remote.embeddings.create(model="rows", input="a"), "a")


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"input": "a"}',
        b'{"model": "rows", "input": "\xff"}',
        b"[" * 100_000,
        rb'{"model": "rows", "input": "\ud800"}',
    ],
    ids=["empty", "list", "no model", "not UTF-8", "deep", "surrogate"],
)
def test_a_body_that_the_package_would_not_send(process, body):
    status, answer = ask(process, "/v1/embeddings", body)
    assert status == 400 and "malformed" in answer["error"]["message"]


def test_a_route_that_is_not_served_says_so_in_openais_form(remote):
    with pytest.raises(openai.NotFoundError) as caught:
        remote.chat.completions.create(model="rows", messages=[])
    assert caught.value.type == "invalid_request_error"


async def test_many_asynchronous_calls_each_get_their_own_answer(process, daemon):
    batches = [["x" * (i + 1), chr(65 + i)] for i in range(40)]
    async with openai_client(process, "AsyncOpenAI") as remote:
        calls = (remote.embeddings.create(model="rows", input=texts) for texts in batches)
        for answer, texts in zip(await asyncio.gather(*calls), batches, strict=True):
            assert_embeds(answer, texts)
        with pytest.raises(openai.BadRequestError, match="is empty"):
            await remote.embeddings.create(model="rows", input="")


@pytest.mark.parametrize("how", ["header", "second gateway"])
async def test_a_query_passes_indexing_which_ends_when_its_caller_gives_up(process, daemon, how):
    def at(priority):
        return {"default_headers": {"Trilane-Priority": priority}} if how == "header" else {}

    with gateway(daemon.address, max_priority="low", **PATIENT) as second:
        async with (
            openai_client(process if at("low") else second, "AsyncOpenAI", **at("low")) as indexer,
            openai_client(process, "AsyncOpenAI", **at("high")) as searcher,
        ):
            indexing = asyncio.create_task(
                indexer.embeddings.create(model="rows", input=ENDLESS_TEXT)
            )
            await asyncio.to_thread(until, lambda: runs_at(daemon, "low"))
            before = daemon.stats()["totals"]
            assert_embeds(await searcher.embeddings.create(model="rows", input="q"), "q")
            assert daemon.stats()["totals"]["preemptions"] > before["preemptions"]
            assert not indexing.done()
            indexing.cancel()
            await asyncio.wait([indexing])
        assert daemon.settled()["totals"]["cancelled"] == before["cancelled"] + 1


def test_the_api_key_is_the_token_and_the_gateways_limits_hold(daemon):
    with (
        gateway(daemon.address, token="sesame", max_priority="mid", **PATIENT) as process,
        openai_client(process, api_key="sesame") as remote,
    ):
        assert_embeds(remote.embeddings.create(model="rows", input="a"), "a")
        stranger = remote.with_options(api_key="wrong")
        for call in stranger.models.list, lambda: stranger.embeddings.create(model="x", input="a"):
            with pytest.raises(openai.AuthenticationError) as caught:
                call()
            assert caught.value.code == "invalid_api_key"
        high = {"Trilane-Priority": "high"}
        with pytest.raises(openai.PermissionDeniedError, match="MID"):
            remote.embeddings.create(model="rows", input="a", extra_headers=high)


def test_a_timeout(daemon):
    with (
        gateway(daemon.address, timeout_ms=50) as process,
        openai_client(process) as remote,
        pytest.raises(openai.InternalServerError, match=r"503.*50 ms"),
    ):
        remote.embeddings.create(model="rows", input=ENDLESS_TEXT)


def test_a_daemon_that_dies_and_comes_back(serve):
    daemon = serve(**SETTINGS | {"model": embedding_models.installed("rows")})
    with (
        gateway(daemon.address, **PATIENT) as process,
        openai_client(process) as remote,
        ThreadPoolExecutor(1) as thread,
    ):
        open_call = thread.submit(remote.embeddings.create, model="rows", input=ENDLESS_TEXT)
        until(lambda: runs_at(daemon, "mid"))
        daemon.kill()
        assert open_call.exception().status_code == 503
        with pytest.raises(openai.InternalServerError, match=r"503.*no daemon"):
            remote.embeddings.create(model="rows", input="a")
        daemon.start()
        assert_embeds(remote.embeddings.create(model="rows", input="a"), "a")
