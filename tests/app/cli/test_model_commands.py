"""``trilane inspect`` and ``trilane compile``, and loading what that wrote."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.clients.models.test_loading import save_with_external_data
from tests.runtime.test_npubin import NAMES, sample
from tests.support import models
from tests.support.real_models import shared_file
from tests.support.scripts import output_of
from tests.workers.compute.builder.test_builder import small
from tests.workers.compute.models import Builder, Core, assert_close, noise, run_onnxruntime
from trilane import Graph, InvalidModelError, NotSupportedError
from trilane.cli import main
from trilane.cli.inputs import random_inputs

FIXTURE = Path(__file__).with_name("version1.tvn")


@pytest.fixture
def trilane(capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        return err if status else out

    return run


@pytest.fixture
def compiled(trilane, tmp_path):
    def compile_(source):
        (tmp_path / "source").write_bytes(bytes(source))
        trilane("compile", tmp_path / "source", "-o", tmp_path / "model.tvn")
        return tmp_path / "model.tvn"

    return compile_


def fixture_source():
    """``version1.tvn`` was compiled from this on AVX-512, and must never be written again."""
    b = Builder(opset=20)
    x = b.Conv(b.input("x", ("n", 32, 7, 7)), noise(32, 32, 3, 3), noise(32), pads=[1] * 4)
    x = b.Flatten(b.GlobalAveragePool(b.MaxPool(b.Relu(x), kernel_shape=[2, 2])))
    x = b.Gelu(b.LayerNormalization(b.Gemm(x, noise(32, 64), noise(64)), noise(64)))
    return b.build(
        b.branches(b.Greater(b.ReduceSum(x), 0.0), lambda b: b.Softmax(x), lambda b: b.Neg(x))
    )


def test_a_file_that_the_first_release_compiled_still_runs(client):
    x = noise(3, 32, 7, 7)
    assert_close(client.load(FIXTURE).run(x), run_onnxruntime(fixture_source(), x))


@pytest.mark.parametrize("name", ["ultraface_rfb_320.onnx", "vww_96_int8.tflite"])
def test_a_compiled_model_has_its_sources_signature_and_bytes(client, compiled, name):
    source = shared_file(f"models/{name}").read_bytes()
    original, loaded = (
        client.load(x, device="core", timeout_ms=None) for x in (source, compiled(source))
    )
    assert (loaded.inputs, loaded.outputs) == (original.inputs, original.outputs)
    inputs = random_inputs(original.inputs)
    assert [y.tobytes() for y in loaded.run(inputs)] == [y.tobytes() for y in original.run(inputs)]


def test_it_takes_external_data_in_and_needs_no_parser(trilane, tmp_path):
    save_with_external_data(tmp_path / "m" / "model.onnx")
    trilane("compile", tmp_path / "m" / "model.onnx", "-o", tmp_path / "one file")
    code = """
        import io
        from trilane.workers.backends import core, source
        image, data = io.BytesIO(), np.fromfile(sys.argv[1], np.uint8).data
        core.CoreBackend().compile(source.ModelSource(data), image)
        (y,) = core.CoreBackend().open(image.getbuffer(), 1).run([np.ones(4, "f")], int)
        print(y, {"onnx", "tflite"} & set(sys.modules))
    """
    assert output_of(code, tmp_path / "one file") == "[2. 2. 2. 2.] set()\n"


def fields_by_offsets(data):
    """Read as a C program would, with nothing of our reader."""
    offsets = json.loads(shared_file("npubin/offsets.json").read_text())
    kinds = {"u64": "<u8", "u32": "<u4", "i32": "<i4", "f32": "<f4", "str": "S128"}
    return {
        name: np.ndarray(field["shape"], kinds[field["kind"]], data, field["offset"]).tolist()
        for name, field in (offsets["common"] | offsets["v3"]).items()
    }


def test_the_header_is_where_the_format_has_it(compiled):
    data = compiled(small()).read_bytes()
    fields = fields_by_offsets(data)
    assert fields["magiccode"] == 0x53524E5055000003 and fields["name"] == b"source"
    program = 4096 + fields["extended_metasize"]
    assert data[program:].startswith(b"TRILANE\0") and program % 64 == 0
    assert program + fields["program_size"] + fields["weight_size"] == fields["size"] == len(data)
    assert fields["segment_size"][fields["weight_seg_idx"]] == fields["weight_size"] > 0
    keys = ("idx", "dims", "quant_type", "quant_z", "quant_s", "layout")
    assert [fields[f"input_seg_{key}"][0] for key in keys] == [0, [0, 4, 4, 1], 1, 128, 0.5, 1]
    assert [fields[f"output_seg_{key}"][0] for key in keys] == [1, [1, 1, 0, 2], 9, 0, 0, 6]
    assert [fields[f"{key}_num"] for key in ("segment", "input_seg", "output_seg")] == [3, 1, 1]


def test_what_the_header_cannot_hold_is_kept(client, compiled):
    graph = Graph()
    x = graph.input("x", (None, 1, 1, 1, 2), "float16")
    for index in range(20):
        graph.output(f"y{index}", x + index)
    model = client.load(compiled(graph))
    assert model.inputs[0].shape == (None, 1, 1, 1, 2)
    assert model.run(np.zeros((3, 1, 1, 1, 2)))["y19"].tolist() == [[[[[19, 19]]]]] * 3


def test_damage_and_a_vendors_file_are_refused_by_name():
    data = FIXTURE.read_bytes()
    with pytest.raises(InvalidModelError, match="fails its checksum"):
        Core(data[:-100] + bytes([data[-100] ^ 1]) + data[-99:])
    with pytest.raises(InvalidModelError, match="truncated"):
        Core(data[:-1])
    with pytest.raises(NotSupportedError, match="instruction set is not public"):
        Core(sample("v3")[0])


def test_a_failed_compile_leaves_what_was_there(trilane, tmp_path):
    model, target = tmp_path / "m.onnx", tmp_path / "m.tvn"
    model.write_bytes(models.add()[:-9])
    target.write_bytes(b"old")
    assert re.search(
        "cannot compile .*truncated", trilane("compile", model, "-o", target, status=1)
    )
    model.write_bytes(models.add())
    for output, complaint in (
        (model, "the model itself"),
        (tmp_path, "no file"),
        (target / "x", "cannot write"),
    ):
        assert complaint in trilane("compile", model, "-o", output, status=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == {
        model: models.add(),
        target: b"old",
    }


@pytest.mark.parametrize("name", NAMES)
def test_inspect_shows_every_field_of_an_npubin(trilane, name):
    path, expected = shared_file(f"npubin/{name}.tvn"), sample(name)[1]
    report = json.loads(trilane("inspect", path, "--json"))
    assert report["header"] == expected["fields"] | expected["derived"]
    text = trilane("inspect", path, "--graph")
    assert all(re.search(rf"^{field} ", text, re.MULTILINE) for field in report["header"])
    assert "not public" in text and ("conv1/Conv2D, conv1/Relu6" in text) == ("profile" in expected)


def test_inspect_lists_each_format(trilane, compiled, tmp_path):
    (tmp_path / "built").write_bytes(bytes(small()))
    for path, kind, operator in (
        (shared_file("models/mnist.onnx"), "onnx", "Conv"),
        (shared_file("models/micro_speech_int8.tflite"), "tflite", "SOFTMAX"),
        (tmp_path / "built", "graph", "conv"),
        (compiled(small()), "npubin", "IntegerConv"),
    ):
        report = json.loads(trilane("inspect", path, "--graph", "--json"))
        assert (report["format"], report["unsupported"]) == (kind, None)
        assert report["operators"][operator] == sum(
            n["operator"] == operator for n in report["nodes"]
        )
        assert report["inputs"][0]["name"] in trilane("inspect", path)


def test_inspect_says_what_keeps_a_model_from_running_and_keeps_names_as_text(trilane, tmp_path):
    b = Builder()
    model = b.proto(b.Binarizer(b.input("x", (2, 2)), domain=models.BEYOND_THE_CORE))
    model.graph.node[0].name = "[red]\x1b[2J"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    text = trilane("inspect", tmp_path / "m.onnx", "--graph")
    assert "It cannot run: the core does not support: Binarizer" in text
    assert text.count("[red]") == 2 and "\x1b" not in text
