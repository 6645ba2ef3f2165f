"""Quantised and fused nodes whose operands and attributes are damaged give only our own errors."""

import random

import ml_dtypes
import numpy as np
import pytest

from tests.workers.compute.importers.test_onnx_quantised import MICROSOFT, affine, build, scales
from tests.workers.compute.models import Builder, Core, integers, noise, run_unoptimised
from trilane.runtime.errors import OperationFailedError, TrilaneError

SEEDS, COMPILED = 150, 5


def stored(*shape):
    return integers(np.uint8, *shape)


_AFFINE, _IDS = affine(np.uint8, 0.1), np.int32([[0, 1]])
_IMAGE = stored(1, 2, 3, 3), *_AFFINE
_BLOCKS = {"K": 20, "N": 3, "block_size": 16}
_LSTM = noise(2, 1, 3), stored(1, 3, 8), stored(1, 2, 8), noise(1, 16)
_TEXT, _PAST, _ANGLES = noise(1, 2, 16), noise(1, 2, 1, 8), noise(2, 5, 4)
NODES = {
    "MatMulNBits": (
        [noise(2, 20), stored(3, 2, 8), scales(3, 2), stored(3, 1), None, noise(3)],
        {**_BLOCKS, "bits": 4, "accuracy_level": 4},
    ),
    "MatMulNBits with groups": (
        [noise(2, 20), stored(3, 2, 8), scales(3, 2), noise(3, 2), np.zeros(20, np.int32)],
        _BLOCKS,
    ),
    "MatMulBnb4": ([noise(2, 20), stored(30), scales(4)], {**_BLOCKS, "quant_type": 1}),
    "GatherBlockQuantized": (
        [stored(3, 16), _IDS, scales(3, 2), stored(3, 1)],
        {"block_size": 16, "bits": 4, "gather_axis": 0, "quantize_axis": 1},
    ),
    "DynamicQuantizeMatMul": ([noise(2, 4), stored(4, 3), scales(3), stored(3), noise(3)], {}),
    "DynamicQuantizeLSTM": (
        [*_LSTM, *[None] * 4, scales(1), stored(1), scales(1, 8), stored(1, 8)],
        {"hidden_size": 2, "direction": "forward"},
    ),
    "QAttention": (
        [stored(1, 2, 4), stored(4, 12), noise(12), scales(), scales(12), _IDS, stored(), stored()],
        {"num_heads": 2},
    ),
    "QEmbedLayerNormalization": (
        [_IDS, _IDS, *[stored(2, 4)] * 3, stored(4), stored(4), _IDS, *scales(5), *stored(5)],
        {"epsilon": 0.1},
    ),
    "QGemm": ([stored(2, 4), *_AFFINE, stored(3, 4), *_AFFINE, None, *_AFFINE], {"transB": 1}),
    "QLinearAdd": ([*_IMAGE, *_IMAGE, *_AFFINE], {}),
    "QLinearSoftmax": ([*_IMAGE, *_AFFINE], {"opset": 13, "axis": 1}),
    "QLinearConcat": ([*_AFFINE, *_IMAGE, *_IMAGE], {"axis": 1}),
    "QLinearAveragePool": ([*_IMAGE, *_AFFINE], {"kernel_shape": [2, 2], "channels_last": 1}),
    "QLinearConv": ([*_IMAGE, *_IMAGE, *_AFFINE], {"group": 1, "channels_last": 0}),
    "QuantizeLinear": ([noise(2, 3), scales(3), np.zeros(3, ml_dtypes.int4)], {"axis": 1}),
    "Attention": (
        [_TEXT, noise(16, 24), noise(24), np.int32([3]), noise(2, 1, 2, 1, 4)],
        {"num_heads": 2, "unidirectional": 1, "qkv_hidden_sizes": [8, 8, 8], "scale": 0.5},
    ),
    "MultiHeadAttention": (
        [*[_TEXT] * 3, noise(48), np.int32([[1, 1, 0]]), noise(1, 2, 2, 3), _PAST, _PAST],
        {"num_heads": 2, "mask_filter_value": -9.0},
    ),
    "GroupQueryAttention": (
        [*[_TEXT] * 3, _PAST, _PAST, np.int32([2]), np.int32(3), *_ANGLES, _IDS, noise(1, 2, 2, 3)],
        {"num_heads": 2, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 2},
    ),
    "GroupQueryAttention packed": (
        [_TEXT, None, None, None, None, np.int32([1]), np.int32(2), *[None] * 4, noise(2)],
        {"num_heads": 2, "kv_num_heads": 1, "softcap": 2.0},
    ),
    "RotaryEmbedding": ([_TEXT, _IDS, *_ANGLES], {"num_heads": 0, "rotary_embedding_dim": 0}),
    "SkipLayerNormalization": ([_TEXT, _TEXT, *noise(3, 16)], {"epsilon": 0.1}),
    "EmbedLayerNormalization": ([_IDS, _IDS, *noise(3, 2, 4), *noise(2, 4), _IDS, _IDS], {}),
    "FusedMatMul": ([_TEXT, _TEXT], {"transB": 1, "transBatchA": 0, "alpha": 0.5}),
    "FusedGemm": (
        [noise(2, 3), noise(3, 4), noise(4)],
        {"activation": "Elu", "activation_alpha": 0.5},
    ),
    "FusedConv": (
        [noise(1, 2, 3, 3), noise(2, 2, 1, 1), noise(2), noise(1, 2, 3, 3)],
        {"activation": "Clip", "activation_params": [0.0, 1.0], "kernel_shape": [1, 1], "group": 1},
    ),
    "Attention standard": (
        [*[_TEXT] * 3, noise(2, 3), _PAST, _PAST],
        {"q_num_heads": 2, "kv_num_heads": 2, "is_causal": 1, "softcap": 0.0},
    ),
    "RotaryEmbedding standard": (
        [_TEXT, *_ANGLES, np.int64(_IDS)],
        {"num_heads": 2, "rotary_embedding_dim": 8},
    ),
}


