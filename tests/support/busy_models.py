"""Python models that compute, hold file locks and run subprocesses, for chaos and benchmarks.

Their work is counted in processor time, so a suspended one gets no nearer to its end.
"""

import contextlib
import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

_SUBPROCESS = """
import os, sys, time
folder, ms, sleep_s = sys.argv[1], *map(float, sys.argv[2:])
open(f"{folder}/{os.getpid()}", "w").close()
while time.process_time() < ms / 1000:
    pass
time.sleep(sleep_s)
print(2 * ms)
"""


def installing(*names):
    """The daemon's settings that install these factories."""
    factories = [f"{name}={__name__}:{name}" for name in names]
    return {"model": factories, "import_path": Path(__file__).resolve().parents[2]}


def path_tensor(path):
    return np.frombuffer(os.fsencode(path), np.uint8)


def _compute(ms):
    end = time.thread_time() + float(ms) / 1000
    while time.thread_time() < end:
        sum(range(1000))


def computing():
    """Computes for as many milliseconds as its input's elements add up to."""

    def run(ms):
        _compute(ms.sum())
        return ms

    return run


def locking():
    """Locks a file, writes ``ms`` into it, computes for that long, and reads the number back.

    So its answer is wrong if another request had the lock at the same time.
    """

    def run(path, ms):
        with open(path.tobytes(), "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            os.pwrite(file.fileno(), np.float64(ms).tobytes(), 0)
            _compute(ms)
            return np.frombuffer(os.pread(file.fileno(), 8, 0), np.float64)

    return run


def spawning():
    """Waits for a subprocess, which computes for ``ms``, sleeps, and answers twice ``ms``.

    The subprocess has ``folder`` on its command line, and leaves a file there named by its id.
    Both processes write that file, since either may be stopped before it can.
    """

    def run(folder, ms, sleep_s=0):
        name = os.fsdecode(folder.tobytes())
        command = [sys.executable, "-IS", "-c", _SUBPROCESS, name, str(ms), str(sleep_s)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            Path(name, str(process.pid)).touch()
            return np.array([float(process.communicate()[0])])

    return run


def spawned_count(folder):
    return len(os.listdir(folder))


def living_subprocesses(folder):
    """The subprocesses that ``spawning`` started with this folder, and that have not ended."""
    living = []
    for name in os.listdir(folder):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(int(name))
            if process.cmdline()[3:5] == [_SUBPROCESS, str(folder)]:  # or its id has been reused
                living.append(process)
    return living


def kill_subprocesses(folder):
    """End those that are still there, and say how many they were."""
    living = living_subprocesses(folder)
    for process in living:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return len(living)
