"""The kinds of file that onnxruntime loads, on the device of that name and on "auto"."""

import json
import os
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from onnxruntime import datasets

import trilane
from tests.clients.models.test_loading import nested
from tests.support import models
from tests.support.engine import LEVELS, Device, assert_same, bare, model_of
from tests.support.models import X, tensor
from tests.support.real_models import shared_file
from trilane.cli.inputs import random_inputs
from trilane.runtime.errors import InvalidModelError, NotSupportedError
from trilane.workers.backends.onnx_runtime import compiler, rewrites, zip_maps
from trilane.workers.backends.onnx_runtime.image import Flags, flags_of, graph_of
from trilane.workers.compute.importers import listing

ML = {"domain": "ai.onnx.ml"}
ROWS = np.float32([[1, 0, 0, 2], [0, 3, 1, 0]])
IN, OUT = [tensor("x", "f", [4])], [tensor("y", "f", [4])]


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def fusable():
    """A convolution, a product and a layer normalisation, spelt out as in opset 11."""
    nodes = [
        make_node("Conv", ["x", "filters"], ["c"], pads=[1] * 4),
        make_node("Relu", ["c"], ["r"]),
        make_node("MatMul", ["r", "matrix"], ["m"]),
        make_node("ReduceMean", ["m"], ["mean"], axes=[-1]),
        make_node("Sub", ["m", "mean"], ["centred"]),
        make_node("Pow", ["centred", "two"], ["square"]),
        make_node("ReduceMean", ["square"], ["variance"], axes=[-1]),
        make_node("Add", ["variance", "tiny"], ["sum"]),
        make_node("Sqrt", ["sum"], ["deviation"]),
        make_node("Div", ["centred", "deviation"], ["normal"]),
        make_node("Mul", ["normal", "scale"], ["scaled"]),
        make_node("Add", ["scaled", "bias"], ["y"]),
    ]
    stored = {"filters": noise(32, 16, 3, 3), "matrix": noise(8, 6), "scale": noise(6)}
    stored |= {"bias": noise(6) + 1, "two": np.float32(2), "tiny": np.float32(1e-5)}
    io = [tensor("x", "f", ["n", 16, 8, 8])], [tensor("y", "f", ["n", 32, 8, 6])]
    return model_of(nodes, *io, stored, opset=11).SerializeToString()


