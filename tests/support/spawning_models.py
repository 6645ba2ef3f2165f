"""Factories, for ``--model``, of models that start processes."""

import multiprocessing
import os
import subprocess
import time
from pathlib import Path

import numpy as np

WAYS = ["subprocess", "system", "fork", "spawn", "grandchild", "new session"]


def installing(*names):
    factories = [f"{name}=tests.support.spawning_models:{name}" for name in names]
    return {"model": factories, "import_path": Path(__file__).resolve().parents[2]}


def _sleep():
    os.execvp("sleep", ["sleep", "120"])


def _sleep_beside_a_fork():
    """This process executes no program, so it keeps the descriptors that it was forked with."""
    subprocess.Popen(["sleep", "120"])
    time.sleep(120)


def _start(way):
    if way == "system":
        os.system("sleep 120")
    elif way == "fork":
        multiprocessing.get_context("fork").Process(target=_sleep_beside_a_fork).start()
    elif way == "spawn":
        multiprocessing.get_context("spawn").Process(target=_sleep).start()
    elif way == "grandchild":
        subprocess.Popen(["sh", "-c", "sleep 120 & wait"])
    else:
        subprocess.Popen(["sleep", "120"], start_new_session=way == "new session")


def spawner():
    """Starts a ``sleep`` in each of the ``WAYS`` whose numbers it is given, and never returns."""

    def run(ways):
        for way in sorted((WAYS[number] for number in ways), key="system".__eq__):
            _start(way)
        time.sleep(120)

    return run


def terminator():
    """Signals a subprocess and a forked process as soon as each is there, and gives their ends."""

    def run(number):
        program = subprocess.Popen(["sleep", "120"])
        program.send_signal(int(number))
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[120])
        fork.start()
        os.kill(fork.pid, int(number))
        fork.join()
        return np.array([program.wait(), fork.exitcode])

    return run


def spawning_factory():
    """The factory itself starts a ``sleep``, and adds its pid to the file ``SPAWNED``."""
    with open(os.environ["SPAWNED"], "a") as file:
        print(subprocess.Popen(["sleep", "120"]).pid, file=file)
    return lambda x: x


def gated_factory():
    """The factory returns only once the file ``GATE`` exists."""
    while not os.path.exists(os.environ["GATE"]):
        time.sleep(0.01)
    return lambda x: x
