"""A model's variables as hidden inputs and outputs, against an interpreter that is never reset."""

import dataclasses
import io

import msgspec
import numpy as np
import pytest

from tests.support import stateful_files as files
from tests.support.real_models import LiteRT
from tests.support.tflite_files import Writer, given, one_operator, pack, result
from tests.workers.compute.importers.from_tflite import programs
from tests.workers.compute.importers.from_tflite.cases import recurrent
from tests.workers.compute.importers.from_tflite.cases.base import FIELDS
from tests.workers.compute.models import Core, assert_close, never_interrupt, noise
from trilane.runtime.errors import InvalidModelError
from trilane.runtime.tensors import initial_value
from trilane.workers.backends.core import CoreBackend
from trilane.workers.compute.formats.image import write_image
from trilane.workers.compute.importers.from_image import import_image
from trilane.workers.compute.importers.from_tflite import state
from trilane.workers.compute.importers.reading import read_model
from trilane.workers.compute.ir.lower import lower

INPUTS = [noise(*files.SHAPE, seed=seed) for seed in range(10)]


def variables_of(core):
    return CoreBackend().describe_variables(core.image)


def steps(core, inputs):
    """Yield the declared outputs of each step."""
    hidden = list(map(initial_value, variables_of(core).hidden))
    for x in inputs:
        outputs = list(map(np.array, core.executable.step([x, *hidden], {}, never_interrupt)))
        yield outputs[: len(core.signature.outputs)]
        hidden = outputs[len(core.signature.outputs) :]


@pytest.mark.parametrize(("build", "names"), files.CARRIED.items())
def test_steps_follow_litert_and_a_request_starts_anew(build, names):
    assert {True, False} == {x.flat[0] > 0 for x in INPUTS}
    core, theirs = Core(build()), LiteRT(build())
    assert [variable.spec.name for variable in variables_of(core).hidden] == names
    assert len(core.signature.inputs) == 1 and len(core.signature.outputs) == len(theirs.outputs)
    for x, outputs in zip(INPUTS, steps(core, INPUTS), strict=True):
        assert_close(outputs, theirs.run(x, fresh=False), 1e-4)
        assert_close(core.run(x), LiteRT(build()).run(x), 1e-4)


@pytest.mark.parametrize(FIELDS, recurrent.CASES)
def test_a_sequence_goes_on_from_the_last(name, operands, to, options, fields):
    model, (x,) = one_operator(name, operands, to, options, **fields)
    theirs, inputs = LiteRT(pack(model)), [x, np.flip(x).copy(), x]
    expected = [theirs.run(x, fresh=False) for x in inputs]
    for outputs, wanted in zip(steps(Core(pack(model)), inputs), expected, strict=True):
        if x.dtype == np.int8:
            assert abs(outputs[0].astype(int) - wanted[0]).max() <= 2
        else:
            assert_close(outputs, wanted, 1e-5)
    assert abs(expected[0][0].astype(float) - expected[2][0]).max() > (
        8 if x.dtype == "b" else 0.01
    )


def test_a_dynamic_batch_has_a_state_for_each_row():
    def lstm(x):
        operands, table = recurrent.lstm_operands(x), "UnidirectionalSequenceLSTM"
        fields = {"options": table, "fusedActivationFunction": 4}
        return pack(one_operator("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, **fields)[0])

    x = noise(2, 6, 4)
    core, theirs = Core(lstm(given(x, shapeSignature=[-1, 6, 4]))), LiteRT(lstm(given(x)))
    assert_close(core.run(np.concatenate([x, x[:1]])), [theirs.run(x)[0][[0, 1, 0]]], 1e-5)
    for step, outputs in enumerate(steps(core, [x] * 3)):
        assert_close(outputs, theirs.run(x, fresh=step == 0), 1e-5)


def test_a_variable_without_an_initialiser_starts_as_zeros():
    """LiteRT's reference kernels refuse it, and its default ones read whatever memory holds."""
    totals = [y for (y,) in steps(Core(files.never_initialised()), INPUTS)]
    assert_close(totals, list(np.cumsum(INPUTS, axis=0)), 1e-5)


def test_the_signature_is_that_of_a_single_request():
    core = Core(files.growing())
    assert core.signature.outputs[0].shape == (3, 3)
    assert variables_of(core).hidden[0].spec.shape == (None, 3)


def test_a_value_that_is_the_same_throughout_is_stored_once():
    (variable,) = variables_of(Core(files.total())).hidden
    assert (variable.shape, variable.initial) == (files.SHAPE, np.float32(1).tobytes())


def changing_type():
    w = Writer()
    x = w.input(INPUTS[0])
    programs.initialise(w, last=np.int32([1]))
    w.ASSIGN_VARIABLE(programs.handle(w, "last"), x, to=[])
    return w.build(w.NEG(x))


def endless_initialiser():
    w = Writer()
    x = w.input(INPUTS[0])

    def assign():
        y = programs.repeat(
            w, lambda y: [w.EQUAL(y, y, to=[result(bool)])], lambda y: [w.NEG(y)], [1]
        )
        w.ASSIGN_VARIABLE(programs.handle(w, "last"), y, to=[])
        return []

    w.CALL_ONCE(to=[], options="CallOnce", initSubgraphIndex=w.subgraph(assign))
    w.ASSIGN_VARIABLE(programs.handle(w, "last"), [2], to=[])
    return w.build(w.NEG(x))


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (files.assigned_before_its_initialiser, "CALL_ONCE uses 'total' after the run has"),
        (changing_type, "'last' changes from int32 to float32"),
        (endless_initialiser, "CALL_ONCE takes over 0.1 s"),
    ],
)
def test_a_model_whose_variables_cannot_be_carried_says_why_and_still_runs(monkeypatch, build, why):
    monkeypatch.setattr(state, "_MAX_INITIALISER_S", 0.1)
    core = Core(build())
    assert why in variables_of(core).obstacle and not variables_of(core).hidden
    assert core.run(INPUTS[0])[0].shape == files.SHAPE


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: {"hidden": x.hidden * 2},
        lambda x: {"hidden": x.hidden * 3},
        lambda x: {"hidden": (msgspec.structs.replace(x.hidden[0], shape=(3, 3)),)},
        lambda x: {"hidden": (msgspec.structs.replace(x.hidden[0], initial=bytes(8)),)},
        lambda x: {"pairs": ((0, 1),)},
    ],
)
def test_a_compiled_files_variables_are_checked(damage):
    program = lower(read_model(memoryview(files.total()), {}, 16))
    variables = msgspec.structs.replace(program.variables, **damage(program.variables))
    write_image(dataclasses.replace(program, variables=variables), image := io.BytesIO())
    with pytest.raises(InvalidModelError, match="damaged"):
        import_image(image.getbuffer())
