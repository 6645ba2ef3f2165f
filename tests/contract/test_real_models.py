"""Trained models through the daemon: right when undisturbed, and the same bytes when not."""

import numpy as np
import pytest

from tests.support import real_models
from tests.support.models import X
from tests.support.waiting import until
from trilane import InvalidDataError, RequestStatus


def picture(*shape):
    return lambda names: {names[0]: np.random.default_rng(0).random(shape, np.float32)}


def sentences(batch, length):
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    mask = (np.arange(length) < length - 3 * np.arange(batch)[:, None]).astype(np.int64)
    return lambda names: dict(zip(names, (ids, mask, ids * 0), strict=True))


@pytest.mark.parametrize(
    ("source", "make_inputs"),
    [
        (real_models.resnet18, picture(1, 3, 224, 224)),
        (real_models.minilm, sentences(3, 77)),
        (lambda: real_models.shared_file("models/mnist.onnx"), picture(1, 1, 28, 28)),
        (lambda: real_models.shared_file("models/ultraface_rfb_320.onnx"), picture(1, 3, 240, 320)),
    ],
    ids=["resnet18", "minilm", "mnist", "ultraface"],
)
def test_it_matches_onnxruntime_and_preemption_changes_no_byte(client, add, source, make_inputs):
    source = source()
    model = client.load(source, device="core", priority="low", timeout_ms=None)
    inputs = make_inputs([spec.name for spec in model.inputs])
    undisturbed = model.run(inputs)
    expected = real_models.onnxruntime_session(source).run(None, inputs)
    for ours, theirs in zip(undisturbed, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * np.abs(theirs).max())

    def preempted():
        jobs = [model.submit(inputs) for _ in range(4)]
        while not jobs[-1].done():
            until(lambda: all(job.status is not RequestStatus.PAUSED for job in jobs))
            add.run(X, priority="high")
        return [job.result() for job in jobs if job.result().preemptions]

    for result in until(preempted):
        assert [a.tobytes() for a in result] == [a.tobytes() for a in undisturbed]


def test_values_that_the_model_cannot_take_fail_their_request_only(client):
    model = client.load(real_models.minilm(), device="core", timeout_ms=None)
    ones = np.ones((1, 8), np.int64)
    with pytest.raises(InvalidDataError, match="99999"):
        model.run(ones * 99999, ones, ones * 0)
    assert model.run(ones, ones, ones * 0)[0].shape == (1, 8, 384)
