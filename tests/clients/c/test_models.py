"""Model files that are loaded from C."""

import os
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.clients.c.test_requests import INSTALLED
from tests.support import models, tflite_files
from tests.support.real_models import onnxruntime_session
from trilane.cli import architectures

SETTINGS = {
    "model": [INSTALLED[0], "rotation=tests.support.python_models:rotation"],
    "max_model_mb": 64,
}


def test_tensors_are_described(daemon, run, tmp_path):
    nodes = [
        helper.make_node("Conv", ["image", "weights"], ["map"]),
        helper.make_node("Not", ["flag"], ["größe"]),
    ]
    inputs = [models.tensor("image", "f", ["n", 3, 8, 8]), models.tensor("flag", bool, [])]
    outputs = [models.tensor("map", "f", ["n", 2, 8, 8]), models.tensor("größe", bool, [])]
    source = models.build(nodes, inputs, outputs, weights=np.ones((2, 3, 1, 1), "f"))
    (path := tmp_path / "two.onnx").write_bytes(source)
    assert run(daemon, "describes", path, DEVICE="onnxruntime").splitlines()[1] == "onnxruntime"
    assert run(daemon, "describes", path).splitlines() == [
        "ok: ",
        "core",
        "in image float32 rank 4 [ -1 3 8 8 ] 0 bytes 'NCHW' 0 0",
        "in flag bool rank 0 [ ] 1 bytes '' 0 0",
        "out map float32 rank 4 [ -1 2 8 8 ] 0 bytes 'NCHW' 0 0",
        "out größe bool rank 0 [ ] 1 bytes '' 0 0",
    ]


def test_a_tflite_files_quantisation_is_described(daemon, run, tmp_path):
    given = tflite_files.given(np.zeros((2, 3), np.int8), (0.5, -100))
    model, _ = tflite_files.one_operator(
        "RELU", [given], [tflite_files.result(np.int8, (0.5, -100))]
    )
    (path := tmp_path / "relu.tflite").write_bytes(tflite_files.pack(model))
    assert run(daemon, "describes", path).count("int8 rank 2 [ 2 3 ] 6 bytes '' 0.5 -100\n") == 2
    assert "'absent'" in run(daemon, "describes", path, SIGNATURE="absent").splitlines()[0]


@pytest.fixture
def transform(daemon, run, tmp_path):
    def transform(path, x, **options):
        x.tofile(tmp_path / "in")
        run(daemon, "transforms", path, tmp_path / "in", tmp_path / "out", **options)
        return np.fromfile(tmp_path / "out", x.dtype)

    return transform


def test_a_network_with_a_file_for_each_weight_gives_what_onnxruntime_does(transform, tmp_path):
    source = architectures.resnet18(size=32)
    options = {"save_as_external_data": True, "all_tensors_to_one_file": False}
    onnx.save(onnx.load_from_string(source), tmp_path / "net.onnx", **options)
    assert len(list(tmp_path.iterdir())) > 16
    x = np.random.default_rng(0).random((1, 3, 32, 32), np.float32)
    session = onnxruntime_session(source)
    (expected,) = session.run(None, {session.get_inputs()[0].name: x})
    got = transform("net.onnx", x, cwd=tmp_path)
    np.testing.assert_allclose(got, expected.ravel(), atol=1e-4 * abs(expected).max())


def test_complex_numbers(transform):
    x = np.array([1, 2j, 3 + 4j])
    np.testing.assert_array_equal(transform("rotation", x).view("complex64"), [*x * 1j] * 2)


def test_a_file_name_need_not_be_short_or_text(transform, tmp_path):
    (path := tmp_path / os.fsdecode(b"\xff" + b"a" * 200 + b".onnx")).write_bytes(models.add())
    np.testing.assert_array_equal(transform(path, models.X), models.X + 1)


def test_links_into_a_hubs_cache_are_followed(daemon, run, folder, tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    for number, name in enumerate(("external.onnx", "factor.bin")):
        shutil.copy(folder / name, tmp_path / f"blobs/{number}")
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{number}")
    assert run(daemon, "describes", tmp_path / "snapshot/external.onnx").startswith("ok")


@pytest.mark.parametrize(
    ("how", "words"),
    [("absent", "No such file"), ("link", "outside its folder"), ("pipe", "a pipe")],
)
def test_bad_external_data_is_refused(how, words, daemon, run, folder, tmp_path):
    (inner := tmp_path / "model").mkdir()
    shutil.copy(folder / "external.onnx", inner)
    if how == "link":  # Its path begins as the folder's does.
        (inner / "factor.bin").symlink_to(shutil.copy(folder / "factor.bin", f"{inner}-secret"))
    elif how == "pipe":
        os.mkfifo(inner / "factor.bin")
    output = run(daemon, "describes", inner / "external.onnx")
    assert output.startswith("invalid_model: cannot load") and words in output


def test_bad_files_are_refused(daemon, run, tmp_path):
    (tmp_path / "junk").write_bytes(b"junk" * 10)
    (tmp_path / "large").touch()
    os.truncate(tmp_path / "large", 65 * 2**20)
    for name, code, words in [
        ("absent", "invalid_model", "No such file"),
        (".", "invalid_model", "a folder"),
        ("junk", "invalid_model", "'junk'"),
        ("a" * 5000, "invalid_model", "cannot load"),
        ("large", "resource_exhausted", "max_model_mb of 64"),
    ]:
        output = run(daemon, "describes", name, cwd=tmp_path)
        assert output.startswith(f"{code}: ") and words in output
