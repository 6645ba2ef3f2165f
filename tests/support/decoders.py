"""Small language models with random weights, whose caches come in the forms that exporters give."""

import numpy as np
from onnx import helper

from tests.workers.compute.models import Builder, noise

VOCABULARY, DEPTH = 48, 16
STYLES = "joined", "stacked", "grouped", "branching", "halved", "staged"
"""Keys and values that are concatenated; that are one tensor, as in GPT-2; that go through
GroupQueryAttention; that are joined in an ``If``; that are float16; and a model of several stages.
"""


def decoder(style="joined", layers=3, heads=4):
    """Takes ``input_ids`` and ``attention_mask``, and gives ``logits``, besides its cache."""
    b, width, presents = Builder(18), heads * DEPTH, []
    ids, mask = (b.input(name, (1, name), np.int64) for name in ("input_ids", "attention_mask"))
    total = b.Gather(b.Shape(mask), 1)
    places = b.Range(0, total, 1)
    own = b.Slice(places, b.Neg(b.Shape(ids, start=1)), [2**62])
    hidden = b.Where(b.Greater(places, b.Unsqueeze(own, [1])), -1e9, 0.0)
    angles = b.Mul(b.Unsqueeze(b.Cast(own, to=1), [1]), noise(width))
    x = b.Add(b.Gather(noise(VOCABULARY, width), ids), b.Sin(angles))

    def project(x, seed, columns=width):
        return b.MatMul(x, noise(width, columns, seed=seed) / np.float32(width**0.5))

    def by_head(x):
        return b.Transpose(b.Reshape(x, [1, -1, heads, DEPTH]), perm=[0, 2, 1, 3])

    def past(name, *shape):
        dtype = np.float16 if style == "halved" else np.float32
        return b.input(f"past_key_values.{name}", (*shape, "past", DEPTH), dtype)

    def joined(old, new):
        if style == "halved":
            new = b.Cast(new, to=10)
        if style != "branching":
            return b.Concat(old, new, axis=2)
        has_past = b.Greater(b.Size(old), 0)
        return b.branches(has_past, lambda b: b.Concat(old, new, axis=2), lambda b: new)

    for layer in range(layers):
        names = [f"{layer}.key", f"{layer}.value"]
        normal = b.LayerNormalization(x, np.ones(width, np.float32))
        if style == "grouped":
            q, k, v = (project(normal, 4 * layer + i, width // min(i + 1, 2)) for i in range(3))
            ends = b.Cast(b.Sub(b.ReduceSum(mask, [1], keepdims=0), 1), to=6), b.Cast(total, to=6)
            counts = {"num_heads": heads, "kv_num_heads": heads // 2, "domain": "com.microsoft"}
            old = (past(name, 1, heads // 2) for name in names)
            y, *cache = b.GroupQueryAttention(q, k, v, *old, *ends, outputs=3, **counts)
        else:
            q, k, v = (by_head(project(normal, 4 * layer + i)) for i in range(3))
            if style == "stacked":
                names, both = [layer], past(layer, 2, 1, heads)
                k, v = (joined(b.Gather(both, i), new) for i, new in enumerate((k, v)))
                cache = [b.Concat(b.Unsqueeze(k, [0]), b.Unsqueeze(v, [0]), axis=0)]
            else:
                cache = list(map(joined, (past(name, 1, heads) for name in names), (k, v)))
                k, v = (b.Cast(part, to=1) for part in cache)
            scores = b.Div(b.MatMul(q, b.Transpose(k, perm=[0, 1, 3, 2])), DEPTH**0.5)
            y = b.Transpose(b.MatMul(b.Softmax(b.Add(scores, hidden)), v), perm=[0, 2, 1, 3])
            # The mask is all ones, but only a run can tell.
            batch = b.ReduceMax(mask, [1], keepdims=0) if style == "staged" else [1]
            y = b.Reshape(y, b.Concat(batch, [-1, width], axis=0))
        x = b.Add(x, project(y, 4 * layer + 3))
        presents += zip((f"present.{name}" for name in names), cache, strict=True)
    outputs = dict([("logits", project(x, 99, VOCABULARY)), *presents])
    b.nodes += [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
    return b.build(*outputs)


def empty_cache(specs):
    """The arrays with which a text starts, given the specs of the cache's inputs."""
    return [np.zeros([size or 0 for size in spec.shape], spec.dtype) for spec in specs]


def tokens(ids, past):
    """The inputs other than the cache, for these tokens after so many others."""
    return [np.int64([ids]), np.ones((1, past + len(ids)), np.int64)]
