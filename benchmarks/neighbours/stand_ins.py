"""Models with made-up weights, which cost the daemon what some real kind of model does."""

from __future__ import annotations

import itertools

import numpy as np
from onnx import helper

from benchmarks.zoo.network import noise
from tests.support import models

SENTENCE = models.job_of(1536)
"""The inputs for ``long_nodes``: about half a second, in nodes of about a tenth."""
PAGE_SHAPE = (1, 3, 1536, 1536)


def long_nodes() -> bytes:
    """Like a speech synthesiser, whose nodes are so long that it cannot stop within 15 ms."""
    return models.work(5)


def page_detector() -> bytes:
    """Like the detector of an OCR engine: convolutions over a picture of any height and width."""
    random, nodes, weights = np.random.default_rng(0), [], {}
    layers = zip(itertools.pairwise((3, 32, 32, 64, 64, 1)), (1, 2, 2, 1, 1), strict=True)
    for i, ((channels, filters), stride) in enumerate(layers):
        weights[f"w{i}"] = noise(random, (filters, channels, 3, 3), 0, (4.5 * channels) ** -0.5)
        shape = {"pads": [1] * 4, "strides": [stride] * 2}
        nodes.append(helper.make_node("Conv", [f"x{i}", f"w{i}"], [f"c{i}"], **shape))
        nodes.append(helper.make_node("HardSwish", [f"c{i}"], [f"x{i + 1}"]))
    page = models.tensor("x0", np.float32, [1, 3, "height", "width"])
    mask = models.tensor(nodes[-1].output[0], np.float32, [1, 1, None, None])
    return models.build(nodes, [page], [mask], **weights)


def heavy_weights() -> bytes:
    """Eight matrix products with 512 MiB of weights in all."""
    random, width = np.random.default_rng(0), 4096
    weights = {f"w{i}": noise(random, (width, width), 0, width**-0.5) for i in range(8)}
    nodes = [helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in range(8)]
    first, last = (models.tensor(name, np.float32, [1, width]) for name in ("x0", "x8"))
    return models.build(nodes, [first], [last], **weights)


def largest() -> bytes:
    """The largest element of a vector of any length, which reads every page of it."""
    node = helper.make_node("ReduceMax", ["x"], ["y"])
    x, y = models.tensor("x", np.float32, [None]), models.tensor("y", np.float32, [1])
    return models.build([node], [x], [y])
