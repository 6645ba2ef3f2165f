"""A real ``trilane frigate``, and a stand-in for Frigate, which the tests cannot run."""

import contextlib
import json
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import psutil
import zmq

from tests.support.daemon import TRILANE, flags
from tests.support.waiting import PATIENCE_S, until

PATIENCE_MS = PATIENCE_S * 1000
AXES = {"nhwc": (0, 1, 2, 3), "nchw": (0, 3, 1, 2), "hwnc": (1, 2, 0, 3), "hwcn": (1, 2, 3, 0)}


class Bridge:
    """Serves a model's bytes as "detector". It must end well on SIGTERM, and log no traceback.

    Its time limit is long unless one is given, so that a busy machine loses no frame.
    """

    def __init__(self, address, model, **options):
        self._stack = contextlib.ExitStack()
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="tl-", dir="/tmp"))
        self.folder = Path(folder)
        (self.folder / "detector").write_bytes(model)
        defaults = {"endpoint": f"ipc://{folder}/socket", "timeout_ms": PATIENCE_MS}
        self.options = {"address": address, "model": self.folder / "detector"} | defaults | options
        self.process = None

    def __enter__(self):
        with self._stack:
            self._stack.callback(self.kill)
            self.start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, error_type, *_):
        with self._stack:
            if error_type is None and self.process.poll() is None:
                assert self.stop() == 0, self.log
            assert error_type or not any(x in self.log for x in ("Traceback", "unexpected"))

    @property
    def command(self):
        return [*TRILANE, "frigate", *flags(self.options)]

    def start(self):
        """Return once it listens."""
        with open(self.folder / "log", "w") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, start_new_session=True
            )
        self.endpoint = self.logs("Listening at ").split()[-1]

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(PATIENCE_S)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def logs(self, text):
        """The first line of the log that has this text, once there is one."""

        def find():
            has_ended = self.process.poll() is not None
            line = next((line for line in self.log.splitlines() if text in line), None)
            assert line or not has_ended, self.log
            return line

        return until(find, f"the log has {text!r}")

    def stand_in(self, **config):
        return self._stack.enter_context(StandIn(self.endpoint, **config))

    def footprint(self):
        return _footprint([self.process.pid])


def daemon_footprint(daemon):
    """That of its broker and its workers. The compilers' fork server comes and goes."""
    workers = daemon.settled()["workers"]
    return _footprint([daemon.process.pid, *(worker["pid"] for worker in workers)])


def _footprint(pids):
    """Descriptors, and resident MB that are anonymous or shared. Pages of files come and go."""
    lines = (Path(f"/proc/{pid}/status").read_text().splitlines() for pid in pids)
    rows = [line.split() for each in lines for line in each]
    kb = sum(int(row[1]) for row in rows if row[0] in ("RssAnon:", "RssShmem:"))
    return np.array([sum(psutil.Process(pid).num_fds() for pid in pids), kb / 1000])


class StandIn:
    """Speaks as one of Frigate's ZeroMQ detectors does. The options are Frigate's settings."""

    def __init__(
        self,
        endpoint,
        *,
        path="/config/detector",
        model_type="yologeneric",
        input_tensor="nchw",
        input_dtype="float",
        request_timeout_ms=2 * PATIENCE_MS,
    ):
        self.endpoint, self.name, self.model_type = endpoint, Path(path).name, model_type
        self.input_tensor, self.input_dtype = input_tensor, input_dtype
        self.request_timeout_ms, self.timeouts = request_timeout_ms, 0
        self._context, self.socket = zmq.Context(), None
        self.new_socket()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._context.destroy(linger=0)

    def new_socket(self, kind=zmq.REQ):
        if self.socket is not None:
            self.socket.close()
        self.socket = self._context.socket(kind)
        self.socket.linger, self.socket.sndtimeo = 0, self.request_timeout_ms
        self.socket.connect(self.endpoint)

    def send(self, *parts):
        self.socket.send_multipart(
            [json.dumps(x).encode() if type(x) is dict else x for x in parts]
        )

    def receive(self, wait_ms=30_000):
        self.socket.rcvtimeo = wait_ms
        (reply,) = self.socket.recv_multipart()
        return reply

    def ask(self, *parts):
        self.send(*parts)
        return self.receive()

    def handshake(self):
        """Whether the model is ready, without an upload."""
        reply = json.loads(self.ask({"model_request": True, "model_name": self.name}))
        return reply["model_available"] is True and reply["model_loaded"] is True

    def upload(self, content):
        reply = json.loads(self.ask({"model_data": True, "model_name": self.name}, content))
        return reply["model_saved"] is True and reply["model_loaded"] is True

    def frame(self, picture):
        """The message for a picture of uint8 (height, width, 3)."""
        pixels = picture[None].transpose(AXES[self.input_tensor])
        if self.input_dtype != "int":
            pixels = pixels.astype(np.float32) / (255 if self.input_dtype == "float" else 1)
        header = {"shape": pixels.shape, "dtype": pixels.dtype.name, "model_type": self.model_type}
        return header, pixels.tobytes()

    def detect(self, picture):
        """The detections. After a timeout there are none, and it starts again on a new socket."""
        self.send(*self.frame(picture))
        try:
            return rows_of(self.receive(self.request_timeout_ms))
        except zmq.Again:
            self.timeouts += 1
            self.new_socket()
            assert self.handshake()
            return np.zeros((0, 6), np.float32)


def rows_of(reply):
    """The rows of a reply before its padding, which must be all zeros."""
    rows = np.frombuffer(reply, np.float32).reshape(20, 6)
    count = np.count_nonzero(rows[:, 1])
    assert not rows[count:].any()
    return rows[:count]
