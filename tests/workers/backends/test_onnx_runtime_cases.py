"""Each of the onnx package's cases that onnxruntime runs gives the same bytes on its device."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from tests.support.engine import Device, assert_same, bare
from trilane.runtime.errors import NotSupportedError

FEWEST_RUNS = 1450
"""onnxruntime 1.31.1 runs 1,476 of the cases, and 1.32 runs 1,676."""


def as_fed(value):
    value = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    return np.asarray(value) if isinstance(value, np.generic) else value


@functools.cache
def cases():
    """The name, model, inputs and the engine's outputs, for each case that the engine runs."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        published = load_model_tests(kind="node")
    found = []
    for case in published:
        given = zip(case.model.graph.input, case.data_sets[0][0], strict=True)
        feed = {info.name: as_fed(value) for info, value in given}
        try:
            expected = bare(case.model.SerializeToString()).run(None, feed)
        except Exception:
            continue
        found.append((case.name, case.model, feed, expected))
    assert len(found) >= FEWEST_RUNS
    return found


def check_all(chosen, run):
    """A case is refused, with the reason, only if an input or output is no tensor."""
    wrong = {}
    for name, model, feed, expected in chosen:
        edges = (*model.graph.input, *model.graph.output)
        try:
            assert_same(run(model.SerializeToString(), feed), expected)
        except Exception as error:
            is_exception = not all(info.type.HasField("tensor_type") for info in edges)
            says_why = isinstance(error, NotSupportedError) and "only plain tensors" in str(error)
            if not (is_exception and says_why):
                wrong[name] = repr(error)[:300]
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())


def through(client):
    def run(file, feed):
        with client.load(file, device="onnxruntime", timeout_ms=None, warm=[]) as model:
            return list(model.run(feed))

    return run


def test_every_case_in_this_process():
    check_all(cases(), lambda file, feed: Device(file).run(feed))


def test_every_kind_of_input_and_output_through_the_daemon(client):
    """The tests in tests/large send all the cases this way."""

    def kind(value):
        if not isinstance(value, np.ndarray):
            return type(value)
        return value.dtype, value.ndim == 0, value.size == 0

    by_kind = {}
    for case in cases():
        _, _, feed, expected = case
        for side, values in enumerate((feed.values(), expected)):
            for value in values:
                by_kind.setdefault((side, kind(value)), case)
    check_all({case[0]: case for case in by_kind.values()}.values(), through(client))
