"""Models that keep state: ONNX files, and factories that the tests install."""

import enum
import os
import time
from pathlib import Path

import numpy as np
from onnx import helper

from tests.support.models import build, tensor
from trilane import InvalidDataError, TensorSpec, backend
from trilane.backend import Function

RECURRENT = {"next_c": "c", "next_h": "h"}
JOURNAL = {"next_log": "log", "next_count": "count", "next_table": "table"}
EMPTY_LOG = {"log": np.zeros(0, np.int64)}


def installing(*names):
    """The daemon's settings that install these factories."""
    factories = [f"{name}={__name__}:{name}" for name in names]
    return {"model": factories, "import_path": Path(__file__).resolve().parents[2]}


def recurrent():
    """An LSTM, whose state lies on both sides of its other tensors."""
    chance = np.random.default_rng(0)
    state = [1, 1, 16]
    return build(
        [
            helper.make_node(
                "LSTM", ["x", "w", "r", "", "", "h", "c"], ["y", "next_h", "next_c"], hidden_size=16
            )
        ],
        [tensor("h", "f", state), tensor("x", "f", ["t", 1, 8]), tensor("c", "f", state)],
        [
            tensor("next_c", "f", state),
            tensor("y", "f", ["t", *state]),
            tensor("next_h", "f", state),
        ],
        w=chance.normal(0, 0.5, (1, 64, 8)).astype("f"),
        r=chance.normal(0, 0.5, (1, 64, 16)).astype("f"),
    )


def cached(layers):
    """Attention over a cache for each layer, which grows by the tokens of each step."""
    nodes, heads = [], [1, 3]
    for i in range(layers):
        nodes += [
            helper.make_node("Concat", [f"past{i}", f"x{i}"], [f"present{i}"], axis=2),
            helper.make_node("Transpose", [f"present{i}"], [f"keys{i}"], perm=[0, 1, 3, 2]),
            helper.make_node("MatMul", [f"x{i}", f"keys{i}"], [f"scores{i}"]),
            helper.make_node("Tanh", [f"scores{i}"], [f"bounded{i}"]),
            helper.make_node("Softmax", [f"bounded{i}"], [f"weights{i}"]),
            helper.make_node("MatMul", [f"weights{i}", f"present{i}"], [f"x{i + 1}"]),
        ]
    return build(
        nodes,
        [tensor("x0", "f", [*heads, "new", 64])]
        + [tensor(f"past{i}", "f", [*heads, "past", 64]) for i in range(layers)],
        [tensor(f"x{layers}", "f", [*heads, "new", 64])]
        + [tensor(f"present{i}", "f", [*heads, "all", 64]) for i in range(layers)],
    )


def cache_options(layers):
    return {
        "state": {f"present{i}": f"past{i}" for i in range(layers)},
        "initial": {f"past{i}": np.zeros((1, 3, 0, 64), "f") for i in range(layers)},
    }


def summing(shape=(4,)):
    """next = total + x, and y = -next."""
    return build(
        [
            helper.make_node("Add", ["total", "x"], ["next"]),
            helper.make_node("Neg", ["next"], ["y"]),
        ],
        [tensor("x", "f", shape), tensor("total", "f", shape)],
        [tensor("y", "f", shape), tensor("next", "f", shape)],
    )


class Deed(enum.IntEnum):
    """What ``journal`` does with a number."""

    APPEND = 0
    REPEAT = 1  # appends it that many times
    HALVE = 2  # forgets the older half of the log
    KEEP = 3  # leaves all the state alone
    REVERSE = 4  # gives the table backwards, as a view of its input
    RAISE = 5
    DIE = 6
    HANG = 7


def next_journal(number, deed, log, count, table):
    """What ``journal`` gives, for a deed that succeeds."""
    if deed in (Deed.APPEND, Deed.REPEAT):
        log = np.append(log, np.full(1 if deed == Deed.APPEND else number, number))
    elif deed == Deed.HALVE:
        log = log[len(log) // 2 :]
    elif deed == Deed.REVERSE:
        table = table[::-1]
    return log, np.array([len(log), log.sum()]), count if deed == Deed.KEEP else count + 1, table


def journal():
    """A log that changes in length, a count of steps, and a table that seldom changes."""

    def run(number, deed, *state):
        if deed == Deed.RAISE:
            raise InvalidDataError("as it was told")
        if deed == Deed.DIE:
            os._exit(1)
        while deed == Deed.HANG:
            time.sleep(0.001)
        return next_journal(number, deed, *state)

    inputs = {"number": [], "deed": [], "log": [None], "count": [], "table": [4]}
    outputs = {"next_log": [None], "summary": [2], "next_count": [], "next_table": [4]}
    specs = ([TensorSpec(*item, "int64") for item in side.items()] for side in (inputs, outputs))
    return Function(run, *specs)


def misfits():
    """Tensors of which few pairs can be state. It reshapes ``fixed`` to the size that it gets."""
    inputs = [
        TensorSpec("size", [], "int64"),
        TensorSpec("fixed", [4], "float32", aliases=["alias"]),
        TensorSpec("text", [None], str),
        TensorSpec("coarse", [4], "int8", quant=(0.5, 0)),
    ]
    outputs = [
        TensorSpec("any", [None], "float32", aliases=["whatever"]),
        TensorSpec("five", [5], "float32"),
        TensorSpec("square", [4, None], "float32"),
        TensorSpec("words", [None], str),
        TensorSpec("fine", [4], "int8", quant=(0.25, 0)),
    ]

    def run(size, fixed, text, coarse):
        return np.resize(fixed + 1, int(size)), np.zeros(5), np.zeros((4, 1)), text, coarse

    return Function(run, inputs, outputs)


def summaries():
    """A generator that steps through a session of ``journal``, once for each number."""
    model = backend.model("journal")

    def run(numbers):
        with model.session(state=JOURNAL, initial=EMPTY_LOG) as session:
            for number in numbers:
                yield session.run(number, Deed.APPEND)[0]
            yield session.state["log"]

    return run


def bare():
    return lambda *arrays: arrays
