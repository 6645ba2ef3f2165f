"""Small TFLite models that keep state in variables. Each takes one input of the shape ``SHAPE``."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.support.tflite_files import Writer, pack, result, variable
from tests.workers.compute.importers.from_tflite import programs
from tests.workers.compute.importers.from_tflite.programs import (
    ONE,
    TRUTH,
    choose,
    handle,
    initialise,
    join,
    read,
    repeat,
)
from tests.workers.compute.models import noise

SHAPE = 2, 3
_LIKE, _NUMBER = result(shape=list(SHAPE)), result(shape=[1])
_ROWS = result()  # Only then does LiteRT take the shape from the variable, in each run.


def _start(**values):
    w = Writer()
    x = w.input(noise(*SHAPE))
    if values:
        initialise(w, **values)
    return w, x


def _assign(w, name, value):
    w.ASSIGN_VARIABLE(handle(w, name), value, to=[])
    return value


def _add(w, name, x, like=_LIKE):
    return _assign(w, name, w.ADD(read(w, name, like), x))


def _is_positive(w, x):
    return w.GREATER(w.SLICE(w.RESHAPE(x, [-1]), [0], [1], to=[_NUMBER]), 0 * ONE, to=TRUTH)


def _times(w, count, body, x):
    """Apply ``body`` to x once, or ``count`` times if x begins with a positive number."""
    last = w.ADD(w.MUL(w.CAST(_is_positive(w, x), to=[_NUMBER]), (count - 1) * ONE), ONE)
    goes_on, step = (
        lambda i, last, _: [w.LESS(i, last, to=TRUTH)],
        lambda i, last, y: [w.ADD(i, ONE), last, body(y)],
    )
    return repeat(w, goes_on, step, 0 * ONE, last, x)[2]


def _rnn(w, x):
    operands = w.RESHAPE(x, [1, *SHAPE]), noise(3, 3), noise(3, 3, seed=1), noise(3), variable(1, 3)
    y = w.UNIDIRECTIONAL_SEQUENCE_RNN(*operands, options="SequenceRNN", fusedActivationFunction=4)
    return w.RESHAPE(y, SHAPE)


def total(first=1):
    """Gives the sum of its inputs so far, which starts at ``first``."""
    w, x = _start(total=np.full(SHAPE, first, "f"))
    return w.build(_add(w, "total", x))


def in_a_branch():
    w, x = _start(total=noise(*SHAPE))
    y = choose(w, _is_positive(w, x), lambda y: [_add(w, "total", y)], lambda y: [w.NEG(y)], x)
    return w.build(y, read(w, "total", _LIKE))


def in_a_loop():
    w, x = _start(total=noise(*SHAPE))
    return w.build(_times(w, 3, lambda y: w.TANH(_add(w, "total", y)), x))


def every_third_step():
    """One variable decides whether another is assigned, and at first it is not."""
    w, x = _start(count=0 * ONE, total=noise(*SHAPE))
    count = _add(w, "count", ONE, _NUMBER)

    def restart(y):
        _assign(w, "count", w.tensor(0 * ONE))
        return [_add(w, "total", y)]

    return w.build(choose(w, w.GREATER(count, 2 * ONE, to=TRUTH), restart, lambda y: [w.NEG(y)], x))


def first_assigned_by_a_run():
    """Keeps its first input in a variable that has no initialiser."""
    w, x = _start(count=0 * ONE)
    is_first = w.LESS(_add(w, "count", ONE, _NUMBER), 2 * ONE, to=TRUTH)
    y = choose(w, is_first, lambda y: [w.NEG(_assign(w, "first", y))], lambda y: [w.ABS(y)], x)
    return w.build(w.ADD(y, read(w, "first", _LIKE)))


def never_initialised():
    w, x = _start()
    return w.build(_add(w, "total", x))


def read_only():
    w, x = _start(gain=noise(*SHAPE))
    return w.build(w.MUL(x, read(w, "gain", _LIKE)))


def computed_initialisers():
    """The second initialiser reads what the first has computed."""
    w, x = _start()

    def first():
        _assign(w, "total", w.EXP(w.TILE(noise(1, 3), [2, 1])))
        return []

    def second():
        _assign(w, "gain", w.NEG(read(w, "total", _LIKE)))
        return []

    for part in (first, second):
        w.CALL_ONCE(to=[], options="CallOnce", initSubgraphIndex=w.subgraph(part))
    return w.build(w.MUL(_add(w, "total", x), read(w, "gain", _LIKE)))


def growing():
    """Gives all its inputs so far, after one row of its own."""
    w, x = _start(rows=noise(1, 3))
    return w.build(_assign(w, "rows", join(w, read(w, "rows", _ROWS), x)))


def growing_from_nothing():
    w, x = _start(rows=np.zeros((0, 3), "f"))
    return w.build(w.NEG(_assign(w, "rows", join(w, read(w, "rows", _ROWS), x))))


def delay_line():
    """Gives the input of two steps ago. Nothing computes the variables' values."""
    w, x = _start(older=noise(*SHAPE), newer=noise(*SHAPE, seed=1), unread=ONE)
    older, newer = read(w, "older", _LIKE), read(w, "newer", _LIKE)
    _assign(w, "older", newer)
    _assign(w, "newer", x)
    _assign(w, "unread", w.tensor(2 * ONE))
    return w.build(older)


