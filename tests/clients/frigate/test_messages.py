"""Whatever a caller sends gets a reply, and costs the other callers nothing."""

import json

import numpy as np
import pytest
import zmq
from numpy.testing import assert_allclose

from tests.support.detectors import noise, small_yolo, small_yolo_rows
from tests.support.frigate import Bridge, StandIn, daemon_footprint, rows_of
from tests.support.waiting import until

HEADER = {"shape": [1, 3, 8, 16], "dtype": "float32", "model_type": "yologeneric"}
PIXELS = bytes(3 * 8 * 16 * 4)
SHAPES = [], [384], [1, 3, -1, 16], [-1, -3, 8, 16], [2**40] * 4, [10**400, 3, 8, 16], [1] * 10_000
SHAPES += [1, 3, 8.5, 16], [True, 3, 8, 16], "1,3,8,16", None, [2, 3, 8, 8], [1, 4, 6, 16]
HEADERS = b"", b"{", b"\xff\xfe{", b"null", b"[1]", b"{}", b"[" * 60_000, b"9" * 9000, bytes(2**20)
MALFORMED = [
    *([header, PIXELS] for header in HEADERS),
    *([HEADER | {"shape": shape}, PIXELS] for shape in SHAPES),
    *([HEADER | {"dtype": dtype}, PIXELS] for dtype in ("object", "O", "V4", "int32", 4, None)),
    *([HEADER | {"model_type": kind}, PIXELS] for kind in (None, [], "\ud800", "x" * 9000)),
    *([HEADER, pixels] for pixels in (b"", PIXELS[:-1], PIXELS[:-4], PIXELS * 2)),
    [HEADER | {"shape": [1, 3, 0, 16]}, b""],
    [b""],
    [b"", b"", b""],
    [HEADER],
    [HEADER, PIXELS, PIXELS],
    [HEADER, *[b"x"] * 1000],
]


@pytest.fixture(scope="module")
def bridge(shared_daemon):
    with Bridge(shared_daemon.address, small_yolo()) as bridge:
        bridge.logs("is ready at")
        yield bridge


@pytest.fixture
def frigate(bridge):
    with StandIn(bridge.endpoint) as frigate:
        yield frigate


def assert_detects(frigate):
    assert_allclose(frigate.detect(noise(0)), small_yolo_rows(noise(0)), atol=1e-5)


def lines_with(text, bridge, frigate):
    """Count them once the log has caught up, which a later line shows."""
    frigate.ask({"model_request": True, "model_name": (mark := f"mark-{len(bridge.log)}")})
    bridge.logs(mark)
    return sum(text in line for line in bridge.log.splitlines())


def test_each_malformed_message_gets_no_detections(bridge, frigate):
    for message in MALFORMED:
        assert frigate.ask(*message) == bytes(480)
        assert_detects(frigate)
    assert lines_with("malformed", bridge, frigate) and not lines_with(
        "unexpected", bridge, frigate
    )
    assert max(map(len, bridge.log.splitlines())) < 500


@pytest.mark.parametrize("model_type", ["yolox", "yolonas", "dfine", "rfdetr"])
def test_another_type_is_refused_in_the_log_once(bridge, frigate, model_type):
    for _ in range(50):
        assert frigate.ask(HEADER | {"model_type": model_type}, PIXELS) == bytes(480)
    assert lines_with(f"{model_type!r} is not supported", bridge, frigate) == 1


def test_wrong_settings_are_named_in_the_log_once(bridge):
    frigate = bridge.stand_in(input_tensor="nhwc", input_dtype="int")
    for seed in range(5):
        assert not len(frigate.detect(noise(seed, 320, 320)))
    remedy = "set `width: 16` and `height: 8` and `input_dtype: float`"
    assert lines_with(remedy, bridge, frigate) == 1


def test_any_name_gets_the_model_and_is_no_path(bridge, frigate, tmp_path):
    for name in ("other.onnx", "other.onnx", str(tmp_path / "x"), "a\nforged", "\udcff", None, [1]):
        header = {"model_name": name}
        assert all(json.loads(frigate.ask(header | {"model_request": True})).values())
        assert all(json.loads(frigate.ask(header | {"model_data": True}, small_yolo())).values())
        assert_detects(frigate)
    assert lines_with("'other.onnx', and gets 'detector'", bridge, frigate) == 1
    assert not list(tmp_path.iterdir()) and "\nforged" not in bridge.log


def test_an_upload_of_another_model_is_refused(bridge, frigate):
    refusal = {"model_saved": False, "model_loaded": False}
    for rest in ([small_yolo(dynamic=True)], [small_yolo()[::-1]], [b""], [], [b"a", b"b"]):
        assert json.loads(frigate.ask({"model_data": True}, *rest)) == refusal
        assert_detects(frigate)
    assert lines_with("Refused an upload", bridge, frigate) == 1


@pytest.mark.parametrize("envelope", [[], [b""], [b"proxy", b"request", b""]])
def test_a_reply_has_its_requests_envelope(frigate, envelope):
    frigate.new_socket(zmq.DEALER)
    frigate.send(*envelope, *frigate.frame(noise(0)))
    *returned, reply = frigate.socket.recv_multipart()
    assert returned == envelope
    assert_allclose(rows_of(reply), small_yolo_rows(noise(0)), atol=1e-5)


def test_callers_that_leave_or_never_read_hold_up_no_other(bridge, frigate):
    with StandIn(bridge.endpoint) as rude:
        for _ in range(50):
            rude.send(*rude.frame(noise(1)))
            rude.new_socket()
        rude.new_socket(zmq.DEALER)
        for count in range(3000):
            rude.send(b"", *rude.frame(noise(1)))
            if count % 100 == 0:
                assert_detects(frigate)


def test_endless_new_faults_do_not_fill_the_log(start, daemon):
    bridge = start(daemon, small_yolo())
    frigate = bridge.stand_in()
    for number in range(500):
        frigate.ask({"model_request": True, "model_name": number})
    assert bridge.stop() == 0 and "more are left out" in bridge.log
    assert len(bridge.log.splitlines()) < 110


def test_a_thousand_handshakes_leave_nothing_behind(start, serve):
    """Each is on a new socket, with a name of its own and a frame. One in ten has an upload."""
    daemon, upload = serve(), bytes(2**20)
    bridge = start(daemon, small_yolo())
    frigate = bridge.stand_in()

    def shake_hands(numbers):
        for number in numbers:
            frigate.new_socket()
            frigate.name = f"{number:02000}"
            assert frigate.handshake() and len(frigate.detect(noise(0)))
            if number % 10 == 0:
                assert frigate.upload(small_yolo()) and not frigate.upload(upload)
        frigate.socket.close()

    def footprints():
        return np.array([bridge.footprint(), daemon_footprint(daemon)])

    shake_hands(range(200))
    limits = footprints() + np.array([0, 1.5])
    shake_hands(range(200, 1200))
    until(lambda: (footprints() <= limits).all(), f"descriptors and MB are within {limits}")
    assert [model["references"] for model in daemon.stats()["models"]] == [1]
