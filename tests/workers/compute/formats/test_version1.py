"""Compiled files of version 1, in each form in which that version stored its steps.

The two files were written by that release from the sources below, with panels turned on and with
Winograd's method allowed for few channels. They must never be written again.
"""

from pathlib import Path

import numpy as np

from tests.workers.compute.models import (
    Builder,
    Core,
    assert_close,
    integers,
    noise,
    run_onnxruntime,
)
from trilane import Graph
from trilane.runtime import npubin
from trilane.workers.compute.formats.image import MAGIC, read_table


def float_source():
    b = Builder(opset=20)
    x = b.input("x", (1, 3, 47, 45))
    x = b.Relu(b.Conv(x, noise(8, 3, 7, 5), noise(8), strides=[2, 2], pads=[3, 2, 3, 2]))
    y = b.Conv(x, noise(8, 8, 3, 3) / 8, noise(8, seed=1), pads=[1] * 4)
    x = b.Clip(b.Add(y, x), -1.0, 20.0)
    x = b.HardSwish(b.Conv(b.MaxPool(x, kernel_shape=[3, 3], strides=[3, 3]), noise(128, 8, 1, 1)))
    return b.build(b.Tanh(b.Gemm(b.Flatten(b.GlobalAveragePool(x)), noise(128, 32) / 500)))


def quantised_source():
    graph = Graph()
    x = graph.input("x", (1, 9, 9, 4), "int8", quant=(0.05, 3))
    scales = np.linspace(0.002, 0.02, 6)
    weights = graph.constant(integers(np.int8, 6, 3, 3, 4), quant=(scales, [0] * 6), axis=0)
    y = graph.conv(x, weights, np.arange(6, dtype=np.int32) * 99, quant=(0.4, -5))
    graph.output("y", y)
    graph.output("mean", graph.average_pool(x, 2))
    return graph


def stored(name):
    data = Path(__file__).with_name(f"version1_{name}.tvn").read_bytes()
    version, table = read_table(npubin.read(memoryview(data)).body, MAGIC)
    assert version == 1
    return data, [attributes for attributes, _, _ in table.steps]


def test_transformed_and_fused_weights_give_the_sources_results():
    data, steps = stored("float")
    assert {"RowWinogradConv", "WinogradConv", "Conv", "Linear"} <= {x["type"] for x in steps}
    assert any(step.get("panels") for step in steps)
    x = noise(1, 3, 47, 45)
    assert_close(Core(data).run(x), run_onnxruntime(float_source(), x))


def test_quantised_steps_round_as_they_did():
    data, steps = stored("quantised")
    assert any(len((step.get("activation") or {}).get("nudge", ())) > 1 for step in steps)
    x, old, new = integers(np.int8, 1, 9, 9, 4), Core(data), Core(quantised_source())
    assert old.signature == new.signature
    for ours, expected in zip(old.run(x), new.run(x), strict=True):
        np.testing.assert_array_equal(ours, expected)
