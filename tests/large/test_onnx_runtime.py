"""Fresh and very large files through a daemon, compared with onnxruntime itself."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn import datasets, ensemble, linear_model, neighbors, neural_network, svm
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.zoo.exports import text
from tests.support import real_models
from tests.support.engine import LEVELS, Device, assert_same, bare, model_of
from tests.support.models import tensor
from tests.workers.backends.test_onnx_runtime_cases import cases, check_all, through

pytestmark = pytest.mark.timeout(1800)

IRIS = datasets.load_iris()
FLOWERS, SPECIES = np.float32(IRIS.data), IRIS.target_names[IRIS.target]
REVIEWS = np.array(["good film", "bad film", "très good", "bad and dull", ""], object)
COLOURS = np.array([["red", "S"], ["grün", "M"], ["red", "M"], ["blue", "L"], ["", "S"]], object)
VERDICTS = [1, 0, 1, 0, 2]
CLASSIFIERS = {
    "linear": ([StandardScaler(), linear_model.LogisticRegression()], FLOWERS, IRIS.target),
    "forest": ([ensemble.RandomForestClassifier(10, random_state=0)], FLOWERS, SPECIES),
    "boosted": ([ensemble.GradientBoostingClassifier(n_estimators=5)], FLOWERS, IRIS.target > 0),
    "support vectors": ([svm.SVC()], FLOWERS, SPECIES),
    "neighbours": ([neighbors.KNeighborsClassifier()], FLOWERS, SPECIES),
    "perceptron": ([neural_network.MLPClassifier(8, solver="lbfgs")], FLOWERS, IRIS.target),
    "texts": ([TfidfVectorizer(), linear_model.LogisticRegression()], REVIEWS, VERDICTS),
    "categories": ([OneHotEncoder(), linear_model.LogisticRegression()], COLOURS, VERDICTS),
}


def test_every_case_of_the_onnx_package(client):
    check_all(cases(), through(client))


def test_every_case_as_an_ort_file(tmp_path):
    converted = []
    for name, model, feed, _ in cases():
        try:
            bare(model.SerializeToString(), save_as=(path := tmp_path / f"{name}.ort"))
            converted.append((name, model, (path, feed), bare(str(path)).run(None, feed)))
        except Exception:
            continue  # The format has no optional types, for one.
    assert len(converted) > 0.95 * len(cases())
    check_all(converted, lambda _, given: Device(given[0].read_bytes()).run(given[1]))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_as_scikit_learn_exports_it(client, name):
    steps, rows, labels = CLASSIFIERS[name]
    fitted = make_pipeline(*steps).fit(rows, labels)
    types = [("X", StringTensorType([None, *rows.shape[1:]]))] if rows.dtype == object else None
    options = {TfidfVectorizer: {"locale": "C.UTF-8"}} if name == "texts" else None
    file = to_onnx(fitted, rows[:1], initial_types=types, options=options).SerializeToString()
    chosen, scores = bare(file).run(None, {"X": rows})
    model = client.load(file, timeout_ms=None)
    if isinstance(scores, list):
        classes = json.loads(model.metadata["output_probability.classes"])
        scores = np.float32([[row[each] for each in classes] for row in scores])
    assert_same(model.run(rows.tolist()), [chosen, scores], atol=1e-6)


@pytest.mark.parametrize("suffix", ["onnx", "ort"])
@pytest.mark.parametrize("quantised", [False, True])
def test_minilm_as_the_optimiser_saves_it(client, tmp_path, suffix, quantised):
    source, path = real_models.minilm(quantised=quantised), tmp_path / f"saved.{suffix}"
    bare(str(source), LEVELS.ORT_ENABLE_EXTENDED, path)
    model, feed = client.load(path, device="onnxruntime", timeout_ms=None), text(32, 2)
    assert_same(model.run(feed), bare(str(path)).run(None, feed))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A tensor of 2.2 GB in a file of its own, whose last row lies past 2 GiB."""
    folder, shape = tmp_path_factory.mktemp("table"), (550_000, 1000)
    values = np.memmap(folder / "table.bin", np.float32, "w+", shape=shape)
    values[[0, 300_000, -1]] = np.arange(3000).reshape(3, -1)
    values.flush()
    stored = onnx.TensorProto(name="table", data_type=onnx.TensorProto.FLOAT, dims=shape)
    stored.data_location = stored.EXTERNAL
    stored.external_data.add(key="location", value="table.bin")
    yield folder, stored
    shutil.rmtree(folder)


@pytest.mark.parametrize("device", ["onnxruntime", "auto"])
@pytest.mark.parametrize("operator", ["Gather", "MatMul"])
def test_one_external_tensor_of_over_2_gib(client, table, device, operator):
    folder, stored = table
    x = np.array([0, 300_000, 549_999]) if operator == "Gather" else np.eye(1000, 1, dtype="f")
    nodes = [make_node(operator, ["table", "x"], ["y"])]
    model = model_of(nodes, [tensor("x", x.dtype, x.shape)], ["y"])
    model.graph.initializer.append(stored)
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    expected = bare(str(path)).run(None, {"x": x})
    assert expected[0].any()
    with client.load(path, device=device, timeout_ms=None, warm=[]) as loaded:
        assert_same(loaded.run(x), expected)
