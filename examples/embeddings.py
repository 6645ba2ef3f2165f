"""A daemon in which MiniLM is installed with its tokenizer, for OpenAI's embeddings API.

    pip install ".[examples,gateway]"
    python examples/embeddings.py &       # It takes the flags of `trilane serve`.
    trilane gateway --timeout-ms 600000

The model `minilm` is a Python function, which splits texts into tokens and calls the network on
the compute core. Those calls have the priority of the request. docs/embeddings.md has the client.
Each text is embedded by itself, so the daemon may join the texts of queued requests.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

import minilm
import numpy as np
from numpy.typing import NDArray

from trilane import TensorSpec, backend


def make() -> backend.Function:
    """Make the model. Workers call this too, so it must not wait for a download."""
    embedder = minilm.Embedder(minilm.fetch(minilm.TOKENIZER, offline=True))
    network = backend.model("minilm-network")

    def embed(texts: NDArray[np.object_]) -> minilm.Vectors:
        backend.checkpoint()  # A caller who gives up then costs no worker.
        vectors = np.empty((len(texts), minilm.WIDTH), np.float32)
        for places, batch in embedder.in_batches(texts.tolist(), network.map):
            vectors[places] = batch
        return vectors

    output = TensorSpec("vectors", [None, minilm.WIDTH], "float32")
    return backend.Function(embed, [TensorSpec("texts", [None], str)], [output])


def main() -> None:
    minilm.fetch(minilm.TOKENIZER)
    flags = [
        f"--import-path={Path(__file__).resolve().parent}",
        f"--model=minilm-network={minilm.fetch(minilm.NETWORK)}",
        f'--model=minilm={{source="embeddings:make", max_batch={minilm.BATCH}}}',
    ]
    os.execv(sys.executable, [sys.executable, "-m", "trilane", "serve", *flags, *sys.argv[1:]])


if __name__ == "__main__":
    main()
