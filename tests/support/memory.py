"""Models that take much memory, and ways to add up what processes hold."""

import contextlib
import mmap
import os
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnx import helper

from tests.support import models, tflite_files
from tests.support.tflite_files import Slot, given, result, stored
from trilane import TensorSpec
from trilane.backend import Backend, Executable, Signature

MIB = 2**20


def convolutions(device, channels=32):
    """Three convolutions over a picture of any size. See ``picture``."""
    rng = np.random.default_rng(0)
    sizes = [(channels, 3), (channels, channels), (1, channels)]
    weights = [rng.normal(0, 0.1, (*size, 3, 3)).astype("f") for size in sizes]
    if device == "litert":
        return _tflite_convolutions(weights)
    nodes = [
        helper.make_node("Conv", [f"t{i}", f"w{i}"], [f"t{i + 1}"], pads=[1] * 4) for i in range(3)
    ]
    return models.build(
        nodes,
        [models.tensor("t0", np.float32, [1, 3, None, None])],
        [models.tensor("t3", np.float32, [1, 1, None, None])],
        **{f"w{i}": w for i, w in enumerate(weights)},
    )


def _tflite_convolutions(weights):
    slots, operators = [given(np.zeros((1, 8, 8, 3), "f"))], []
    for w in weights:
        at = len(slots)
        slots += stored(w.transpose(0, 2, 3, 1)), stored(np.zeros(len(w), "f"))
        slots.append(Slot("inner", np.zeros((1, 8, 8, len(w)), "f")))
        fields = {"strideH": 1, "strideW": 1}
        operators.append(("CONV_2D", [at - 1, at, at + 1], [at + 2], "Conv2D", fields))
    model = tflite_files.model_of([*slots[:-1], result(shape=(1, 8, 8, 1))], operators)
    tensors = model.subgraphs[0].tensors
    tensors[0].shapeSignature, tensors[-1].shapeSignature = [1, -1, -1, 3], [1, -1, -1, 1]
    return tflite_files.pack(model)


def picture(device, side):
    return np.ones((1, side, side, 3) if device == "litert" else (1, 3, side, side), np.float32)


def write_layers(folder, mib, layers, *, operator="MatMul", external=False):
    """Write square layers of so many MiB in all. Returns the path, an input and its output."""
    side = int((mib * MIB / 4 / layers) ** 0.5)
    rng = np.random.default_rng(0)
    weights = [(rng.random((side, side), "f") - 0.5) * (12 / side) ** 0.5 for _ in range(layers)]
    x = y = rng.random((1, side), "f")
    for w in weights:
        y = y @ (w if operator == "MatMul" else w.T)
    path = Path(folder) / "layers"
    if operator == "FULLY_CONNECTED":
        slots = [given(x), *(s for w in weights for s in (stored(w), Slot("inner", x)))]
        operators = [
            (operator, [i, i + 1, -1], [i + 2], "FullyConnected", {})
            for i in range(0, 2 * layers, 2)
        ]
        model = tflite_files.model_of([*slots[:-1], result(shape=x.shape)], operators)
        path.write_bytes(tflite_files.pack(model))
        return path, x, y
    options = {"transB": 1} if operator == "Gemm" else {}
    content = models.build(
        [
            helper.make_node(operator, [f"t{i}", f"w{i}"], [f"t{i + 1}"], **options)
            for i in range(layers)
        ],
        [models.tensor("t0", np.float32, [None, side])],
        [models.tensor(f"t{layers}", np.float32, [None, side])],
        **{f"w{i}": w for i, w in enumerate(weights)},
    )
    if external:
        onnx.save(onnx.load_from_string(content), path, save_as_external_data=True, location="data")
    else:
        path.write_bytes(content)
    return path, x, y


def private_bytes(pid):
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared


def held_bytes(processes):
    """The PSS of these processes, but with each memfd that one has open counted whole, and once."""
    total, memfds = 0, {}
    for process in processes:
        with contextlib.suppress(OSError):  # It has just ended.
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            wanted = (line for line in lines if line.startswith(("Pss_Anon", "Pss_File")))
            total += sum(int(line.split()[1]) * 1024 for line in wanted)
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(link).startswith("/memfd:"):
                        found = link.stat()
                        memfds[found.st_ino] = found.st_blocks * 512
    return total + sum(memfds.values())


@contextlib.contextmanager
def watching_growth(daemon):
    """Give a list that fills with samples of how much this process and the daemon have grown."""

    def read():
        return held_bytes([psutil.Process(), *daemon.processes()])

    def watch():
        while not done.wait(0.02):
            samples.append(read() - before)

    before, samples, done = read(), [], threading.Event()
    (thread := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def in_cycles():
    """A factory. Its model leaves as many MiB as it is told in a reference cycle."""

    def run(mib):
        cycle = [np.ones(int(mib) * MIB, np.uint8)]
        cycle.append(cycle)
        return mib

    return run


class Hoarding(Backend):
    """A plug-in whose models keep as many MiB as they are told, and count their trims."""

    name = "hoarding"

    def version(self):
        return "1"

    def compile(self, source, image):
        image.write(source.data)
        return Signature((TensorSpec("mib", [], "int64"),), (TensorSpec("trims", [], "int64"),))

    def open(self, image, threads):
        return _Hoarder()


class _Hoarder(Executable):
    def __init__(self):
        self.kept, self.trims = np.empty(0, np.uint8), 0

    def run(self, inputs, checkpoint):
        size = int(inputs[0]) * MIB
        if size > len(self.kept):
            self.kept = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        self.kept[:size] = 1
        busy_until = time.thread_time() + size / MIB / 1000
        while time.thread_time() < busy_until:
            pass
        return [np.int64(self.trims)]

    def trim(self):
        self.kept, self.trims = np.empty(0, np.uint8), self.trims + 1
