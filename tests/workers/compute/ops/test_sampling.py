"""The random operators: their distributions, and what one run has to do with another."""

import math
import os

import numpy as np
import pytest

from tests.workers.compute.models import Builder, Core

COUNT = 100_000
DRAWS = {
    "RandomNormal": lambda b, x, **seed: b.RandomNormal(shape=[2, 30], **seed),
    "RandomUniform": lambda b, x, **seed: b.RandomUniform(shape=[2, 30], **seed),
    "RandomNormalLike": lambda b, x, **seed: b.RandomNormalLike(x, **seed),
    "RandomUniformLike": lambda b, x, **seed: b.RandomUniformLike(np.ones(60, "f4"), **seed),
    "Multinomial": lambda b, x, **seed: b.Multinomial(
        np.ones((2, 9), "f4"), sample_size=30, **seed
    ),
    "Bernoulli": lambda b, x, **seed: b.Bernoulli(np.full(200, 0.5, "f4"), **seed),
}
X = np.zeros((2, 30), np.float32)


def assert_distributed(samples, cdf):
    """Kolmogorov's test, which a right distribution fails about once in 10¹³ times."""
    shares = cdf(np.sort(samples.astype(np.float64), None))
    assert abs(shares - np.linspace(0, 1, len(shares))).max() < 4 / math.sqrt(len(shares))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_noise_has_its_distribution_and_the_type_and_shape_of_its_input(dtype):
    b = Builder(opset=22)
    x = b.input("x", (None, 2), dtype)
    normal = b.RandomNormalLike(x, mean=1.0, scale=3.0)
    core = Core(b.build(normal, b.RandomUniformLike(x, low=-2.0, high=6.0)))
    normal, uniform = core.run(np.zeros((COUNT, 2), dtype))
    assert (normal.shape, normal.dtype) == (uniform.shape, uniform.dtype) == ((COUNT, 2), dtype)
    assert_distributed(normal, np.vectorize(lambda y: math.erfc((1 - y) / 3 / 2**0.5) / 2))
    assert_distributed(uniform, lambda y: (y + 2) / 8)
    assert core.run(np.zeros((0, 2), dtype))[0].shape == (0, 2)


def test_multinomial_draws_each_row_by_its_softmax():
    b = Builder()
    core = Core(b.build(b.Multinomial(b.input("x", (None, 4)), sample_size=COUNT)))
    chances = np.float32([[0.1, 0.2, 0.3, 0.4], [0, 0.5, 0.5, 0]])
    with np.errstate(divide="ignore"):
        (classes,) = core.run(np.log(chances) + 500)
    shares = np.array([np.bincount(row, minlength=4) / COUNT for row in classes])
    assert classes.dtype == np.int32
    np.testing.assert_allclose(shares, chances, atol=4 / math.sqrt(COUNT))
    assert not shares[chances == 0].any()


@pytest.mark.parametrize("name", DRAWS)
def test_without_a_seed_each_node_and_each_run_draws_anew(name):
    """The draws depend only on shapes and constants, and so does the arithmetic after them."""
    b = Builder()
    x = b.input("x", X.shape)
    core = Core(b.build(*(b.Neg(DRAWS[name](b, x)) for _ in range(2))))
    assert len({y.tobytes() for _ in range(3) for y in core.run(X)}) == 6


@pytest.mark.parametrize("name", DRAWS)
def test_with_a_seed_no_run_depends_on_an_earlier_one(name):
    b = Builder()
    x = b.input("x", X.shape)
    model = b.build(*(DRAWS[name](b, x, seed=seed) for seed in (0.0, -1.5)))
    core = Core(model)
    runs = [[y.tobytes() for y in each.run(X)] for each in (core, core, Core(model))]
    assert runs[0] == runs[1] == runs[2]
    assert runs[0][0] != runs[0][1]


def test_a_forked_process_draws_numbers_of_its_own():
    b = Builder()
    core = Core(b.build(b.RandomNormalLike(b.input("x", X.shape))))
    core.run(X)
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writer, core.run(X)[0].tobytes())
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        drawn = pipe.read()
    os.waitpid(child, 0)
    assert len(drawn) == X.nbytes
    assert drawn != core.run(X)[0].tobytes()


def test_a_shape_that_is_drawn_changes_from_run_to_run():
    b = Builder()
    length = b.Cast(b.RandomUniform(shape=[1], low=1.0, high=1000.0), to=7)
    core = Core(b.build(b.Expand(b.input("x", (1,)), length)))
    assert len({len(core.run(X[0, :1])[0]) for _ in range(8)}) > 1
