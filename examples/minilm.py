"""How all-MiniLM-L6-v2 turns texts into vectors, for search.py and embeddings.py."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer, Truncation

import trilane

NETWORK, TOKENIZER = "onnx/model.onnx", "tokenizer.json"
WIDTH = 384
BATCH = 16
MAX_TOKENS = 256
"""A longer text is embedded by its start, as the model's authors do."""

Vectors = NDArray[np.float32]
Tokens = dict[str, NDArray[np.int64]]


def fetch(name: str, *, offline: bool = False) -> str:
    """Return the path of one of the model's files, in the Hugging Face cache."""
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", name, local_files_only=offline)


class Embedder:
    """Does the work before and after the network."""

    def __init__(self, tokenizer_path: str) -> None:
        tokenizer = Tokenizer.from_file(tokenizer_path)
        tokenizer.truncation, tokenizer.padding = Truncation(max_length=MAX_TOKENS), Padding()
        self._tokenizer = tokenizer.compile()

    def tokenize(self, texts: Iterable[str]) -> Tokens:
        encodings = self._tokenizer.encode_batch(list(texts))
        return {
            "input_ids": np.array([encoding.ids for encoding in encodings]),
            "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
            "token_type_ids": np.array([encoding.type_ids for encoding in encodings]),
        }

    def in_batches(
        self, texts: Sequence[str], run_each: Callable[[Iterable[Tokens]], Iterable[trilane.Result]]
    ) -> Iterator[tuple[list[int], Vectors]]:
        """Yield each batch's places in ``texts``, and its vectors. ``run_each`` is a ``map``.

        A batch has texts of like length, so that it needs little padding.
        """
        by_length = sorted(range(len(texts)), key=lambda i: -len(texts[i]))
        batches = [by_length[i : i + BATCH] for i in range(0, len(texts), BATCH)]
        to_run, to_pool = itertools.tee(self.tokenize(texts[i] for i in its) for its in batches)
        for places, result, tokens in zip(batches, run_each(to_run), to_pool, strict=True):
            yield places, pool(result[0], tokens)


def pool(states: Vectors, tokens: Tokens) -> Vectors:
    """One unit vector for each text: the direction of the mean of its tokens."""
    sums: Vectors = np.einsum("btd,bt->bd", states, tokens["attention_mask"].astype(np.float32))
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)
