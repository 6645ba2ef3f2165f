"""Sessions on the variables of TFLite models, against an interpreter that is never reset."""

import asyncio
import subprocess

import numpy as np
import pytest

import trilane
from tests.support import models
from tests.support import stateful_files as files
from tests.support.daemon import TRILANE, stop_being
from tests.support.real_models import LiteRT, shared_file
from tests.support.tflite_files import Writer, one_operator, pack, result
from tests.workers.compute.importers.from_tflite import programs
from tests.workers.compute.importers.from_tflite.cases import recurrent
from tests.workers.compute.importers.from_tflite.cases.base import FIELDS
from tests.workers.compute.models import assert_close, integers, noise
from trilane import InvalidArgumentError, InvalidDataError, NotSupportedError, TensorInfo

INPUTS = [noise(*files.SHAPE, seed=seed) for seed in range(8)]
WAKE_WORD = "more_models/wake_word_streaming_int8.tflite"
on_both = pytest.mark.parametrize("device", ["core", "litert"])


def follows_litert(session, file, inputs=INPUTS, tolerance=1e-4):
    theirs = LiteRT(file)
    for x in inputs:
        assert_close(session.run(x), theirs.run(x, fresh=False), tolerance)


def compiled(source, target):
    subprocess.run([*TRILANE, "compile", source, "-o", target], check=True)
    return target


def test_two_wake_word_sessions_outlive_their_workers(serve):
    """Noise seldom wakes it, so each step's variables are compared too."""
    path, daemon = shared_file(WAKE_WORD), serve(low_yields=False)
    model = daemon.connect().load(path, timeout_ms=None)
    file, names = files.showing_variables(path.read_bytes())
    sides = [(model.session(), LiteRT(file)) for _ in range(2)]
    assert (model.device, len(model.inputs), len(model.outputs)) == ("core", 1, 1)
    for step in range(200):
        if step % 40 == 20:
            daemon.kill_workers()
            daemon.settled()
        for number, (session, theirs) in enumerate(sides):
            x = integers(np.int8, *model.inputs[0].shape, seed=2 * step + number)
            ours, state = session.run(x), session.state
            assert_close([*ours, *(state[name] for name in names)], theirs.run(x, fresh=False), 0)
    assert sorted(state) == sorted(names) and all(x.std() > 1 for x in state.values())


@pytest.mark.parametrize(("build", "names"), files.CARRIED.items())
def test_auto_puts_a_model_where_its_variables_are_carried(client, build, names):
    model = client.load(build())
    with model.session() as session:
        assert list(session.state) == names
        follows_litert(session, build())
        assert_close(model.run(INPUTS[0]), LiteRT(build()).run(INPUTS[0]), 1e-4)
        session.reset()
        follows_litert(session, build())


def test_a_model_that_is_installed_compiled_or_cached_keeps_its_variables(serve, tmp_path):
    (source := tmp_path / "model.tflite").write_bytes(file := files.every_third_step())
    paths = {"plain": source, "compiled": compiled(source, tmp_path / "model.tvn")}
    (cache := tmp_path / "cache").mkdir(mode=0o700)
    entries = []
    for _ in range(2):
        daemon = serve(model=[f"{name}={path}" for name, path in paths.items()], cache_dir=cache)
        client = daemon.connect()
        for model in (*map(client.model, paths), *map(client.load, paths.values())):
            follows_litert(model.session(timeout_ms=None), file)
        entries.append({x.name: x.stat().st_ino for x in cache.iterdir()})
    assert entries[0] and entries[0] == entries[1]


def test_variables_outlive_the_daemon(serve):
    daemon, theirs = serve(), LiteRT(files.growing())
    session = daemon.connect().load(files.growing(), timeout_ms=None).session()
    assert_close(session.run(INPUTS[0]), theirs.run(INPUTS[0], fresh=False), 0)
    processes = daemon.processes()
    daemon.kill()
    stop_being(processes)
    daemon.start()
    assert_close(session.run(INPUTS[1]), theirs.run(INPUTS[1], fresh=False), 0)


@on_both
def test_the_digit_reader_goes_on_from_its_last_digit(client, device):
    file = shared_file("models/mnist_lstm_float.tflite").read_bytes()
    model = client.load(file, device=device)
    inputs = [abs(noise(*model.inputs[0].shape, seed=seed)) / 2 for seed in range(5)]
    with model.session() as session:
        assert list(session.state) == [
            "model/sequential/lstm/zeros",
            "model/sequential/lstm/zeros1",
        ]
        follows_litert(session, file, inputs, 1e-3)
        assert all(x.any() for x in session.state.values())


