"""Model files as people have them: odd ones load, and bad ones are refused by name."""

import io
import math
import pickle
import random
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import TensorProto, helper

from tests.support.models import BEYOND_THE_CORE
from tests.support.real_models import shared_file
from tests.workers.compute.models import Builder, Core, compile_model, noise
from trilane import Graph
from trilane.runtime.errors import InvalidModelError, NotSupportedError, TrilaneError
from trilane.workers.backends.source import MissingSidecarsError
from trilane.workers.compute.limits import MAX_NODES, MAX_RANK
from trilane.workers.compute.workspace import never_interrupt

X, WEIGHTS = noise(2, 3), noise(3, 4)


def dense():
    b = Builder()
    return b.proto(b.Relu(b.MatMul(b.input("x", (None, 3)), WEIGHTS)))


def assert_is_dense(model, external_files=None):
    core = Core(model.SerializeToString(), external_files)
    assert [spec.name for spec in core.signature.inputs] == ["x"]
    np.testing.assert_allclose(core.run(X)[0], np.maximum(X @ WEIGHTS, 0), atol=1e-6)


def refusal(kind, model, external_files=None):
    with pytest.raises(kind) as caught:
        compile_model(
            model if isinstance(model, bytes) else model.SerializeToString(), external_files
        )
    return str(caught.value)


def zipped():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    return file.getvalue()


MISTAKES = {
    "empty": b"",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "HTML": b"\n<!DOCTYPE html><html><body>Not found</body></html>",
    "zip archive, such as a PyTorch": zipped(),
    "pickle, such as a PyTorch": pickle.dumps({"weight": [1.0]}, protocol=2),
    "safetensors": safetensors.numpy.save({"weight": WEIGHTS}),
    "not ONNX": random.Random(0).randbytes(4096),
    "truncated": dense().SerializeToString()[:100],
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_file_that_is_no_model(cause):
    assert cause in refusal(InvalidModelError, MISTAKES[cause])


def test_every_truncation_is_refused():
    model = dense().SerializeToString()
    for length in range(len(model)):
        refusal(InvalidModelError, model[:length])


def test_unsorted_nodes_and_an_initialiser_listed_as_an_input():
    model = dense()
    model.graph.node.reverse()
    model.graph.input.append(helper.make_tensor_value_info("c0", TensorProto.FLOAT, (3, 4)))
    assert_is_dense(model)


def external(**entries):
    model = dense()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": "w.bin", **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


def test_external_data_comes_only_from_the_files_that_were_sent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense(), "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    model = onnx.load("m.onnx", load_external_data=False)
    assert refusal(MissingSidecarsError, model) == "w.bin"
    assert_is_dense(model, {"w.bin": memoryview((tmp_path / "w.bin").read_bytes())})
    assert_is_dense(external(offset=3), {"w.bin": memoryview(b"odd" + WEIGHTS.tobytes())})


@pytest.mark.parametrize(
    "entries",
    [{"offset": 4}, {"offset": -48}, {"length": 44}, {"length": 2**70}, {"offset": "start"}],
)
def test_external_data_out_of_place(entries):
    external_files = {"w.bin": memoryview(WEIGHTS.tobytes())}
    assert "tensor 'c0'" in refusal(InvalidModelError, external(**entries), external_files)


def test_one_message_names_all_that_is_unsupported():
    b = Builder()
    x = b.input("x", (1, 1, 4, 4))
    _, further, _ = b.BatchNormalization(x, *noise(4, 1), outputs=3)
    inner = b.Relu(b.Binarizer(x, domain=BEYOND_THE_CORE))
    outputs = [b.Scaler(inner, domain=BEYOND_THE_CORE), b.Binarizer(x, domain=BEYOND_THE_CORE)]
    outputs += [b.Relu(x, slope=2), further]
    outputs += [
        b.Cast(x, to=TensorProto.STRING),
        b.AveragePool(x, kernel_shape=[1, 1], auto_pad="X"),
    ]
    model = b.proto(*outputs)
    model.graph.node.append(helper.make_node("Add", [x, x], ["z"], "mine", domain="org.example"))
    message = refusal(NotSupportedError, model)
    for part in (
        "Binarizer with domain 'ai.onnx.ml' (node 'binarizer1', node 'binarizer4')",
        "Scaler with domain 'ai.onnx.ml' (node 'scaler3')",
        "Relu with attribute slope",
        "BatchNormalization with training mode",
        "Cast with type string",
        "auto_pad",
        "Add with domain 'org.example' (node 'mine')",
    ):
        assert part in message


@pytest.mark.parametrize("opset", [6, 1000])
def test_an_opset_out_of_range(opset):
    b = Builder(opset)
    assert f"opset {opset}" in refusal(NotSupportedError, b.build(b.Relu(b.input("x", (1,)))))


def test_a_cycle():
    b = Builder()
    model = b.build(b.Relu(b.Add(b.input("x", (1,)), "relu1")))
    assert "cycle" in refusal(InvalidModelError, model)


def test_operands_that_do_not_fit():
    b = Builder()
    model = b.build(b.MatMul(b.input("x", (2, 5)), WEIGHTS))
    assert "node 'matmul0' (MatMul) cannot multiply" in refusal(InvalidModelError, model)


@pytest.mark.parametrize("shape", [(1,) * (MAX_RANK + 1), (2**40,), (0, 2**40, 2**40)])
def test_shapes_past_the_limits(shape):
    b = Builder()
    assert "limit" in refusal(InvalidModelError, b.build(b.Relu(b.input("x", shape))))
    b = Builder()
    assert "limit" in refusal(InvalidModelError, b.build(b.ConstantOfShape(shape)))


def test_too_many_nodes():
    model = dense()
    model.graph.node.extend([model.graph.node[0]] * MAX_NODES)
    assert "limit" in refusal(InvalidModelError, model)


def test_deep_nesting():
    def field(number, payload):
        size = bytes([len(payload) & 127 | 128, len(payload) >> 7 & 127 | 128, len(payload) >> 14])
        return bytes([number << 3 | 2]) + size + payload

    graph = b""
    for _ in range(2000):
        graph = field(1, field(5, field(6, graph)))  # A node, its attribute, and that one's graph.
    assert "nested" in refusal(InvalidModelError, b"\x08\x08" + field(7, graph))


def test_the_signature_has_what_can_be_inferred_and_no_stale_claim():
    b = Builder()
    x = b.input("x", ("n", 3, 8, 8))
    pooled = b.GlobalAveragePool(b.Conv(b.Sub(x, 0.5), noise(6, 3, 3, 3)))
    flat = b.Reshape(pooled, b.Concat(b.Shape(x, end=1), [-1], axis=0))
    model = b.proto(flat, b.Relu(b.input("any", None)))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(flat, TensorProto.FLOAT, (1, 6)))
    inputs, outputs = compile_model(model.SerializeToString())[0]
    assert [(x.shape, x.layout) for x in inputs] == [((None, 3, 8, 8), "NCHW"), (None, None)]
    assert [spec.shape for spec in outputs] == [(None, 6), None]


