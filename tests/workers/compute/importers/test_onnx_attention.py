"""Attention and rotary embeddings in all their forms, against onnxruntime."""

import random

import numpy as np
import pytest

from tests.workers.compute.models import Builder, Core, assert_close, check, noise, run_onnxruntime
from trilane.runtime.errors import InvalidDataError, InvalidModelError, NotSupportedError

MICROSOFT = {"domain": "com.microsoft"}


class Fed(Builder):
    """Remembers the array of each input. The batch and the positions are dynamic axes."""

    def __init__(self, opset=23):
        super().__init__(opset)
        self.arrays = []

    def feed(self, array, *dynamic):
        shape = [None if axis in dynamic else size for axis, size in enumerate(array.shape)]
        self.arrays.append(array)
        return self.input(f"x{len(self.arrays)}", shape, array.dtype)

    def noise(self, *shape):
        dynamic = {3: (0, 1), 4: (0, 2), 5: (1, 3)}[len(shape)]
        return self.feed(noise(*shape, seed=len(self.arrays)), *dynamic)

    def check(self, outputs):
        return check(
            self.build(*([outputs] if isinstance(outputs, str) else outputs)), *self.arrays
        )


def flags(*shape):
    """A mask in which each row has some key."""
    mask = noise(*shape) > -0.5
    mask[..., 0] = True
    return mask


def angles(*shape):
    return np.cos(noise(*shape)), np.sin(noise(*shape))


def key_mask(b, pick, batch, length, total, starts=()):
    ends = np.int32([total, max(total - 2, 1), 1][:batch])
    forms = [ends, np.r_[ends, np.int32(starts)], np.int32(flags(batch, total))]
    mask = pick([None, *forms, np.int32(flags(batch, length, total))])
    return "" if mask is None else b.feed(mask, *range(mask.ndim))


@pytest.mark.parametrize("seed", range(24))
def test_attention(seed):
    pick, b = random.Random(seed).choice, Fed()
    batch, length, past, shared = pick([1, 2]), pick([1, 2, 9]), pick([0, 5]), pick([1, 2, 4])
    shapes = [(batch, heads, length, width) for heads, width in ((4, 8), (shared, 8), (shared, 12))]
    options = {"is_causal": pick([0, 1]), **pick([{}, {"scale": 0.1}, {"softcap": 1.5}])}
    if pick([True, False]):
        shapes = [(batch, length, heads * width) for _, heads, _, width in shapes]
        options |= {"q_num_heads": 4, "kv_num_heads": shared}
    operands = [b.noise(*shape) for shape in shapes]
    total = past + length
    mask = pick([None, flags(length, total), noise(batch, pick([1, 4]), length, total)])
    operands.append("" if mask is None else b.feed(mask))
    operands += [b.noise(batch, shared, past, width) for width in (8, 12) if past]
    core = b.check(b.Attention(*operands, outputs=3 if past else 1, **options))
    assert ("FusedAttention" in core.operators()) == ("softcap" not in options)