@on_both
@pytest.mark.parametrize(FIELDS, recurrent.STEPWISE)
def test_the_state_of_a_single_step_is_paired(client, device, name, operands, to, options, fields):
    file, (x,) = one_operator(name, operands, to, options, **fields)
    with client.load(pack(file), device=device).session() as session:
        follows_litert(session, pack(file), [x + step / 3 for step in range(5)])


@on_both
@pytest.mark.parametrize(
    ("name", "steps"), [("LSTM", [2]), ("UNIDIRECTIONAL_SEQUENCE_LSTM", [2, 6])]
)
def test_a_quantised_state_starts_at_its_zero_point(client, device, name, steps):
    table = "LSTM" if name == "LSTM" else "UnidirectionalSequenceLSTM"
    operands = recurrent.integer_lstm(steps=steps, projection=True, norms=True)
    file, (x,) = one_operator(name, *operands, table, fusedActivationFunction=4)
    with client.load(pack(file), device=device).session() as session:
        state, cell = session.state.values()
        assert (state == -4).all() and not cell.any()
        theirs = LiteRT(pack(file))
        for _ in range(3):
            assert abs(session.run(x)[0].astype(int) - theirs.run(x, fresh=False)[0]).max() <= 2


def test_initial_overrides_some_variables(client):
    model = client.load(files.every_third_step())
    with model.session(initial={"count": [2.0]}) as session:
        assert_close([session.state["total"]], [noise(*files.SHAPE)], 0)
        assert_close(session.run(INPUTS[1]), [noise(*files.SHAPE) + INPUTS[1]], 1e-6)
        with model.session(initial=session.state) as copy:
            for x in INPUTS:
                assert_close(copy.run(x), list(session.run(x)), 0)
        session.reset()
        assert session.state["count"] == 2


def test_named_state_is_carried_beside_the_variables(client):
    w = Writer()
    x, product = w.input(INPUTS[0]), w.input(INPUTS[0])
    programs.initialise(w, total=0 * INPUTS[0])
    total = w.ADD(programs.read(w, "total", result(shape=files.SHAPE)), x)
    w.ASSIGN_VARIABLE(programs.handle(w, "total"), total, to=[])
    model = client.load(w.build(w.MUL(product, x), total))
    names = model.outputs[0].name, model.inputs[1].name
    with model.session(state=dict([names]), initial={names[1]: 1 + 0 * INPUTS[0]}) as session:
        totals = [session.run(x)[0] for x in INPUTS]
        assert_close(totals, list(np.cumsum(INPUTS, axis=0)), 1e-5)
        assert_close([session.state[names[1]]], [np.prod(INPUTS, axis=0)], 1e-5)


def test_conversions_leave_the_variables_alone(client):
    wide = TensorInfo(dtype="float64")
    with client.load(files.total(), input_info=wide, output_info=wide).session() as session:
        totals = [session.run(np.float64(x))[0] for x in INPUTS]
        assert_close(totals, list(1 + np.cumsum(np.float64(INPUTS), axis=0)), 1e-5)
        assert session.state["total"].dtype == np.float32


def test_asyncio_sessions_carry_variables(daemon):
    async def main():
        async with trilane.aio.connect(daemon.address) as client:
            model = await client.load(files.total())
            async with model.session() as session:
                return [(await session.run(x))[0] for x in INPUTS]

    assert_close(asyncio.run(main()), list(1 + np.cumsum(INPUTS, axis=0)), 1e-5)


@pytest.mark.parametrize(
    ("build", "device", "options", "error", "words"),
    [
        (models.add, "core", {}, InvalidArgumentError, "no TFLite variables.*compile that again"),
        (programs.composite, "litert", {}, InvalidArgumentError, "no TFLite variables, so state"),
        (files.total, "litert", {}, NotSupportedError, 'Load it with device="core"'),
        (
            files.total,
            "litert",
            {"state": {"tensor5": "input0"}},
            NotSupportedError,
            "cannot carry",
        ),
        (files.assigned_before_its_initialiser, "core", {}, NotSupportedError, "CALL_ONCE uses"),
        (files.total, "core", {"initial": {"sum": INPUTS[0]}}, InvalidDataError, "'total'"),
        (files.total, "core", {"initial": {"total": [1.0]}}, InvalidDataError, r"shape \(2, 3\)"),
        (files.read_only, "core", {"initial": {"gain": INPUTS[0]}}, InvalidDataError, "constant"),
    ],
)
def test_a_session_that_cannot_work_is_refused(client, build, device, options, error, words):
    model = client.load(build(), device=device)
    with pytest.raises(error, match=words):
        model.session(**options)
