"""What a session's state may be, and that it is carried as one would by hand."""

import numpy as np
import pytest
from onnx import helper

import trilane
from tests.support import models, stateful_models
from tests.support.models import X
from tests.support.real_models import onnxruntime_session
from tests.support.stateful_models import EMPTY_LOG, JOURNAL, RECURRENT, Deed, cache_options
from trilane import InvalidArgumentError, InvalidDataError, TensorInfo
from trilane.clients.transport.endpoint import Endpoint

SETTINGS = stateful_models.installing("journal", "misfits", "bare", "summaries")

on_both_engines = pytest.mark.parametrize("device", ["core", "onnxruntime"])


class ByHand:
    """onnxruntime in this process, with the state carried by its caller."""

    def __init__(self, source, state, initial):
        self._engine, self._names, self.state = onnxruntime_session(source), state, dict(initial)

    def run(self, inputs):
        names = [output.name for output in self._engine.get_outputs()]
        outputs = dict(zip(names, self._engine.run(None, inputs | self.state), strict=True))
        self.state = {taken: outputs.pop(given) for given, taken in self._names.items()}
        return outputs


def assert_close(got, expected):
    assert got.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(got[name], array, rtol=1e-4, atol=1e-5, strict=True)


@on_both_engines
def test_two_sessions_of_a_recurrent_model_each_match_onnxruntime(client, device):
    source, chance = stateful_models.recurrent(), np.random.default_rng(0)
    model = client.load(source, device=device, timeout_ms=None)
    zeros, ones = np.zeros((1, 1, 16), "f"), np.ones((1, 1, 16), "f")
    pairs = [
        (model.session(state=RECURRENT), ByHand(source, RECURRENT, {"h": zeros, "c": zeros})),
        (
            model.session(state=RECURRENT, initial={"c": ones}),
            ByHand(source, RECURRENT, {"h": zeros, "c": ones}),
        ),
    ]
    for index in chance.integers(2, size=100):
        session, by_hand = pairs[index]
        x = chance.normal(size=(chance.integers(1, 3), 1, 8)).astype("f")
        result = session.run(x) if index else session.submit({"x": x}).result()
        assert_close(result.as_dict(), by_hand.run({"x": x}))
        assert_close(session.state, by_hand.state)


@on_both_engines
def test_a_growing_cache_matches_onnxruntime_and_seldom_moves(client, device, monkeypatch):
    layers, chance = 6, np.random.default_rng(0)
    source, options = stateful_models.cached(layers), cache_options(layers)
    session = client.load(source, device=device, timeout_ms=None).session(**options)
    by_hand, made = ByHand(source, **options), []
    allocate = Endpoint.allocate
    monkeypatch.setattr(Endpoint, "allocate", lambda *args: made.append(1) or allocate(*args))
    for tokens in [5] + [1] * 300:
        x = chance.normal(0, 0.3, (1, 3, tokens, 64)).astype("f")
        assert_close(session.run(x).as_dict(), by_hand.run({"x0": x}))
    assert_close(session.state, by_hand.state)
    assert len(made) < 24, "each of two copies grows by a half at a time, all tensors together"


@on_both_engines
def test_tensors_may_trade_places_and_be_all_that_a_model_has(client, device):
    nodes = [helper.make_node("Identity", [a], [b]) for a, b in ("ay", "bx")]
    inputs, outputs = ([models.tensor(name, "f", [4]) for name in side] for side in ("ab", "xy"))
    model = client.load(models.build(nodes, inputs, outputs), device=device, timeout_ms=None)
    with model.session(state={"x": "a", "y": "b"}, initial={"a": X}) as session:
        for holder, other in ["ba", "ab", "ba"]:
            assert len(session.run()) == 0
            assert_close(session.state, {holder: X, other: X * 0})


