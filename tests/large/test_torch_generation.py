"""A real PyTorch language model, as an installed generator."""

import itertools

import numpy as np
import torch
import transformers

from benchmarks.zoo.exporters import LANGUAGE_MODEL

SETTINGS = {"model": f"writer={__name__}:writer"}
PROMPT = np.array([[504, 3575, 282, 4649, 314]])


def _load():
    return transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)


def writer():
    model = _load().requires_grad_(False)

    def write(prompt):
        tokens, cache = torch.tensor(prompt), None
        while True:
            step = model(tokens, past_key_values=cache, use_cache=True)
            tokens, cache = step.logits[:, -1:].argmax(-1), step.past_key_values
            yield tokens.numpy()

    return write


def test_a_cancelled_generation_leaves_the_model_loaded(daemon, client):
    expected = _load().generate(torch.tensor(PROMPT), do_sample=False, max_new_tokens=5)[0, -5:]
    model, pids = client.model("writer", timeout_ms=None), set()
    for _ in range(3):
        with model.generate(PROMPT) as results:
            assert [r[0].item() for r in itertools.islice(results, 5)] == expected.tolist()
            pids |= {w["pid"] for w in daemon.stats()["workers"] if w["request"]}
    assert len(pids) == 1