def classifier(labels):
    """As scikit-learn's exporter writes one."""
    is_text = isinstance(labels[0], str)
    kind, weights = "strings" if is_text else "ints", noise(12).tolist()
    keys = {"classlabels_strings" if is_text else "classlabels_int64s": labels}
    nodes = [
        make_node(
            "LinearClassifier",
            ["x"],
            ["label", "scores"],
            coefficients=weights,
            intercepts=[0.0] * 3,
            post_transform="SOFTMAX",
            **{f"classlabels_{kind}": labels} | ML,
        ),
        make_node("Identity", ["label"], ["output_label"]),
        make_node("Cast", ["scores"], ["floats"], to=TensorProto.FLOAT),
        make_node("ZipMap", ["floats"], ["output_probability"], **keys, **ML),
    ]
    key = TensorProto.STRING if is_text else TensorProto.INT64
    row = helper.make_map_type_proto(key, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    outputs = [
        helper.make_tensor_value_info("output_label", key, [None]),
        helper.make_value_info("output_probability", helper.make_sequence_type_proto(row)),
    ]
    return model_of(nodes, [tensor("x", "f", [None, 4])], outputs).SerializeToString()


def as_ort(model, folder, level=LEVELS.ORT_ENABLE_ALL, **entries):
    bare(model, level, folder / "model.ort", **entries)
    return (folder / "model.ort").read_bytes()


@pytest.mark.parametrize("suffix", ["onnx", "ort"])
@pytest.mark.parametrize("level", [LEVELS.ORT_ENABLE_EXTENDED, LEVELS.ORT_ENABLE_ALL], ids=str)
def test_what_the_optimiser_saved(client, tmp_path, level, suffix):
    bare(fusable(), level, path := tmp_path / f"saved.{suffix}")
    assert "LayerNormalization" in [v.operator for v in client.supported_operations(path)]
    feed = {"x": noise(2, 16, 8, 8)}
    expected = bare(str(path)).run(None, feed)
    assert_same(client.load(path, device="onnxruntime").run(feed), expected)
    assert_same(client.load(path).run(feed), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["mnist", "ultraface_rfb_320"])
@pytest.mark.parametrize("style", ["", "save"], ids=["fixed", "runtime"])
def test_real_models_as_ort_files(tmp_path, name, style):
    level = LEVELS.ORT_ENABLE_EXTENDED
    entries = {"optimization.minimal_build_optimizations": style}
    file = as_ort(str(shared_file(f"models/{name}.onnx")), tmp_path, level, **entries)
    device = Device(file)
    feed = random_inputs(device.inputs)
    close = {"rtol": 1e-4, "atol": 1e-4} if style else {}
    assert_same(device.run(feed), bare(file).run(None, feed), **close)
    assert len(graph_of(device.image)) < len(file) / 2  # The weights lie where workers share them.


def test_an_ort_file_is_for_onnxruntime_within_the_limits(client, tmp_path):
    file = as_ort(nested(2), tmp_path, LEVELS.ORT_DISABLE_ALL)
    model = client.load(file)
    assert model.device == "onnxruntime" and model.run(X - 1)[0].tolist() == [0, 0, 1, 2]
    with pytest.raises(NotSupportedError, match="which are for 'onnxruntime'"):
        client.load(file, device="core")
    assert not any(verdict.supported for verdict in client.supported_operations(file, "core"))
    with pytest.raises(InvalidModelError, match="17 deep"):
        client.load(as_ort(nested(17), tmp_path, LEVELS.ORT_DISABLE_ALL))


def test_a_damaged_ort_file_is_refused_or_loads(tmp_path):
    files = [
        as_ort(x, tmp_path, LEVELS.ORT_DISABLE_ALL) for x in (nested(1), classifier([1, 2, 3]))
    ]
    draw, refused = random.Random(0), 0
    for _ in range(300):
        file = bytearray(draw.choice(files))
        for _ in range(draw.randint(1, 4)):
            file[draw.randrange(8, len(file))] = draw.choice([0, 1, 4, 127, 255])
        del file[draw.choice([len(file)] * 9 + [draw.randrange(8, len(file))]) :]
        try:
            listing.list_nodes(memoryview(file), 16)
            Device(bytes(file))
        except (InvalidModelError, NotSupportedError):
            refused += 1
    assert 50 < refused < 300


@pytest.mark.parametrize("labels", [[7, 3, 5], ["setosa", "vïrginica", ""]], ids=["ints", "text"])
@pytest.mark.parametrize("suffix", ["onnx", "ort"])
def test_a_classifier_gives_its_labels_and_a_tensor_of_probabilities(tmp_path, labels, suffix):
    file = classifier(labels)
    found = zip_maps.classes(onnx.load_from_string(file))
    assert json.loads(found.pop("output_probability.classes")) == labels and not found
    file = as_ort(file, tmp_path) if suffix == "ort" else file
    chosen, maps = bare(file).run(None, {"x": ROWS})
    device = Device(file)
    assert [spec.name for spec in device.outputs] == ["output_label", "output_probability"]
    assert device.outputs[1].shape == (None, 3)
    rows = np.float32([[row[label] for label in labels] for row in maps])
    assert_same(device.run({"x": ROWS}), [chosen, rows])


def test_the_engines_own_samples(client):
    for name in ("logreg_iris", "mul_1", "sigmoid"):
        model = client.load(path := datasets.get_example(f"{name}.onnx"))
        feed = random_inputs(model.inputs)
        expected = bare(path).run(None, feed)
        if name == "logreg_iris":
            expected[1] = np.float32([list(row.values()) for row in expected[1]])
        assert_same(model.run(feed), expected, atol=1e-6)


_FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, [4])


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (helper.make_sequence_type_proto(_FLOATS), "is a sequence"),
        (helper.make_optional_type_proto(_FLOATS), "is an optional"),
        (helper.make_map_type_proto(TensorProto.INT64, _FLOATS), "is a map"),
        (helper.make_tensor_type_proto(TensorProto.BFLOAT16, [4]), "has elements of bfloat16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_input_that_is_no_plain_tensor_is_refused_with_the_reason(client, kind, cause):
    model = model_of(
        [make_node("Neg", ["x"], ["y"])], [*IN, helper.make_value_info("z", kind)], OUT
    )
    bare(model.SerializeToString())
    with pytest.raises(NotSupportedError, match=f"input 'z' {cause}.* Export the model with"):
        client.load(model.SerializeToString(), device="onnxruntime")


def test_an_output_that_is_a_sequence_is_refused_with_the_reason(client):
    model = model_of([make_node("SequenceConstruct", ["x", "x"], ["y"])], IN, ["y"])
    with pytest.raises(NotSupportedError, match="output 'y' is a sequence"):
        client.load(model.SerializeToString())


@pytest.mark.parametrize(
    ("operator", "attributes", "cause"),
    [
        ("EPContext", {"domain": "com.microsoft", "ep_cache_context": "x.bin"}, "opens no path"),
        ("StringNormalizer", {"locale": "/nowhere"}, "locale that is a path"),
        ("Mine", {"domain": "local"}, "comes from a library, the daemon loads none"),
    ],
)
def test_what_would_open_a_path_or_load_code_is_refused(client, operator, attributes, cause):
    file = model_of([make_node(operator, ["x"], ["y"], **attributes)], IN, OUT).SerializeToString()
    with pytest.raises(trilane.TrilaneError, match=cause):
        client.load(file)


def test_session_settings_in_the_file_are_never_applied(monkeypatch, tmp_path):
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    monkeypatch.chdir(tmp_path)
    model = onnx.load_from_string(models.add())
    settings = {"session_options": {"enable_profiling": 1}}
    model.metadata_props.add(key="ort_config", value=json.dumps(settings))
    assert Device(model.SerializeToString()).run({"x": X})[0].tolist() == [1, 2, 3, 4]
    assert not os.listdir(tmp_path)


def outside(files, name, array, **entries):
    """A tensor whose data is in a file of its own."""
    stored = numpy_helper.from_array(array, name)
    files[f"parts/{name}.bin"] = stored.raw_data
    stored.ClearField("raw_data")
    stored.data_location = stored.EXTERNAL
    for key, value in {"location": f"parts/{name}.bin", **entries}.items():
        stored.external_data.add(key=key, value=value)
    return stored


def scattered(size=4096):
    """y = x + 1 + 2 + 4 + 8 + 16 + 32, each term with its data in another kind of place."""
    files = {}

    def term(name, value, dtype="f", **entries):
        return outside(files, name, np.full(size, value, dtype), **entries)

    def branch(name, *nodes, stored=()):
        return helper.make_graph(nodes, name, [], [tensor(name, "f", [size])], stored)

    body = [make_node("Constant", [], ["w"], value=term("function", 2))]
    inner = branch("inner", make_node("Identity", ["four"], ["inner"]), stored=[term("four", 4)])
    other = branch("other", make_node("Constant", [], ["other"], value=term("never", 64)))
    nodes = [
        make_node("Two", [], ["two"], domain="local"),
        make_node("If", ["yes"], ["chosen"], then_branch=inner, else_branch=other),
        make_node("Constant", [], ["eight"], value=term("constant", 8)),
        make_node("Cast", ["short"], ["wide"], to=TensorProto.FLOAT),
        make_node("Sum", ["x", "one", "two", "chosen", "eight", "sparse", "wide"], ["y"]),
    ]
    function = helper.make_function("local", "Two", [], ["w"], body, [helper.make_opsetid("", 17)])
    inputs = [tensor("x", "f", [size]), tensor("yes", bool, [])]
    model = model_of(nodes, inputs, [tensor("y", "f", [size])], functions=[function])
    bfloat16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)
    model.graph.initializer.extend([term("one", 1, length="0"), term("short", 32, bfloat16)])
    places = outside(files, "places", np.arange(size))
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(term("sparse", 16), places, [size])
    )
    return model.SerializeToString(), files, {"x": np.zeros(size, "f"), "yes": np.array(True)}


