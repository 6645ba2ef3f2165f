"""The float operators that onnxruntime's optimisers fuse, against onnxruntime."""

import itertools

import numpy as np
import onnx
import pytest

from tests.support.engine import LEVELS, bare
from tests.workers.compute.importers.test_onnx_attention import MICROSOFT, Fed
from tests.workers.compute.models import Core, assert_close, check, noise, run_onnxruntime
from trilane.runtime.errors import InvalidDataError

ACTIVATIONS = {
    "Relu": {},
    "Tanh": {},
    "Sigmoid": {},
    "LeakyRelu": {"alpha": 0.3},
    "HardSigmoid": {"alpha": 0.3, "beta": 0.4},
}
AFTER_GEMM = ACTIVATIONS | {
    "Elu": {"alpha": 0.7},
    "Selu": {"alpha": 1.2, "gamma": 0.8},
    "Softplus": {},
    "Softsign": {},
    "ThresholdedRelu": {"alpha": 0.5},
}


def check_optimised(b, output, fused, folder):
    """Check the file that onnxruntime saves, which must have this operator."""
    bare(b.build(output), LEVELS.ORT_ENABLE_EXTENDED, folder / "saved.onnx")
    saved = onnx.load(folder / "saved.onnx")
    assert fused in [node.op_type for node in saved.graph.node]
    check(saved.SerializeToString(), *b.arrays)


@pytest.mark.parametrize("activation", AFTER_GEMM)
def test_fused_gemm(activation, tmp_path):
    b = Fed(17)
    y = b.Gemm(b.feed(noise(3, 5), 0), noise(7, 5), noise(7), transB=1, alpha=0.5, beta=2.0)
    y = getattr(b, activation)(y, **AFTER_GEMM[activation])
    check_optimised(b, b.Neg(y), "FusedGemm", tmp_path)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, "Clip"])
def test_fused_conv(activation, tmp_path):
    b = Fed(17)
    y = b.Conv(b.noise(1, 4, 6, 7), noise(6, 2, 3, 3), noise(6), group=2, pads=[1, 0, 1, 2])
    bounds = [-0.5, 1.5] * (activation == "Clip")
    y = getattr(b, activation)(y, *bounds, **ACTIVATIONS.get(activation, {}))
    check_optimised(b, b.Neg(y), "FusedConv", tmp_path)


def test_fused_conv_adds_before_it_activates():
    b = Fed()
    operands = b.noise(1, 4, 6, 7), noise(5, 4, 1, 1), noise(5), b.noise(1, 5, 6, 7)
    b.check(b.FusedConv(*operands, activation="Relu", **MICROSOFT))


@pytest.mark.parametrize("flags", list(itertools.product([0, 1], repeat=4)), ids=str)
def test_fused_matmul(flags):
    b, names = Fed(), ("transA", "transB", "transBatchA", "transBatchB")
    options = dict(zip(names, flags, strict=True))
    b.check(
        b.FusedMatMul(b.noise(3, 3, 3, 3), b.noise(3, 3, 3, 3), alpha=0.5, **options, **MICROSOFT)
    )


@pytest.mark.parametrize(
    ("name", "biased", "options"),
    [
        ("Gelu", False, {}),
        ("BiasGelu", True, {}),
        ("FastGelu", False, {}),
        ("FastGelu", True, {}),
        ("QuickGelu", False, {}),
        ("QuickGelu", False, {"alpha": 1.0}),
    ],
)
def test_gelu(name, biased, options):
    b = Fed()
    b.check(getattr(b, name)(b.noise(2, 3, 20), *[noise(20)] * biased, **options, **MICROSOFT))


@pytest.mark.parametrize("skip", [(2, 3, 20), (1, 3, 20), (3, 20)], ids=str)
@pytest.mark.parametrize(
    ("name", "vectors"),
    [("SkipLayerNormalization", n) for n in (1, 2, 3)]
    + [("SkipSimplifiedLayerNormalization", n) for n in (1, 2)],
)
def test_skip_normalisation(name, vectors, skip):
    b = Fed()
    operands = b.noise(2, 3, 20), b.feed(noise(*skip)), *noise(vectors, 20)
    y, _, _, total = getattr(b, name)(*operands, outputs=4, epsilon=0.1, **MICROSOFT)
    b.check([y, total])


@pytest.mark.parametrize(
    ("name", "opset", "outputs"),
    [
        ("LayerNormalization", 11, 3),
        ("SimplifiedLayerNormalization", 14, 1),
        ("SimplifiedLayerNormalization", 14, 2),
        ("RMSNormalization", 23, 1),
    ],
)
@pytest.mark.parametrize("axis", [-1, 1])
def test_normalisation(name, opset, outputs, axis):
    b = Fed(opset)
    operands = b.noise(2, 3, 20), noise(*(2, 3, 20)[axis:])
    b.check(getattr(b, name)(*operands, outputs=outputs, axis=axis, epsilon=0.1, stash_type=1))


def embedding(b, ids, segmented=True, masked=True, placed=False):
    segments, table = (b.feed(ids % 2, 0, 1), noise(2, 20)) if segmented else ("", "")
    operands = b.feed(ids, 0, 1), segments, noise(9, 20), noise(6, 20), table, *noise(2, 20, seed=1)
    mask = b.feed(np.int32([[1, 1, 1], [1, 0, 0]]), 0, 1) if masked else ""
    places = [b.feed(np.int32([[5, 0, 2]]), 1)] if placed else []
    return b.EmbedLayerNormalization(*operands, mask, *places, outputs=3, **MICROSOFT)


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)), ids=str)
def test_embed_normalisation(flags):
    b = Fed()
    b.check(embedding(b, np.int32([[1, 8, 0], [4, 4, 7]]), *flags))


def test_a_token_outside_the_vocabulary_is_refused():
    b = Fed()
    core = Core(b.build(*embedding(b, np.int32([[1, -1, 0], [4, 4, 7]]))))
    with pytest.raises(InvalidDataError, match="index -1"):
        core.run(*b.arrays)


def test_float16_is_computed_in_float32():
    b = Fed()
    x, skip = (b.feed(noise(2, 3, 20, seed=i).astype(np.float16)) for i in (0, 1))
    scale = noise(20).astype(np.float16)
    model = b.build(b.SkipSimplifiedLayerNormalization(x, skip, scale, **MICROSOFT))
    assert_close(Core(model).run(*b.arrays), run_onnxruntime(model, *b.arrays), 2e-3)