def damage(chance, operands, attributes):
    place = chance.randrange(len(operands))
    x = np.asarray(stored() if operands[place] is None else operands[place])
    if attributes and chance.random() < 0.3:
        values = [None, 0, -1, 1, 2, 8, 48, 2**36, 2**62, 0.5, "text", [1, 2], ["text"]]
        attributes[chance.choice(list(attributes))] = chance.choice(values)
    else:
        other = x.astype(chance.choice(["int8", "int32", "float16", "float32", "bool"]))
        shaped = x[None], x[..., None], x.ravel(), np.ones((), x.dtype), np.atleast_1d(x)[..., :0]
        operands[place] = chance.choice([None, other, chance.choice(operands), *shaped])


def run(name, operands, attributes, chance, *, compiled):
    opset, domain = (24, {}) if name.endswith("standard") else (21, MICROSOFT)
    b, op_type, names, inputs = Builder(opset), name.split()[0], [], []
    for x in operands:
        if x is None or chance.random() < 0.8 or x.dtype == ml_dtypes.int4:
            names.append("" if x is None else x)
        else:
            shape = chance.choice([x.shape, x.shape, [None] * x.ndim, None])
            names.append(b.input(f"x{len(inputs)}", shape, x.dtype))
            inputs.append(np.asarray(x, order="C"))
    model = build(b, getattr(b, op_type)(*names, **attributes, **domain))
    return Core(model).run(*inputs) if compiled else run_unoptimised(model, *inputs)


@pytest.mark.parametrize("name", NODES)
def test_a_damaged_node_gives_only_our_errors(name):
    ran = 0
    for seed in range(SEEDS):
        chance, operands, attributes = (
            random.Random(seed),
            list(NODES[name][0]),
            dict(NODES[name][1]),
        )
        for _ in range(chance.choice([0, 1, 1, 1, 2])):
            damage(chance, operands, attributes)
        try:
            run(name, operands, attributes, chance, compiled=seed < COMPILED)
            ran += 1
        except Exception as error:
            if isinstance(error, OperationFailedError) or not isinstance(error, TrilaneError):
                error.add_note(f"seed {seed}: {attributes}")
                raise
    assert SEEDS / 10 < ran < SEEDS