@pytest.mark.parametrize("device", ["auto", "onnxruntime"])
def test_external_data_in_every_place_and_in_a_subfolder(client, tmp_path, device):
    file, files, feed = scattered()
    (tmp_path / "parts").mkdir()
    for name, data in {"model.onnx": file, **files}.items():
        (tmp_path / name).write_bytes(data)
    assert set(client.load(tmp_path / "model.onnx", device=device).run(feed)[0]) == {63}


def test_the_weights_of_a_very_large_model_stay_out_of_its_graph(monkeypatch):
    """A graph holds 2 GiB at most. Here the thresholds are lowered in place of a model that big."""
    monkeypatch.setattr(rewrites, "MOST_INNER_BYTES", 0)
    monkeypatch.setattr(compiler, "LARGEST_OPTIMISED_BYTES", 0)
    file, files, feed = scattered()
    device = Device(file, files)
    assert set(device.run(feed)[0]) == {63}
    sparse = len(files["parts/sparse.bin"] + files["parts/places.bin"])
    assert len(graph_of(device.image)) < sparse + 2000
    table = model_of([make_node("Gather", ["t", "x"], ["y"])], [tensor("x", "i8", [1])], ["y"])
    table.graph.initializer.append(numpy_helper.from_array(np.arange(2**18), "t"))
    assert len(graph_of(Device(table.SerializeToString()).image)) < 2000


