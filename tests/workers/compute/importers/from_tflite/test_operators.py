"""Each TFLite operator, in floats and quantised, against LiteRT's reference kernels."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.support.real_models import LiteRT
from tests.support.tflite_files import Writer, given, one_operator, pack, result
from tests.workers.compute.importers.from_tflite import (
    test_control,
    test_mediapipe,
    test_spectra,
    test_weights,
)
from tests.workers.compute.importers.from_tflite.cases import (
    arithmetic,
    detection,
    movement,
    quantised,
    recurrent,
)
from tests.workers.compute.importers.from_tflite.cases.base import FIELDS, ROW, X
from tests.workers.compute.importers.from_tflite.cases.recurrent import STEPWISE
from tests.workers.compute.importers.from_tflite.comparing import refusal
from tests.workers.compute.models import Core, assert_close, integers, noise, run_unoptimised
from trilane.workers.compute.importers.from_tflite.model import supported_operators

CASES = [
    x for table in (arithmetic, detection, movement, quantised, recurrent) for x in table.CASES
]
NO_REFERENCE = {"LOCAL_RESPONSE_NORMALIZATION", "CEIL", "ELU", "ROUND", "SEGMENT_SUM"}
"""The first one's reference kernel lacks a channel of its window. Older LiteRTs lack the others."""


@pytest.mark.parametrize(FIELDS, CASES)
def test_operator(name, operands, to, options, fields):
    model, inputs = one_operator(name, operands, to, options, **fields)
    reference = name not in NO_REFERENCE
    core, expected = Core(pack(model)), LiteRT(pack(model), reference=reference).run(*inputs)
    for results in (core.run(*inputs), run_unoptimised(pack(model), *inputs)):
        if core.signature.outputs[0].quant:
            assert_close(results[1:], expected[1:], 0)
            assert (results[0].shape, results[0].dtype) == (expected[0].shape, expected[0].dtype)
            assert np.abs(results[0].astype(int) - expected[0]).max() <= 1
            assert len(np.unique(expected[0])) > 3
        else:
            assert_close(results, expected, 1e-5)


@pytest.mark.parametrize(FIELDS, STEPWISE)
def test_a_single_step_takes_and_returns_its_state(name, operands, to, options, fields):
    model, (x,) = one_operator(name, operands, to, options, **fields)
    core, theirs = Core(pack(model)), LiteRT(pack(model))
    states = [np.zeros(spec.shape, spec.dtype) for spec in core.signature.inputs[1:]]
    for step in range(5):
        y, *states = core.run(x + step / 3, *states)
        assert_close([y], theirs.run(x + step / 3, fresh=step == 0), 1e-5)


def test_a_single_step_of_the_integer_lstm():
    model, _ = one_operator("LSTM", *recurrent.integer_lstm(steps=[2], norms=True), "LSTM")
    core, theirs = Core(pack(model)), LiteRT(pack(model))
    states = [np.zeros(spec.shape, spec.dtype) for spec in core.signature.inputs[1:]]
    for step in range(5):
        y, *states = core.run(x := integers(np.int8, 2, 4, seed=step), *states)
        (expected,) = theirs.run(x, fresh=step == 0)
        assert abs(y.astype(int) - expected).max() <= 1 < expected.std()


@pytest.mark.parametrize(("name", "scale"), [("ADD", 0.1), ("SUB", 0.1), ("MUL", 0.037)])
def test_common_ties_round_as_the_reference_does(name, scale):
    """Scales of 1 to 2 are usual where a model centres its pixels."""
    a, b = np.meshgrid(*[np.arange(-128, 128, dtype=np.int8)] * 2)
    operands = given(a, (0.1, 5)), given(b, (0.05, -128))
    model = pack(one_operator(name, operands, [result(np.int8, (scale, -1))])[0])
    assert_close(Core(model).run(a, b), LiteRT(model).run(a, b), 0)


def test_a_new_shape_may_be_a_matrix_of_one_row():
    model, (x,) = one_operator("RESHAPE", [X, [[4, -1]]])
    assert_close(Core(pack(model)).run(x), LiteRT(pack(model), reference=False).run(x), 0)


def test_every_operator_has_a_case():
    others = test_control, test_mediapipe, test_spectra, test_weights
    tested = {each.id for each in CASES + STEPWISE} | {x for each in others for x in each.TESTED}
    assert (
        tested | {"RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"}
        == supported_operators()
    )


def test_random_numbers_have_literts_distributions():
    w = Writer()
    shape, logits = w.input(np.int32([2, 20_000])), w.input(noise(2, 5))
    noises = [each(shape, to=[result()]) for each in (w.RANDOM_UNIFORM, w.RANDOM_STANDARD_NORMAL)]
    model = w.build(*noises, w.MULTINOMIAL(logits, 20_000, to=[result(np.int64)]))
    for ours, theirs in zip(Core(model).run(*w.inputs), LiteRT(model).run(*w.inputs), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        for moment in (np.mean, np.std):  # The bound is about six standard errors.
            np.testing.assert_allclose(moment(ours, 1), moment(theirs, 1), atol=0.06 * theirs.std())


def test_an_option_that_is_not_implemented_is_refused():
    model, _ = one_operator(
        "FULLY_CONNECTED", [X, noise(5, 4)], None, "FullyConnected", weightsFormat=1
    )
    assert "FULLY_CONNECTED with option WeightsFormat (node 'result2')" in refusal(pack(model))
    model, _ = one_operator("ADD", [X, X], options="Add", fusedActivationFunction=5)
    assert "ADD with fused activation 5" in refusal(pack(model))


def test_one_message_names_every_unsupported_operator():
    model, _ = one_operator("SKIP_GRAM", [ROW], [result(), result(), result()])
    graph, custom = model.subgraphs[0], schema.OperatorCodeT(32, "Detect", 1, 32)
    model.operatorCodes.append(custom)
    graph.operators = [schema.OperatorT(0, [0], [1, 2]), schema.OperatorT(1, [1], [3])]
    assert "SKIP_GRAM (node 'result1'); custom operator 'Detect' (node 'result3')" in refusal(
        pack(model)
    )


def test_an_operator_that_is_numbered_only_in_the_new_field():
    model, (x,) = one_operator("NEG", [ROW])
    model.operatorCodes[0].deprecatedBuiltinCode = 0
    assert (Core(pack(model)).run(x)[0] == -x).all()
