"""Models whose inputs tell them what to do, in Python and on plug-in accelerators.

Each doubles its rows. A row that begins with one of the orders below makes it do that first. The
environment's ``SCRIPT_FOLDER`` has the gate, and a log of the runs.
"""

import ctypes
import json
import os
import time
from pathlib import Path

import numpy as np

import trilane
from tests.support.waiting import until
from trilane import TensorSpec, backend

WAIT, REFUSE, CRASH, HANG = -1, -2, -3, -4
_ROWS = [TensorSpec("x", [None, None], "float32")], [TensorSpec("y", [None, None], "float32")]


def rows(*firsts, width=2):
    return np.repeat(np.float32(firsts)[:, None], width, axis=1)


class Script:
    """The test's side."""

    def __init__(self, folder):
        self._gate, self._log = folder / "open", folder / "log"
        self.env = {"SCRIPT_FOLDER": str(folder)}
        self.reset()

    def reset(self):
        self._gate.unlink(missing_ok=True)
        self._log.write_text("")

    def open_gate(self):
        self._gate.touch()

    def runs(self):
        """The first element of each row of each run that has begun, trial runs aside."""
        lines = self._log.read_text().split("\n")[:-1]
        return [run for run in map(json.loads, lines) if any(run)]

    def await_runs(self, count):
        return until(lambda: len(runs := self.runs()) >= count and runs, f"{count} runs began")


def _double(x):
    folder, firsts = Path(os.environ["SCRIPT_FOLDER"]), x[:, 0].tolist()
    with open(folder / "log", "a") as log:
        log.write(json.dumps(firsts) + "\n")
    while WAIT in firsts and not (folder / "open").exists():
        time.sleep(0.001)
    if REFUSE in firsts:
        raise trilane.InvalidDataError("it was told to refuse.")
    if CRASH in firsts:
        os._exit(3)
    if HANG in firsts:
        ctypes.PyDLL(None).pause()
    (folder / "seen").write_text(json.dumps(x[:, 0].tolist()))
    return 2 * x


def doubler():
    return backend.Function(_double, *_ROWS)


def summer():
    """Its output lacks the rows, and it does not say so."""
    return lambda x: _double(x).sum(axis=0, keepdims=True)


def dropper():
    """Leaves out the rows that have a NaN."""
    return lambda x: _double(x)[~np.isnan(x).any(axis=1)]


def measurer():
    """Gives each text in capitals, and its length."""
    outputs = [TensorSpec("upper", [None], str), TensorSpec("length", [None], "int64")]
    return backend.Function(
        lambda texts: ([text.upper() for text in texts], np.int64([*map(len, texts)])),
        [TensorSpec("texts", [None], str)],
        outputs,
    )


def caller():
    """Passes its rows to the installed model "inner"."""
    return backend.Function(lambda x: backend.model("inner").run(x)[0] + 1, *_ROWS)


def fanner():
    """Passes each of its rows to "inner" alone, and gives the largest batch that one was in."""

    def call(x):
        results = list(backend.model("inner").map(x[:, None]))
        return np.concatenate([r[0] for r in results]), max(r.batch_size for r in results)

    return call


class Scripted(backend.Backend):
    """Any file is the doubler, apart from the few that ``open`` names."""

    name, type, slots = "scripted", "npu", 1

    def version(self):
        return "1"

    def compile(self, source, image):
        image.write(source.data)
        return backend.Signature(*map(tuple, _ROWS))

    def open(self, image, threads):
        if bytes(image) == b"unopenable":
            raise trilane.ResourceExhaustedError("the device has no room for it.")
        if bytes(image) == b"large":
            try:
                Path(os.environ["SCRIPT_FOLDER"], "taken").touch(exist_ok=False)
            except FileExistsError:
                raise trilane.ResourceExhaustedError("the device has no room for two.") from None
        if bytes(image) == b"endless":
            return _Yielding(None)
        if bytes(image) == b"fatal":
            os._exit(3)
        return _Calling(lambda x: [_double(x)])


class Opaque(backend.Backend):
    """Runs ONNX files in one call, which has no checkpoint and cannot be interrupted."""

    name, type, slots, formats = "opaque", "npu", 1, ("onnx",)

    def version(self):
        return "1"

    def compile(self, source, image):
        image.write(source.data)
        session = _session(source.data)
        return backend.Signature(
            *(tuple(map(_spec, side)) for side in (session.get_inputs(), session.get_outputs()))
        )

    def open(self, image, threads):
        session = _session(image)
        names = [argument.name for argument in session.get_inputs()]
        return _Calling(lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True))))


def _session(data):
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(bytes(data), options)


def _spec(argument):
    dtype = {"tensor(float)": "float32", "tensor(int64)": "int64"}[argument.type]
    return TensorSpec(
        argument.name, [n if isinstance(n, int) else None for n in argument.shape], dtype
    )


class _Calling(backend.Executable):
    def __init__(self, call):
        self._call = call

    def run(self, inputs, checkpoint):
        return self._call(*inputs)


class _Yielding(_Calling):
    def generate(self, inputs, checkpoint):
        while True:
            yield inputs


PLUG_INS = {
    "backend": [f"{__name__}:Scripted", f"{__name__}:Opaque"],
    "import_path": Path(__file__).resolve().parents[2],
}
