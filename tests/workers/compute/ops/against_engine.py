"""Draws single nodes at random, well formed or not, and holds the core to onnxruntime on them."""

from typing import NamedTuple

import numpy as np

from tests.workers.compute.models import Builder, Core, run_onnxruntime, run_unoptimised
from trilane.runtime.errors import TrilaneError

NUMBERS = "float32", "float32", "float64", "int32", "int64"
ANY = *NUMBERS, "uint8", "bool"


class Drawn(NamedTuple):
    op_type: str
    operands: list
    """Arrays, and ``None`` for an operand that is left out."""
    attributes: dict
    opset: int
    outputs: int
    static: bool
    """Whether the model must declare the sizes of its inputs."""


def node(op_type, *operands, opset=21, outputs=1, static=False, **attributes):
    """An attribute of ``None`` is left out."""
    given = {name: value for name, value in attributes.items() if value is not None}
    arrays = [None if x is None else np.asarray(x, order="C") for x in operands]
    return Drawn(op_type, arrays, given, opset, outputs, static)


class Dice:
    """Mostly draws what is valid, and now and then what is just beyond that."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def number(self, low, high):
        """Both ends are included."""
        return int(self.rng.integers(low, max(high, low) + 1))

    def numbers(self, count, low, high):
        return [self.number(low, high) for _ in range(count)]

    def rarely(self):
        return bool(self.rng.random() < 0.07)

    def shape(self, least=1, most=4):
        return [0 if self.rarely() else self.number(1, 4) for _ in range(self.number(least, most))]

    def about(self, shape):
        """The shape, or rarely one with another size or another rank."""
        shape = list(shape)
        if self.rarely():
            place = self.number(0, len(shape))
            shape[place : place + self.number(0, 1)] = self.pick([], [0], [1], [1], [2])
        return shape

    def axis(self, rank):
        return self.pick(rank, -rank - 1) if self.rarely() else self.number(-rank, rank - 1)

    def axes(self, rank):
        """Distinct as a rule."""
        axes = self.rng.permutation(rank)[: self.number(0, rank)].tolist()
        return [a - self.pick(0, rank) for a in axes] + [self.axis(rank)] * self.rarely()

    def tensor(self, shape, *dtypes):
        """Few distinct values, so that there are ties and zeros."""
        dtype = np.dtype(self.pick(*dtypes or ["float32"]))
        whole = self.rng.integers(-4 * (dtype.kind in "if"), 2 if dtype.kind == "b" else 5, shape)
        return np.asarray(whole / 2 if dtype.kind == "f" else whole, dtype)

    def noise(self, shape, scale=1, dtype="float32"):
        return np.asarray(self.rng.standard_normal(shape) * scale, dtype)

    def indices(self, shape, size, *dtypes):
        reach = np.maximum(size + self.rarely(), 1)
        whole = (self.rng.random(shape) * 2 * reach).astype(int) - reach
        return np.asarray(whole, self.pick(*dtypes or ["int64"]))


def as_model(drawn, dice):
    """Return the model and its inputs. Some operands are constants, and some shapes dynamic."""
    b, inputs, operands = Builder(drawn.opset), [], []
    for position, x in enumerate(drawn.operands):
        if x is None or (position and dice.pick(True, False)):
            operands.append("" if x is None else x)
        else:
            shape = dice.pick(x.shape, x.shape if drawn.static else [None] * x.ndim)
            operands.append(b.input(f"x{position}", shape, x.dtype))
            inputs.append(x)
    y = getattr(b, drawn.op_type)(*operands, outputs=drawn.outputs, **drawn.attributes)
    return b.build(*y) if drawn.outputs > 1 else b.build(y), inputs


def compare(draw, seed, *, compiled):
    """Require onnxruntime's results, or where it has none, no error but ours. Say if it had any."""
    dice = Dice(seed)
    drawn = draw(dice)
    model, inputs = as_model(drawn, dice)
    try:
        expected = run_onnxruntime(model, *inputs)
    except Exception:
        expected = None
    try:
        results = Core(model).run(*inputs) if compiled else run_unoptimised(model, *inputs)
        for result, wanted in zip(results, expected or results, strict=True):
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=2e-5)
            else:
                np.testing.assert_array_equal(result, wanted)
    except Exception as error:
        if expected is not None or not isinstance(error, TrilaneError):
            error.add_note(f"seed {seed}: {drawn}")
            raise
    return expected is not None