def varied():
    """Nearly all structure and few weights, so that damage lands where it matters."""
    b = Builder(opset=13)
    x = b.Conv(b.input("x", ("n", 2, 5, 5)), noise(2, 1, 2, 2), group=2, pads=[1, 0, 1, 0])
    x = b.BatchNormalization(x, *np.abs(noise(4, 2)))
    x = b.AveragePool(b.Clip(x, 0.0, 6.0), kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    size = b.Unsqueeze(b.Gather(b.Shape(x), 0), [0])
    x = b.Reshape(b.Transpose(x, perm=[0, 2, 1, 3]), b.Concat(size, [-1], axis=0))
    left, right = b.Split(b.Slice(x, [0], [8], [1], [2]), axis=1, outputs=2)
    x = b.Gemm(b.Add(left, right), noise(3, 2), noise(3), transB=1, alpha=0.5)
    return b.build(b.Expand(b.ReduceMean(b.Softmax(b.Cast(x, to=11)), axes=[1]), [1, 2]))


def branching():
    b = Builder(opset=19)
    x = b.Pad(b.input("x", (1, 2, 3, 3)), [0, 0, 1, 0, 0, 0, 0, 1], mode="reflect")
    x = b.ConvTranspose(
        b.Resize(x, "", np.float32([1, 1, 1.5, 1]), mode="cubic"), noise(2, 1, 1, 2)
    )
    x = b.DequantizeLinear(b.QuantizeLinear(x, 0.1, np.int8(3)), 0.1, np.int8(3))
    x = b.GRU(b.Squeeze(x, [0]), noise(1, 3, 5), noise(1, 3, 1), hidden_size=1)
    best, _ = b.TopK(b.Einsum(x, x, equation="...i,...j->...ij"), [2], axis=2, outputs=2)
    chosen = b.branches(
        b.Greater(b.ReduceSum(best), 0.0),
        lambda b: b.Neg(best),
        lambda b: b.Tile(best, [1, 2, 1, 1, 1]),
    )
    return b.build(chosen)


def scattering():
    b = Builder(opset=24)
    x = b.input("x", (2, 3, 4))
    x = b.ScatterElements(x, [[[0, -1]]], noise(1, 1, 2), axis=2, reduction="add")
    x = b.TensorScatter(b.ReverseSequence(x, [1, 2, 0]), noise(2, 1, 4), [0, 2], mode="circular")
    x = b.ScatterND(b.Hardmax(x, axis=1), [[1, 2]], noise(1, 4))
    rows = b.GatherND(x, b.Transpose(b.NonZero(b.ReduceLogSumExp(x, [2], keepdims=0))))
    _, firsts, _, _ = b.Unique(b.Compress(rows, [True, True], axis=0), axis=1, outputs=4)
    return b.build(
        b.Det(b.EyeLike(b.OneHot(b.BitwiseAnd(firsts, 3), b.Size(firsts), np.float32([0, 1]))))
    )


def warping():
    b = Builder(opset=20)
    x = b.GridSample(b.input("x", (1, 2, 3, 3)), noise(1, 2, 2, 2), padding_mode="reflection")
    x = b.DeformConv(x, noise(1, 2, 1, 1), noise(1, 4, 2, 2), offset_group=2, strides=[1, 1])
    x = b.RoiAlign(x, np.float32([[0, 0, 2, 1]]), [0], output_height=2, sampling_ratio=0)
    x = b.MaxRoiPool(x, np.float32([[0, 0, 0, 1, 1]]), pooled_shape=[2, 2], spatial_scale=0.5)
    return b.build(b.Col2Im(b.Squeeze(x, [0]), [1, 3], [1, 2], dilations=[1, 1]))


def built():
    graph = Graph()
    x = graph.input("x", (None, 4, 4, 1), "int8", quant=(0.1, 3))
    weights = graph.constant(np.int8([[[[1]]], [[[2]]]]), quant=([0.1, 0.2], 0))
    x = graph.conv(x, weights, np.int32([1, 2]), padding="same", activation="relu", quant=(0.2, 0))
    x = graph.dequantize(graph.average_pool(graph.pad(x, [[0, 0], [1, 1], [0, 0], [0, 0]]), 2))
    y, _ = graph.rnn(graph.reshape(x, [-1, 6, 2]), noise(1, 2), noise(1, 1))
    graph.output("y", graph.concatenation(graph.split(y, 2, 1), 2) + 1)
    return bytes(graph)


@pytest.mark.parametrize(
    "source",
    [
        varied,
        branching,
        scattering,
        warping,
        "mnist.onnx",
        "micro_speech_int8.tflite",
        "mnist_lstm_float.tflite",
        built,
    ],
)
def test_damaged_files_give_only_our_errors(source):
    original = source() if callable(source) else shared_file(f"models/{source}").read_bytes()
    chance, outcomes = random.Random(0), set()
    places = [place for place in range(len(original)) if min(place, len(original) - place) < 1500]
    for _ in range(1000):
        damaged = bytearray(original)
        for place in chance.sample(places, chance.choice([1, 1, 2, 4])):
            damaged[place] = chance.choice([chance.randrange(256), chance.randrange(12)])
        try:
            core = Core(bytes(damaged))
            sizes = [size or 1 for spec in core.signature.inputs for size in spec.shape or ()]
            if math.prod(sizes) < 100_000:  # Or it is a good model that takes long.
                core.executable.warm(core.signature, never_interrupt)
            outcomes.add(None)
        except TrilaneError as error:
            outcomes.add(error.code)
    assert outcomes == {None, InvalidModelError.code, NotSupportedError.code}


def test_running_a_model_needs_no_parser():
    script = (
        "import sys, numpy; from trilane.workers.backends.core import CoreBackend\n"
        "model = CoreBackend().open(memoryview(sys.stdin.buffer.read()), 1)\n"
        "assert model.run([numpy.ones((2, 3), 'f')], int)[0].shape == (2, 4)\n"
        "assert not {'onnx', 'onnxruntime', 'google.protobuf'} & set(sys.modules)"
    )
    image = compile_model(dense().SerializeToString())[1]
    subprocess.run([sys.executable, "-c", script], input=image, check=True)
