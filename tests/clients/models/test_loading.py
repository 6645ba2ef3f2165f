"""Model files as people really have them."""

import io
import os
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper

import trilane
from tests.support import models
from tests.support.models import X
from tests.support.waiting import until
from trilane import InvalidModelError

ADD = models.add()


def answers(client, source):
    with client.load(source, device="core", timeout_ms=None) as model:
        return model.run(X)[0].tolist() == [1, 2, 3, 4]


def save_with_external_data(path, location="weights.bin"):
    model = onnx.load_from_string(models.add(np.ones(4)))
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    model = onnx.load(path, load_external_data=False)
    (entry,) = (e for e in model.graph.initializer[0].external_data if e.key == "location")
    entry.value = location
    path.write_bytes(model.SerializeToString())


class GivesBytes:
    def __bytes__(self):
        return ADD


@pytest.mark.parametrize("source", [ADD, bytearray(ADD), memoryview(ADD), GivesBytes()], ids=type)
def test_from_bytes(client, source):
    assert answers(client, source)


@pytest.mark.parametrize(
    "name",
    ["my model.onnx", "模型.ONNX", "add.tflite", "add", os.fsdecode(b"\xff.onnx"), "n" * 250],
)
def test_the_name_of_the_file_does_not_matter(client, tmp_path, name):
    (tmp_path / name).write_bytes(ADD)
    assert answers(client, tmp_path / name) and answers(client, str(tmp_path / name))


def test_a_tilde_a_link_a_relative_path_and_a_read_only_folder(client, tmp_path, monkeypatch):
    (tmp_path / "real.onnx").write_bytes(ADD)
    (tmp_path / "link.onnx").symlink_to("real.onnx")
    tmp_path.chmod(0o555)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert answers(client, "~/link.onnx") and answers(client, "real.onnx")
    assert client.load("link.onnx").name == "link"


def test_external_data_beside_the_model_or_behind_a_hubs_links(client, tmp_path):
    save_with_external_data(tmp_path / "blobs" / "model.onnx")
    assert answers(client, tmp_path / "blobs" / "model.onnx")

    (tmp_path / "shortcut.onnx").symlink_to("blobs/model.onnx")
    assert answers(client, tmp_path / "shortcut.onnx")

    (tmp_path / "snapshot").mkdir()
    for name, blob in (("model.onnx", "a1"), ("weights.bin", "b2")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    assert answers(client, tmp_path / "snapshot" / "model.onnx")


@pytest.mark.parametrize("location", ["../secret", "{root}/secret", "link"])
def test_external_data_outside_the_folder_is_refused(client, tmp_path, location):
    (tmp_path / "secret").write_bytes(bytes(16))
    save_with_external_data(tmp_path / "m" / "model.onnx", location.format(root=tmp_path))
    (tmp_path / "m" / "link").symlink_to("../secret")
    with pytest.raises(InvalidModelError, match="outside the model's folder"):
        client.load(tmp_path / "m" / "model.onnx")


def test_missing_external_data_is_named(client, tmp_path):
    path = tmp_path / "model.onnx"
    save_with_external_data(path, "lost.bin")
    with pytest.raises(InvalidModelError, match=r"'lost\.bin' does not exist"):
        client.load(path)
    with pytest.raises(InvalidModelError, match=r"'lost\.bin'.*by its path"):
        client.load(path.read_bytes())


def checkpoint():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"<!DOCTYPE html><html><body>404</body></html>", "HTML"),
        (b"", "empty"),
        (ADD[:-9], "truncated"),
        (checkpoint(), "PyTorch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_refused_with_the_cause(client, tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InvalidModelError, match=rf"cannot load '.*m\.onnx': .*{cause}"):
        client.load(tmp_path / "m.onnx")
    assert answers(client, ADD)


def test_a_path_that_is_no_file_is_refused_with_the_cause(client, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (
        (".", "folder"),
        ("nope", "does not exist"),
        ("pipe", "pipe"),
        ("\0", "null"),
    ):
        with pytest.raises(InvalidModelError, match=cause):
            client.load(tmp_path / name)


def test_unsupported_operators_are_named_with_their_nodes(client):
    nodes = [
        helper.make_node("Binarizer", ["x"], ["d"], "first", domain=models.BEYOND_THE_CORE),
        helper.make_node("Normalizer", ["d"], ["y"], "second", domain=models.BEYOND_THE_CORE),
    ]
    io_specs = [models.tensor("x", "float32", [3, 2])], [models.tensor("y", "float32", [3, 2])]
    with pytest.raises(trilane.NotSupportedError, match=r"Binarizer.*first.*Normalizer.*second"):
        client.load(models.build(nodes, *io_specs), device="core")


def test_too_many_tensors_are_refused(client):
    names = [f"y{i}" for i in range(257)]
    source = models.build(
        [helper.make_node("Relu", ["x"], [name]) for name in names],
        [models.tensor("x", "float32", [1])],
        [models.tensor(name, "float32", [1]) for name in names],
    )
    with pytest.raises(trilane.TrilaneError, match=r"257.*256"):
        client.load(source, device="core")


def nested(depth):
    """Relu within so many levels of If."""
    y = [models.tensor("y", "float32", [4])]
    node = helper.make_node("Relu", ["x"], ["y"])
    for _ in range(depth):
        plain = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "else", [], y)
        branches = {"then_branch": helper.make_graph([node], "then", [], y), "else_branch": plain}
        node = helper.make_node("If", ["yes"], ["y"], **branches)
    return models.build([node], [models.tensor("x", "float32", [4])], y, yes=True)


def test_cycles_and_deep_nesting_are_refused(client):
    with pytest.raises(InvalidModelError, match=r"17 deep, .* max_model_nesting of 16"):
        client.load(nested(17))
    nodes = [helper.make_node("Add", ["x", "z"], ["y"]), helper.make_node("Relu", ["y"], ["z"])]
    io_specs = [models.tensor("x", "float32", [4])], [models.tensor("y", "float32", [4])]
    with pytest.raises(InvalidModelError, match="cycle"):
        client.load(models.build(nodes, *io_specs))
    with pytest.raises(InvalidModelError, match="the limit is"):
        client.load(models.add(shape=(2**40,)))


def test_the_size_of_a_model_and_of_all_a_clients_models_is_limited(serve):
    client = serve(max_model_mb=2, max_client_models_mb=3).connect()
    with pytest.raises(trilane.ResourceExhaustedError, match="max_model_mb"):
        client.load(models.add(np.zeros(2**20), [2**20]))
    source = models.add(np.zeros(400_000), [400_000])
    with client.load(source), pytest.raises(RuntimeError, match="max_client_models_mb of 3"):
        client.load(source)
    assert client.load(source)


@pytest.mark.parametrize(
    ("source", "options", "error", "complaint"),
    [
        (42, {}, trilane.InvalidArgumentError, "a path, bytes or a Graph, got a int"),
        (ADD, {"device": "npu"}, trilane.NotSupportedError, "no device 'npu'.*'core'"),
        (ADD, {"warm": ["hot"]}, trilane.InvalidArgumentError, "warm must be one of"),
        (ADD, {"load_timeout_ms": 0}, trilane.InvalidArgumentError, "load_timeout_ms"),
        (ADD, {"load_timeout_ms": 0.001}, trilane.RequestTimeoutError, "load_timeout_ms"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options(client, source, options, error, complaint):
    with pytest.raises(error, match=complaint):
        client.load(source, **options)


def test_a_model_that_is_dropped_is_unregistered(daemon, client):
    client.load(models.add(), device="core").run(X)
    until(lambda: not daemon.stats()["models"])
