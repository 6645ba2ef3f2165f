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
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import minilm

import trilane

QUERIES = [
    "how do I catch an error?",
    "leave a loop early",
    "format a number with two decimals",
    "what happens when an object is no longer used?",
]


class Index:
    def __init__(self, client: trilane.Client) -> None:
        self._embedder = minilm.Embedder(minilm.fetch(minilm.TOKENIZER))
        self._model = client.load(minilm.fetch(minilm.NETWORK), device="core", warm=["low", "high"])
        self.entries: list[tuple[Sequence[str], minilm.Vectors]] = []

    def __len__(self) -> int:
        return sum(len(texts) for texts, _ in self.entries)

    def add(self, paragraphs: Sequence[str]) -> None:
        in_background = partial(self._model.map, priority="low")
        for places, vectors in self._embedder.in_batches(paragraphs, in_background):
            self.entries.append(([paragraphs[i] for i in places], vectors))

    def search(self, query: str) -> tuple[str, trilane.Result]:
        tokens = self._embedder.tokenize([query])
        result = self._model.run(tokens, priority="high")
        wanted = minilm.pool(result[0], tokens)[0]
        scored = (zip(vectors @ wanted, texts, strict=True) for texts, vectors in self.entries[:])
        return max(itertools.chain(*scored), default=(0, "(nothing is indexed yet)"))[1], result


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