@pytest.mark.parametrize(("name", "is_packed"), [("x", False), ("past_key_values.0", True)])
def test_large_matrices_are_repacked_only_in_a_decoder(monkeypatch, name, is_packed):
    monkeypatch.setattr(rewrites, "_MOST_REPACKED_BYTES", 0)
    model = model_of(
        [make_node("MatMul", [name, "w"], ["y"])], [tensor(name, "f", [1, 512])], ["y"]
    )
    model.graph.initializer.append(numpy_helper.from_array(np.eye(512, dtype="f"), "w"))
    device, x = Device(model.SerializeToString()), np.arange(512, dtype="f")[None]
    assert (Flags.UNPACKED not in flags_of(device.image)) is is_packed
    assert np.array_equal(device.run({name: x})[0], x)


def test_a_model_that_loads_only_as_its_file_has_it():
    """With this default as a constant, the engine would find that Range gets no scalar."""
    nodes = [
        make_node("Reshape", ["x", "shape"], ["limit"]),
        make_node("Range", ["zero", "limit", "one"], ["y"]),
    ]
    inputs = [tensor("x", "i8", []), tensor("shape", "i8", [None])]
    file = model_of(nodes, inputs, ["y"], {"shape": [1], "zero": 0, "one": 1}).SerializeToString()
    assert Device(file).run({"x": np.array(3)})[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("size", [4, 4096])
@pytest.mark.parametrize("as_node", [False, True])
def test_the_engine_chooses_between_two_constants_with_one_name(size, as_node):
    model = model_of([make_node("Add", ["x", "c"], ["y"])], IN, ["y"], {"c": noise(size, 4)})
    last = numpy_helper.from_array(-noise(size, 4), "c")
    if as_node:
        model.graph.node.insert(0, make_node("Constant", [], ["c"], value=last))
    else:
        model.graph.initializer.append(last)
    file = model.SerializeToString()
    assert_same(Device(file).run({"x": X}), bare(file).run(None, {"x": X}))


def test_a_warm_up_uses_none_of_the_numbers_that_a_seed_gives(client):
    nodes = [make_node("RandomNormalLike", ["x"], ["y"], seed=3.0)]
    file = model_of(nodes, IN, OUT).SerializeToString()
    model, session = client.load(file, device="onnxruntime"), bare(file)
    for _ in range(2):
        assert_same(model.run(X), session.run(None, {"x": X}))