def test_state_grows_shrinks_and_stays(session):
    deeds = [Deed.KEEP, Deed.REPEAT, Deed.KEEP, Deed.HALVE, Deed.APPEND, Deed.HALVE]
    lengths = [session.run(300_000, deed)["summary"][0] for deed in deeds]
    assert lengths == [0, 300_000, 300_000, 150_000, 150_001, 75_001]
    assert (session.state["log"] == 300_000).all() and session.state["count"] == 4


def test_the_state_is_neither_passed_nor_given(client, session):
    assert [spec.name for spec in (*session.inputs, *session.outputs)] == [
        "number",
        "deed",
        "summary",
    ]
    out = client.buffer(2, np.int64)
    result = session.run({"deed": Deed.APPEND, "number": 7}, out=[out])
    assert result.names == ("summary",) and "next_log" not in result
    assert out.array.tolist() == [1, 7]
    for inputs in [(1, 0, [], 0, [0] * 4), ({"number": 1, "deed": 0, "count": 0},)]:
        with pytest.raises(InvalidDataError, match=r"takes 2 inputs.*keeps \['log', 'count'"):
            session.run(*inputs)
    with pytest.raises(InvalidDataError, match=r"gives 1 output.*The session keeps"):
        session.run(1, 0, out=[None] * 4)
    assert session.state["log"].tolist() == [7]


def test_the_callers_arrays_and_the_state_are_apart(journal):
    initial = {"log": np.array([1, 2]), "count": 5}
    with journal.session(state=JOURNAL, initial=initial) as session:
        initial["log"][:] = 0
        first = session.state
        session.state["log"][:] = 0
        for _ in range(3):
            session.run(0, Deed.REVERSE)
        assert first["count"] == 5 and session.state["count"] == 8
        with journal.session(state=JOURNAL, initial=session.state) as branch:
            assert branch.run(4, Deed.APPEND)[0].tolist() == [3, 7]
        session.run(9, Deed.APPEND)
        session.reset()
        assert_close(session.state, first)
        assert session.run(3, Deed.APPEND)[0].tolist() == [3, 6]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, InvalidArgumentError, "state"),
        ({"state": ["any"]}, InvalidArgumentError, "state must map outputs"),
        ({"state": {"no": "fixed"}}, InvalidDataError, "output 'no', but the outputs"),
        ({"state": {"any": 1}}, InvalidDataError, "input 1, but the inputs"),
        ({"state": {"fixed": "any"}}, InvalidDataError, "It maps outputs to inputs"),
        ({"state": {"any": "fixed", "five": "alias"}}, InvalidDataError, "'fixed'.* twice"),
        ({"state": {"any": "fixed", "whatever": "size"}}, InvalidDataError, "'any'.* twice"),
        ({"state": {"any": "size"}}, InvalidDataError, "float32, and the input is int64"),
        ({"state": {"five": "fixed"}}, InvalidDataError, r"shape \(5,\), and the input needs"),
        ({"state": {"square": "fixed"}}, InvalidDataError, r"shape \(4, None\)"),
        ({"state": {"words": "text"}}, InvalidDataError, "only numbers"),
        ({"state": {"fine": "coarse"}}, InvalidDataError, "its quant is"),
        ({"initial": [X]}, InvalidArgumentError, "initial must map"),
        ({"initial": {"any": X}}, InvalidDataError, "initial names the input 'any'"),
        ({"initial": {"size": 1}}, InvalidDataError, "which is not state"),
        ({"initial": {"fixed": X, "alias": X}}, InvalidDataError, "twice"),
        ({"initial": {"fixed": X[:3]}}, InvalidDataError, r"needs shape \(4,\)"),
        ({"initial": {"fixed": X.astype(int)}}, InvalidDataError, "needs float32"),
        ({"priority": "urgent"}, InvalidArgumentError, "priority must be"),
    ],
)
def test_wrong_state_is_refused_when_the_session_opens(client, options, error, message):
    with pytest.raises(error, match=message):
        client.model("misfits").session(
            **({"state": {"any": "fixed"}} if options else {}) | options
        )


