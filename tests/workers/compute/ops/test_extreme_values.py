"""The operators that the specification defines as functions, on extreme values."""

import numpy as np
import pytest

from tests.workers.compute.models import Builder, Core, noise, run_onnxruntime, run_unoptimised

_SIZES = np.float32([0, 1e-30, 1e-6, 0.5, 1, 15, 30, 87, 89, 104, 1e4, 1e19, 1e30, 3e38])
FINITE = np.concatenate([_SIZES, -_SIZES])
EXTREMES = np.concatenate([FINITE, np.float32([np.inf, -np.inf, np.nan])])


def compare(op_type, x, *others, **attributes):
    """A float may be off by 1e-7 of 1, as it is after a difference such as ``exp(x) - 1``."""
    b = Builder(24)
    model = b.build(getattr(b, op_type)(b.input("x", x.shape, x.dtype), *others, **attributes))
    (expected,) = run_onnxruntime(model, x)
    for (result,) in (Core(model).run(x), run_unoptimised(model, x)):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=3e-7)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Celu", {"alpha": 2.0}),
        ("Mish", {}),
        ("Selu", {}),
        ("Shrink", {"bias": 1.5, "lambd": 1.0}),
        ("Softsign", {}),
        ("ThresholdedRelu", {"alpha": 15.0}),
    ],
)
@pytest.mark.parametrize("x", [EXTREMES, np.array(-1, np.float32)], ids=["extremes", "scalar"])
def test_an_activation(op_type, attributes, x):
    compare(op_type, x, **attributes)


@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_shrinking_integers(dtype):
    compare("Shrink", np.array([-128, -3, -2, -1, 0, 1, 2, 3, 127], dtype), bias=1.5, lambd=1.5)


def test_swish():
    """Against the definition, since onnxruntime's sigmoid has few digits near 0."""
    b, x = Builder(24), FINITE.astype(float)
    (result,) = Core(b.build(b.Swish(b.input("x", x.shape), alpha=0.5))).run(FINITE)
    np.testing.assert_allclose(result, x * np.exp(-np.logaddexp(0, -x / 2)), rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize(
    "op_type", ["ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp"]
)
def test_a_reduction(op_type):
    compare(op_type, np.stack([EXTREMES, EXTREMES / 2, np.ones_like(EXTREMES)]), [0])


@pytest.mark.parametrize(("scale", "mean"), [(2**-20, 0), (2**50, 0), (1, 2**14)])
def test_normalising_mean_and_variance(scale, mean):
    x = noise(2, 3, 4, 4).round() * np.float32(scale) + np.float32(mean)
    compare("MeanVarianceNormalization", x)


@pytest.mark.parametrize("op_type", ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"])
@pytest.mark.parametrize("label", [0, 1])
def test_a_loss(op_type, label):
    scores, labels = np.stack([EXTREMES, np.zeros_like(EXTREMES)], 1), np.full(len(EXTREMES), label)
    compare(op_type, scores, labels, reduction="none")
