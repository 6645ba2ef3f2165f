"""Semantic search that answers at once while it is still indexing.

    pip install ".[examples]"
    python examples/search.py                       # indexes Python's language reference
    python examples/search.py notes/*.txt --query "when is the boiler serviced?"

One MiniLM, downloaded from the Hugging Face hub, does both jobs: paragraphs are embedded at LOW on
every core, and each query suspends some of that work at HIGH.
"""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer, Truncation

import trilane

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH = 16
MAX_TOKENS = 256
QUERIES = [
    "how do I catch an error?",
    "leave a loop early",
    "format a number with two decimals",
    "what happens when an object is no longer used?",
]

Vectors = NDArray[np.float32]
Tokens = dict[str, NDArray[np.int64]]


class Index:
    def __init__(self, client: trilane.Client) -> None:
        tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        tokenizer.truncation, tokenizer.padding = Truncation(max_length=MAX_TOKENS), Padding()
        self._tokenizer = tokenizer.compile()
        path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
        self._model = client.load(path, device="core", warm=["low", "high"])
        self.entries: list[tuple[Sequence[str], Vectors]] = []

    def __len__(self) -> int:
        return sum(len(texts) for texts, _ in self.entries)

    def add(self, paragraphs: Sequence[str]) -> None:
        by_length = sorted(paragraphs, key=len, reverse=True)  # so that batches need little padding
        batches = [by_length[i : i + BATCH] for i in range(0, len(by_length), BATCH)]
        to_run, to_pool = itertools.tee(map(self._tokenize, batches))
        results = self._model.map(to_run, priority="low")
        for texts, result, tokens in zip(batches, results, to_pool, strict=True):
            self.entries.append((texts, pool(result[0], tokens)))

    def search(self, query: str) -> tuple[str, trilane.Result]:
        tokens = self._tokenize([query])
        result = self._model.run(tokens, priority="high")
        wanted = pool(result[0], tokens)[0]
        scored = (zip(vectors @ wanted, texts, strict=True) for texts, vectors in self.entries[:])
        return max(itertools.chain(*scored), default=(0, "(nothing is indexed yet)"))[1], result

    def _tokenize(self, texts: Sequence[str]) -> Tokens:
        encodings = self._tokenizer.encode_batch(list(texts))
        return {
            "input_ids": np.array([encoding.ids for encoding in encodings]),
            "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
            "token_type_ids": np.array([encoding.type_ids for encoding in encodings]),
        }


def pool(states: Vectors, tokens: Tokens) -> Vectors:
    """One unit vector for each text: the direction of the mean of its tokens."""
    sums: Vectors = np.einsum("btd,bt->bd", states, tokens["attention_mask"].astype(np.float32))
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def read_paragraphs(files: Sequence[Path]) -> list[str]:
    texts = [file.read_text(encoding="utf-8-sig", errors="replace") for file in files]
    blocks = (block for text in texts or topics.values() for block in text.split("\n\n"))
    paragraphs = dict.fromkeys(" ".join(block.split()) for block in blocks)
    return [paragraph for paragraph in paragraphs if len(paragraph) >= (1 if files else 80)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer queries while indexing text.")
    parser.add_argument("files", nargs="*", type=Path, help="text files; blank lines part them")
    parser.add_argument("--query", action="append", help="may be given several times")
    arguments = parser.parse_args()
    try:
        paragraphs = read_paragraphs(arguments.files)
    except OSError as error:
        parser.error(str(error))
    queries = arguments.query or QUERIES

    with ThreadPoolExecutor(1) as background, trilane.embedded(name="search") as client:
        index = Index(client)
        indexing = background.submit(index.add, paragraphs)
        for query in itertools.cycle(queries):
            time.sleep(0.5)
            if indexing.done():
                break
            _, result = index.search(query)
            print(f"{len(index):5}/{len(paragraphs)} indexed {result.total_ms:6.1f} ms  {query}")
        indexing.result()
        suspensions = client.stats()["totals"]["preemptions"]
        print(f"\nIndexed {len(index)} paragraphs, giving way to a query {suspensions} times.")
        for query in queries:
            answer, result = index.search(query)
            print(f"\n{query} ({result.total_ms:.1f} ms)\n    {answer[:200]}")


if __name__ == "__main__":
    main()
