"""Python models that call others, yield, or have checkpoints, for daemons to install."""

import contextlib
import fcntl
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import trilane
from trilane import TensorSpec, backend
from trilane.clients.transport import dialing


def installed(*names):
    """The daemon's setting that installs these factories under their own names."""
    return [f"{name}={__name__}:{name}" for name in names]


def _pid():
    return np.int64(os.getpid())


def _spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def _folder(path):
    return Path(os.fsdecode(path.item()))


def double():
    return lambda x: 2 * x


def picky():
    def call(x):
        if x.sum() < 0:
            raise trilane.InvalidDataError("it takes nothing negative.")
        return x

    return call


def hold():
    """Says in a folder that it has begun, and computes until a file there says to end."""

    def call(folder):
        (_folder(folder) / "began").touch()
        while not (_folder(folder) / "end").exists():
            backend.checkpoint()
        return _pid()

    return call


def pipeline():
    """It takes its model in the factory, and has a trial run."""
    inner, spec = backend.model("double"), [TensorSpec("x", (None,), np.float32)]
    return backend.Function(lambda x: inner.run(x)[0] + 1, spec, [TensorSpec("y", (None,), "f4")])


def relay():
    """Passes its other inputs to the model that the first names."""

    def call(name, *inputs):
        result = backend.model(name.item()).run(*inputs)
        return *result, np.int64(result.priority), _pid()

    return call


def fan():
    def call(name, rows):
        return np.stack([result[0] for result in backend.model(name.item()).map(rows)])

    return call


def lenient_fan():
    """Gives the results that came before the first error, and which items fail."""

    def call(rows):
        results, picky = [], backend.model("picky")
        with contextlib.suppress(trilane.InvalidDataError):
            results.extend(result[0] for result in picky.map(rows))
        every = picky.map(["a bad item", *rows], max_in_flight=3, return_exceptions=True)
        return np.stack(results), np.flatnonzero([isinstance(x, Exception) for x in every])

    return call


def passing_on():
    """Returns its call's ``Result`` as it is."""
    return lambda x: backend.model("relay").run(["double"], x)


def slow_to_greet():
    """Pauses between connecting and greeting, as it would if it were suspended there."""

    def call(seconds, x):
        dial = dialing.dial

        def dial_and_pause(address):
            dialing.dial, sock = dial, dial(address)
            time.sleep(float(seconds))
            return sock

        dialing.dial = dial_and_pause
        return backend.model("double").run(x)[0]

    return call


def converting():
    inner = backend.model("pipeline", input_info=trilane.TensorInfo(dtype="uint8", mean=1, std=2))
    return lambda x: inner.run(x)[0]


def threaded():
    def call(rows):
        with ThreadPoolExecutor(4) as pool:
            return np.stack(list(pool.map(lambda x: backend.model("double").run(x)[0], rows)))

    return call


def recursive():
    """Counts the leaves of a tree of calls to itself."""

    def call(depth, width):
        if depth == 0:
            return np.int64(1)
        results = backend.model("recursive").map([(depth - 1, width)] * int(width))
        return sum(result[0] for result in results)

    return call


def own_client():
    """Calls another model as any app would."""

    def call(address, x):
        with trilane.connect(address.item()) as client:
            return client.model("double", warm=[]).run(x, timeout_ms=None)[0]

    return call


def stubborn():
    """Has checkpoints far apart, and catches what they raise if it is told to."""

    def call(folder, catches):
        backend.checkpoint()
        (_folder(folder) / "began").touch()
        try:
            while not (_folder(folder) / "end").exists():
                _spin(0.1)
                with contextlib.suppress(BaseException if catches else ()):
                    backend.checkpoint()
        finally:
            (_folder(folder) / "unwound").touch()
        return _pid()

    return call


def count():
    """Yields each number below a limit, with its pid, and logs it. A negative limit then fails."""

    def call(limit, size, folder):
        try:
            for number in range(abs(int(limit))):
                with (_folder(folder) / "made").open("a") as log:
                    log.write(".")
                yield np.full(int(size), number), _pid()
        finally:
            (_folder(folder) / "closed").touch()
        if limit < 0:
            raise trilane.InvalidDataError("it has run out.")

    return call


def exclusive():
    """Holds a file's lock through all of its results."""

    def call(path, limit):
        with open(path.item(), "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield from map(np.int64, range(int(limit)))

    return call


def words():
    def call(text):
        for word in text.item().split():
            yield {"word": [word], "length": np.float64(len(word))}

    outputs = [TensorSpec("word", (1,), str), TensorSpec("length", (), np.float32)]
    return backend.Function(call, [TensorSpec("text", (1,), str)], outputs)


def paced():
    """Yields after each of these pauses, in seconds."""

    def call(pauses):
        for pause in pauses:
            time.sleep(pause)
            yield pause

    return call


def doubling():
    def call(rows):
        for row in rows:
            yield backend.model("double").run(row)[0]

    return call


def streamer():
    """Computes on a thread, as the streamers of transformers do."""

    def call(folder):
        def produce():
            with contextlib.suppress(BaseException):
                while True:
                    backend.checkpoint()
                    time.sleep(0.001)

        thread = threading.Thread(target=produce)
        thread.start()
        try:
            while True:
                yield _pid()
        finally:
            thread.join()
            (_folder(folder) / "closed").touch()

    return call