def ring():
    """Writes each input into a ring, at a place that a scalar counts."""
    w, x = _start(place=np.array(0, np.int32), ring=np.zeros((6, 3), "f"))
    place, rows = read(w, "place", result(np.int32)), read(w, "ring", result(shape=[6, 3]))
    start = w.MUL(place, [1, 0], to=[result(np.int32, shape=[2])])
    _assign(w, "ring", rows := w.DYNAMIC_UPDATE_SLICE(rows, x, start))
    _assign(w, "place", w.FLOOR_MOD(w.ADD(place, 2), 6))
    return w.build(w.NEG(rows))


def handed_to_a_branch():
    w, x = _start(total=noise(*SHAPE))

    def add(y, total):
        y = w.ADD(y, w.READ_VARIABLE(total, to=[_LIKE]))
        w.ASSIGN_VARIABLE(total, y, to=[])
        return [y]

    operands = x, handle(w, "total")
    return w.build(choose(w, _is_positive(w, x), add, lambda y, _: [w.NEG(y)], *operands))


def sequence():
    w, x = _start()
    return w.build(_rnn(w, x))


def sequence_in_a_branch():
    """LiteRT starts the branch's own layer from zeros each time, and carries the one before it."""
    w, x = _start()
    y = _rnn(w, x)
    return w.build(choose(w, _is_positive(w, x), lambda y: [_rnn(w, y)], lambda y: [w.NEG(y)], y))


def tensor_read_and_written():
    """Plain operators use a tensor that the file marks as a variable."""
    w, x = _start()
    last = w.tensor(variable(*SHAPE))
    y = w.SUB(x, last)
    w.TANH(y)
    w.model.subgraphs[0].operators[-1].outputs = [w.model.subgraphs[0].tensors.index(last)]
    return w.build(y)


def assigned_before_its_initialiser():
    w, x = _start()
    _assign(w, "total", x)
    initialise(w, total=noise(*SHAPE))
    return w.build(w.NEG(read(w, "total", _LIKE)))


def showing_variables(file):
    """Return a file that also gives what its first subgraph assigns, and the variables' names."""
    model = schema.ModelT.InitFromPackedBuf(file)
    main, names, handles = model.subgraphs[0], [], {}
    for operator in main.operators:
        code = model.operatorCodes[operator.opcodeIndex].builtinCode
        if code == schema.BuiltinOperator.VAR_HANDLE:
            handles[operator.outputs[0]] = operator.builtinOptions.sharedName.decode()
        elif code == schema.BuiltinOperator.ASSIGN_VARIABLE:
            names.append(handles[operator.inputs[0]])
            main.outputs = [*main.outputs, operator.inputs[1]]
    return pack(model), names


CARRIED = {
    total: ["total"],
    programs.streaming: ["rows"],
    in_a_branch: ["total"],
    in_a_loop: ["total"],
    every_third_step: ["count", "total"],
    first_assigned_by_a_run: ["count", "first"],
    read_only: [],
    computed_initialisers: ["total"],
    growing: ["rows"],
    growing_from_nothing: ["rows"],
    delay_line: ["older", "newer", "unread"],
    ring: ["ring", "place"],
    handed_to_a_branch: ["total"],
    sequence: ["variable6"],
    sequence_in_a_branch: ["variable6"],
    tensor_read_and_written: ["variable1"],
}
"""The models that LiteRT runs, each with the names of its state."""
