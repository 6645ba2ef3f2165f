"""Factories that the tests install with ``--model``."""

import ctypes
import fcntl
import itertools
import os
import time

import numpy as np

from trilane import TensorSpec
from trilane.backend import Function


def _vector(name, size=None):
    return TensorSpec(name, [size], "float32")


def add():
    return Function(lambda x: x + 1, [_vector("x", 4)], [_vector("y", 4)])


def work():
    """As ``models.work``."""

    def run(x, shape):
        first = m = np.broadcast_to(x, shape).copy()
        for _ in range(200):
            m = np.tanh(m @ first)
        return m.sum(axis=0) / max(len(m), 1)

    return Function(run, [_vector("x"), TensorSpec("shape", [2], "int64")], [_vector("y")])


def stuck():
    """Given anything but 0, it never leaves one native call, which holds the GIL."""
    return lambda flag: ctypes.PyDLL(None).pause() if flag else flag


def stuck_on_zeros():
    """Its trial run never ends, since it loops for as long as its input is all zeros."""

    def run(x):
        while not x.any():
            pass
        return x + 1

    return Function(run, [_vector("x", 4)], [_vector("y", 4)])


def sleep():
    """Takes as many milliseconds as it is given."""

    def run(ms):
        time.sleep(float(ms) / 1000)
        return ms

    return Function(run, [TensorSpec("ms", [], "float32")], [TensorSpec("slept", [], "float32")])


def echo():
    return lambda *arrays: arrays


def rotation():
    x, y = TensorSpec("x", [3], "complex128"), TensorSpec("y", [6], "complex64")
    return Function(lambda x: np.tile(x * 1j, 2).astype("complex64"), [x], [y])


def moody():
    """Its input says how it misbehaves."""

    def run(mood):
        if mood == 1:
            os._exit(7)
        outputs = {
            0: {"y": np.zeros(2)},
            2: (1.0, 2.0),
            3: np.zeros(3),
            4: np.zeros(2, int),
            5: None,
        }
        return outputs[int(mood)]

    return Function(run, [TensorSpec("mood", [], "int64")], [_vector("y", 2)])


def fragile():
    """Crashes at every start, while the file that the environment names is there."""
    if os.path.exists(flag := os.environ["BROKEN"]):
        with open(flag, "a") as file:
            print(time.monotonic(), file=file)
        os._exit(9)
    return add()


def no_callable():
    return 5


def shrink():
    """Empties the file that is named, and then reads its second input."""

    def run(name, x):
        os.truncate(name.tobytes(), 0)
        return x + 1

    return run


def stall():
    """10 ms a call, and 600 ms for the 30th."""
    calls = itertools.count(1)

    def run(x):
        time.sleep(0.6 if next(calls) == 30 else 0.01)
        return x

    return run


def hold_lock():
    """Takes a file's lock, leaves a mark there, and computes until the file is emptied again.

    With ``polls`` it waits for the lock as many libraries do, by trying it between sleeps.
    """

    def run(path, holds, polls):
        with open(path.tobytes(), "ab", buffering=0) as file:
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if polls else 0))
                    break
                except BlockingIOError:
                    time.sleep(0.02)
            file.write(b"x")
            while holds and os.fstat(file.fileno()).st_size:
                pass
        return holds

    return run


def leak():
    """Given anything but 0, it takes address space until there is none, and keeps it."""
    kept = []

    def run(flag):
        while flag:
            kept.append(np.empty(2**24, np.uint8))
        return np.empty(2**26, np.uint8)[:1]

    return run


def whoami():
    """Answers with its worker's process id."""
    return lambda _: np.array([os.getpid()])


def scripted():
    """Logs the number that it is given, does a deed of test_convoys.py, and returns the number."""
    log = os.open(os.environ["SCRIPTED_LOG"], os.O_WRONLY | os.O_APPEND)

    def run(given):
        number, deed = given.tolist()
        os.write(log, b"%d " % number)
        if deed == 1:
            fcntl.flock(log, fcntl.LOCK_SH)
        elif deed == 2:
            raise ValueError("as it was told")
        elif deed == 3:
            os._exit(1)
        return given if deed == 4 else given[:1]

    return Function(
        run, [TensorSpec("given", [2], "int64")], [TensorSpec("number", [None], "int64")]
    )