def test_a_dynamic_shape_needs_a_first_value_and_a_bare_callable_has_no_state(client, journal):
    with pytest.raises(InvalidArgumentError, match=r"'log'.*dynamic shape.*initial="):
        journal.session(state=JOURNAL)
    with pytest.raises(InvalidArgumentError, match="declares no tensors"):
        client.model("bare").session(state={"output_0": "input_0"})


def test_an_output_that_cannot_be_the_next_input_fails_its_step(client):
    model = client.model("misfits", timeout_ms=None)
    with model.session(state={"whatever": "alias"}, initial={"alias": X}) as session:
        with pytest.raises(InvalidDataError, match=r"shape \(3,\), so it cannot be the next"):
            session.run(3, ["a"], [0] * 4)
        result = session.run(4, ["a", "b"], [0] * 4)
        assert result["words"].tolist() == ["a", "b"] and "whatever" not in result
        assert_close(session.state, {"fixed": X + 1})


@on_both_engines
def test_state_is_converted_as_other_tensors_are(client, device):
    source, x = stateful_models.summing([1, 2, 2, 2]), np.arange(8.0).reshape(1, 2, 2, 2)
    info, state = TensorInfo(dtype="float64", layout="NHWC", model_layout="NCHW"), {"next": "total"}
    options = {"device": device, "timeout_ms": None}
    with client.load(source, input_info=info, output_info=info, **options) as model:
        session = model.session(state=state)
        for steps in (1, 2, 3):
            assert_close(
                session.run(x).as_dict() | session.state, {"y": -steps * x, "total": steps * x}
            )
    with pytest.raises(InvalidDataError, match=r"input is float64\. Make them alike"):
        client.load(source, input_info=info, **options).session(state=state)
    first, last = (TensorInfo(layout=to, model_layout="NCHW") for to in ("NCHW", "NHWC"))
    with pytest.raises(InvalidDataError, match="its layout is NHWC, and the input's NCHW"):
        client.load(source, input_info=first, output_info=last, **options).session(state=state)


@on_both_engines
@pytest.mark.parametrize(
    "info", [TensorInfo(dtype="float64"), TensorInfo(layout="NHWC", model_layout="NCHW")]
)
def test_converting_the_state_spoils_no_output_of_the_same_value(client, device, info):
    shape = [1, 8, 64, 64]  # It is large enough to be computed in place.
    source = models.build(
        [
            helper.make_node("Add", ["total", "x"], ["next"]),
            helper.make_node("Identity", ["next"], ["y"]),
        ],
        [models.tensor(name, "f", shape) for name in ("x", "total")],
        [models.tensor(name, "f", shape) for name in ("next", "y")],
    )
    options = {"input_info": {"total": info}, "output_info": {"next": info}, "timeout_ms": None}
    x = np.arange(np.prod(shape), dtype="f").reshape(shape)
    with client.load(source, device=device, **options).session(state={"next": "total"}) as session:
        for steps in range(1, 5):
            assert_close(session.run(x).as_dict(), {"y": steps * x})


def test_an_installed_function_has_sessions_too(client):
    model = client.model("summaries", timeout_ms=None)
    pairs = zip(model.generate([1, 2, 3]), model.generate([7, 8, 9]), strict=True)
    assert [[result[0].tolist() for result in pair] for pair in pairs] == [
        [[1, 1], [1, 7]],
        [[2, 3], [2, 15]],
        [[3, 6], [3, 24]],
        [[1, 2, 3], [7, 8, 9]],
    ]


def test_a_session_has_its_own_defaults(journal):
    with journal.session(state=JOURNAL, initial=EMPTY_LOG, priority="high") as session:
        assert isinstance(session, trilane.Session)
        assert session.run(1, Deed.KEEP).priority is trilane.Priority.HIGH
        assert session.run(1, Deed.KEEP, priority="low").priority is trilane.Priority.LOW