@pytest.mark.parametrize("seed", range(24))
def test_microsoft_attention(seed):
    pick, b = random.Random(seed).choice, Fed()
    batch, length, past = pick([1, 3]), pick([1, 7]), pick([0, 0, 4])
    sizes, total = [16, 16, 16 if past else pick([16, 24])], past + length
    options = {"num_heads": 2, "unidirectional": pick([0, 1]), "qkv_hidden_sizes": sizes}
    options |= pick([{}, {"scale": 0.1}, {"mask_filter_value": -3.0}])
    operands = [b.noise(batch, length, 10), noise(10, sum(sizes)) / 3, noise(sum(sizes))]
    operands.append(key_mask(b, pick, batch, length, total, [past // 2, 0, 0][:batch]))
    if past:
        operands.append(b.noise(2, batch, 2, past, 8))
    elif pick([True, False]):
        operands += ["", b.noise(pick([1, batch]), 2, length, total)]
    core = b.check(b.Attention(*operands, outputs=1 + bool(past), **options, **MICROSOFT))
    assert "FusedAttention" in core.operators()


@pytest.mark.parametrize("seed", range(24))
def test_multi_head_attention(seed):
    pick, b = random.Random(seed).choice, Fed()
    batch, length, form = pick([1, 3]), pick([1, 7]), pick(["self", "past", "cross", "by head"])
    keys, past = (length, 4 * (form == "past")) if form in ("self", "past") else (5, 0)
    shape = (batch, 2, keys, 8) if form == "by head" else (batch, keys, 16)
    operands = [b.noise(batch, length, 16), b.noise(*shape), b.noise(*shape), pick(["", noise(48)])]
    operands.append(key_mask(b, pick, batch, length, past + keys))
    operands.append(b.noise(1, 2, length, past + keys) if pick([True, False]) else "")
    operands += [b.noise(batch, 2, past, 8) for _ in "kv" if past]
    options = {"num_heads": 2, "unidirectional": pick([0, int(keys == length)]), **MICROSOFT}
    b.check(b.MultiHeadAttention(*operands, outputs=3 if past else 1, **options))


def grouped(b, lengths, length, past, *extra, packed=False, **options):
    """A GroupQueryAttention after which the items have these lengths."""
    batch = len(lengths)
    widths = [128] if packed else [64, 32, 32]
    operands = [*(b.noise(batch, length, width) for width in widths), "", ""][:3]
    operands += ["" if past is None else b.noise(batch, 2, past, 16) for _ in "kv"]
    operands += [b.feed(np.int32(lengths) - 1, 0), b.feed(np.array(max(lengths), np.int32))]
    options |= {"num_heads": 4, "kv_num_heads": 2, **MICROSOFT}
    return b.GroupQueryAttention(*operands, *extra, outputs=3, **options)


@pytest.mark.parametrize("seed", range(32))
def test_group_query_attention(seed):
    pick, b = random.Random(seed).choice, Fed()
    prompts, steps = (
        [([6, 6], 6, 0), ([6], 6, 9), ([6], 6, None)],
        [([8, 5], 1, 7), ([4], 1, 9), ([9], 3, 6)],
    )
    lengths, length, past = pick(prompts + steps)
    options = pick([{}, {"local_window_size": 3}, {"softcap": 1.5}, {"smooth_softmax": 1}])
    options |= {"do_rotary": pick([0, 1]), "rotary_interleaved": pick([0, 1])}
    extra = list(angles(12, 8)) if options["do_rotary"] else ["", ""]
    places = np.arange(len(lengths) * length).reshape(-1, length)[:, ::-1].copy()
    extra.append(pick(["", places]) if options["do_rotary"] else "")
    extra += [pick(["", noise(1, 4, length, max(lengths))]), pick(["", "", noise(4)])]
    b.check(grouped(b, lengths, length, past, *extra, packed=pick([True, False]), **options))


def test_a_padded_prompt_attends_only_to_its_own_tokens():
    b = Fed()
    model = b.build(*grouped(b, [6, 4], 6, 0, *angles(12, 8), do_rotary=1))
    ours, theirs = Core(model).run(*b.arrays), run_onnxruntime(model, *b.arrays)
    assert_close([y[0] for y in ours], [y[0] for y in theirs])
    assert_close([y[1, ..., :4, :] for y in ours], [y[1, ..., :4, :] for y in theirs])


def test_a_length_beyond_the_cache_is_refused():
    b = Fed()
    model = b.build(*grouped(b, [9], 1, 4))
    with pytest.raises(InvalidDataError, match="after 8, in a cache of 4"):
        Core(model).run(*b.arrays)


@pytest.mark.parametrize("domain", ["", "com.microsoft"])
@pytest.mark.parametrize("seed", range(12))
def test_rotary_embedding(domain, seed):
    pick, b = random.Random(seed).choice, Fed()
    features, places = pick([0, 4, 8]), b.feed(np.int64([[3, 4, 5], [9, 0, 1]]), 0, 1)
    x, tables = b.noise(*pick([(2, 3, 32), (2, 4, 3, 8)])), angles(10, features // 2 or 4)
    options = {"interleaved": pick([0, 1]), "rotary_embedding_dim": features, "domain": domain}
    options["num_heads"] = 4 if features or not domain else pick([0, 4])
    if domain:
        operands = pick([places, np.int64([6])]), *tables
    else:
        operands = pick([(*tables, places), angles(2, 3, features // 2 or 4)])
    b.check(b.RotaryEmbedding(x, *operands, **options))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_heads": "two"}, NotSupportedError, "num_heads"),
        ({"num_heads": 0}, InvalidModelError, "into 0 heads"),
        ({"num_heads": 3}, InvalidModelError, "into 3 heads"),
        ({"num_heads": 2, "qkv_hidden_sizes": [8, 8, 4]}, InvalidModelError, "24 columns"),
        ({"num_heads": 2, "do_rotary": 1}, NotSupportedError, "do_rotary"),
    ],
)
def test_bad_attributes_are_named(options, error, message):
    b = Fed()
    model = b.build(b.Attention(b.noise(1, 3, 8), noise(8, 24), noise(24), **options, **MICROSOFT))
    with pytest.raises(error, match=message):
        Core(model)
