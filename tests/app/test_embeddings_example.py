"""examples/embeddings.py, through a gateway and the ``openai`` package."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import trilane
from tests.support import models
from tests.support.gateway import gateway, openai_client
from tests.support.real_models import minilm, onnxruntime_session
from tests.support.waiting import PATIENCE_S, until

pytestmark = [pytest.mark.daemon, pytest.mark.download]

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "embeddings.py"
PROSE = (
    "The plumber comes every October to check the heating. Knead the dough for ten minutes, then "
    "leave it to rise. Our train leaves at six from the second platform. "
)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """A client of the example's daemon."""
    with tempfile.TemporaryDirectory(prefix="tl-", dir="/tmp") as address:
        command = [sys.executable, EXAMPLE, f"--address={address}", "--cores=1", "--no-low-yields"]
        elsewhere = tmp_path_factory.mktemp("elsewhere")
        with subprocess.Popen(command, cwd=elsewhere, stdout=subprocess.PIPE, text=True) as daemon:
            try:
                assert "ready" in daemon.stdout.readline()
                with trilane.connect(address) as client:
                    yield client
                daemon.terminate()
                assert daemon.wait(PATIENCE_S) == 0
            finally:
                daemon.kill()


@pytest.fixture(scope="module")
def embed(client):
    with gateway(client.address, timeout_ms=600_000) as process, openai_client(process) as remote:

        def embed(texts, priority="mid"):
            headers = {"Trilane-Priority": priority}
            answer = remote.embeddings.create(model="minilm", input=texts, extra_headers=headers)
            return np.array([item.embedding for item in answer.data])

        yield embed


def test_the_similarities_are_those_that_the_models_authors_publish(embed):
    """The texts and the figures are those of the quickstart of Sentence Transformers."""
    vectors = embed(
        ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
    )
    published = [[1, 0.6660, 0.1046], [0.6660, 1, 0.1411], [0.1046, 0.1411, 1]]
    np.testing.assert_allclose(vectors @ vectors.T, published, atol=1e-4)


def test_each_of_many_texts_gets_what_onnxruntime_gives_for_it_alone(embed):
    texts = [PROSE[: 1 + 37 * i % len(PROSE)] for i in range(35)]
    texts[3:3] = " ", "Grüße, 世界 😀\0", PROSE * 10, PROSE * 10_000
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.truncation = tokenizer.padding = None
    tokenizer, engine = tokenizer.compile(), onnxruntime_session(minilm())
    for text, vector in zip(texts, embed(texts), strict=True):
        *start, last = tokenizer.encode_batch([text])[0].ids
        ids = np.int64([[*start[:255], last]])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = engine.run(None, inputs)[0][0].mean(axis=0)
        np.testing.assert_allclose(vector, mean / np.linalg.norm(mean), atol=1e-5)


def test_queued_texts_are_joined_and_get_the_vectors_that_they_get_alone(client, embed):
    def count_batched():
        return sum(row.get("batched", 0) for row in client.stats()["usage"])

    requests = [["boiler"], [PROSE * 10, " "], ["Grüße, 世界 😀"], [PROSE[:40], PROSE, "a"]]
    alone = [np.concatenate([embed(text) for text in texts]) for texts in requests]
    before = count_batched()
    with client.load(models.work(), device="core") as work, ThreadPoolExecutor(4) as threads:
        blocker = work.submit(*models.ENDLESS, priority="high", timeout_ms=None)
        try:
            until(blocker.running)
            joined = threads.map(embed, requests)
            until(lambda: client.stats()["queues"]["mid"] == len(requests))
        finally:
            blocker.cancel()
        for vectors, expected in zip(joined, alone, strict=True):
            np.testing.assert_allclose(vectors, expected, atol=1e-6)
    assert count_batched() == before + len(requests)


def test_a_query_passes_the_largest_batch_and_a_reload_disturbs_neither(client, embed):
    def is_indexing():
        workers = client.stats()["workers"]
        return any((w["priority"], w["state"]) == ("low", "running") for w in workers)

    texts, alone = [f"note {i % 64}" for i in range(2048)], embed("note 7", "high")
    embed("note 7", "low")
    before = client.stats()["totals"]["preemptions"]
    with ThreadPoolExecutor(1) as background:
        indexing = background.submit(embed, texts, "low")
        until(lambda: indexing.done() or is_indexing())
        np.testing.assert_allclose(embed("note 7", "high"), alone, atol=1e-6)
        assert client.stats()["totals"]["preemptions"] > before
        assert "minilm-network" in client.reload()["unchanged"]
        np.testing.assert_allclose(embed("note 7", "high"), alone, atol=1e-6)
        np.testing.assert_allclose(indexing.result()[7::64], alone.repeat(32, axis=0), atol=1e-5)
