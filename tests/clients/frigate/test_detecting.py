"""The boxes that a stand-in for Frigate gets, against those of onnxruntime and LiteRT."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support import detectors
from tests.support.detectors import TENSORFLOW_1, TENSORFLOW_2, noise, small_yolo, small_yolo_rows
from tests.support.frigate import AXES
from tests.support.waiting import until

PIXELS = {"input_tensor": "nhwc", "input_dtype": "int"}
WHITE = np.full_like(noise(0), 255)


def ready(bridge, **config):
    frigate = bridge.stand_in(**config)
    assert frigate.handshake()
    return frigate


@pytest.mark.parametrize("transposed", [False, True])
def test_a_trained_detector_as_yolo(start, daemon, transposed):
    picture = detectors.faces()
    frigate = ready(start(daemon, detectors.ultraface_as_yolo(transposed=transposed)))
    assert_same_faces(frigate.detect(picture), detectors.ultraface_rows(picture))


@pytest.mark.parametrize("order", [TENSORFLOW_1, TENSORFLOW_2])
def test_a_trained_detector_as_ssd(start, daemon, order):
    picture = detectors.faces()
    frigate = ready(start(daemon, detectors.ultraface_as_ssd(order)), model_type="ssd", **PIXELS)
    rows = frigate.detect(picture)
    assert_same_faces(rows, detectors.ssd_rows(detectors.ultraface_as_ssd(), picture))
    assert_same_faces(rows, detectors.ultraface_rows(picture))
    assert max(daemon.stats()["models"], key=lambda model: model["id"])["device"] == "core"


def assert_same_faces(rows, expected):
    assert len(expected) == 3
    assert_allclose(rows, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("order", "device"), [(TENSORFLOW_1, "auto"), (TENSORFLOW_2, "core"), (TENSORFLOW_2, "litert")]
)
def test_a_quantised_ssd(start, daemon, order, device):
    bridge = start(daemon, detectors.small_ssd(order), device=device)
    frigate = ready(bridge, model_type="ssd", **PIXELS)
    for seed in range(5):
        # Engines break ties in different ways, so each box has a score of its own.
        table = noise(seed).reshape(48, 8)
        table[:, 5:] = np.random.default_rng(seed).permutation(256)[:144].reshape(48, 3)
        picture = table.reshape(8, 16, 3)
        expected = detectors.ssd_rows(detectors.small_ssd(), picture)
        assert len(expected) > 10
        assert_allclose(frigate.detect(picture), expected, atol=1e-5)


def test_a_quantised_yolo(start, daemon):
    frigate, picture = ready(start(daemon, detectors.small_int8_yolo()), **PIXELS), noise(0)
    table = picture.reshape(8, 48).T / 255 * [16, 8, 16, 8, 1, 1, 1, 1]
    assert_allclose(frigate.detect(picture), detectors.yolo_rows(table, 8, 16), atol=1e-5)


def test_a_model_with_open_shapes_takes_any_size(start, daemon):
    frigate = ready(start(daemon, small_yolo(dynamic=True)))
    for picture in (noise(0), noise(1, 24, 32)):
        assert_allclose(frigate.detect(picture), small_yolo_rows(picture), atol=1e-5)


def test_detectors_of_every_layout_share_an_endpoint(start, daemon):
    bridge = start(daemon, small_yolo(), endpoint="tcp://127.0.0.1:*")
    frigates = [ready(bridge, input_tensor=layout) for layout in AXES]

    def watch(number):
        for seed in range(number * 50, number * 50 + 50):
            rows = frigates[number].detect(noise(seed))
            assert_allclose(rows, small_yolo_rows(noise(seed)), atol=1e-5)

    with ThreadPoolExecutor(len(frigates)) as threads:
        list(threads.map(watch, range(len(frigates))))


def running(daemon):
    return [row["priority"] for row in daemon.stats()["workers"] if row["state"] == "running"]


@pytest.mark.parametrize(("options", "lane"), [({}, "high"), ({"priority": "mid"}, "mid")])
def test_frames_suspend_low_work(start, daemon, work, options, lane):
    frigate = ready(start(daemon, small_yolo(slow=True), **options))
    job = daemon.start_endless(work, priority="low")
    assert_allclose(frigate.detect(noise(0)), small_yolo_rows(noise(0)), atol=1e-5)
    frigate.send(*frigate.frame(WHITE))
    until(lambda: running(daemon) == [lane])
    assert job.cancel()


def test_a_frame_that_is_too_slow_is_answered_and_stopped(start, daemon):
    bridge = start(daemon, small_yolo(slow=True), timeout_ms=200)
    frigate = ready(bridge)
    for _ in range(2):
        assert not len(frigate.detect(WHITE))
        daemon.settled()
    until(lambda: len(frigate.detect(noise(0))))
    bridge.logs("`request_timeout_ms`")
    assert bridge.stop() == 0 and bridge.log.count("`request_timeout_ms`") == 1


def test_a_slow_caller_holds_up_no_other(start, serve):
    daemon = serve(cores=2, spread=False)
    bridge = start(daemon, small_yolo(slow=True))
    slow, other = ready(bridge), ready(bridge)
    slow.send(*slow.frame(WHITE))
    until(lambda: running(daemon))
    assert other.handshake()
    assert_allclose(other.detect(noise(0)), small_yolo_rows(noise(0)), atol=1e-5)
    assert running(daemon) and not slow.socket.poll(0)
