"""The engines read a session's state where it lies, and write it straight to its place."""

import mmap
import threading

import numpy as np
import pytest

from tests.support import decoders
from tests.support.engine import Device, bare
from tests.workers.compute.helpers import helped, needs_two_cpus
from tests.workers.compute.models import Builder, Core, assert_close, noise, run_session
from trilane import InvalidDataError
from trilane.workers.backends.onnx_runtime import session
from trilane.workers.compute.executor.plan import Plan
from trilane.workers.compute.native.team import phases
from trilane.workers.compute.workspace import never_interrupt

on_both_engines = pytest.mark.parametrize("engine", [Core, Device])


class Stepper:
    """Steps as a worker does. Each state gets new memory, and the last one's is then unmapped."""

    def __init__(self, executable, pairs, state):
        self.executable, self.pairs, self.state = executable, pairs, list(state)
        self.in_place = self.unchanged = []

    def step(self, *others, room=1 << 20):
        """The state's inputs follow the others. It returns copies of all the outputs."""
        old, new = ([mmap.mmap(-1, size) for _ in self.pairs] for size in (1 << 22, room))
        inputs = [*others, *map(_copy_in, old, self.state)]
        slots = zip(self.pairs, (np.frombuffer(x, np.uint8) for x in new), strict=True)
        places = {out: (len(others) + i, place) for i, (out, place) in enumerate(slots)}
        outputs = self.executable.step(inputs, places, never_interrupt)
        self.in_place = [outputs[x].ctypes.data == y.ctypes.data for x, (_, y) in places.items()]
        self.unchanged = [outputs[out] is inputs[index] for out, (index, _) in places.items()]
        results = list(map(np.array, outputs))
        self.state = [results[out] for out in self.pairs]
        del inputs, slots, places, outputs
        for memory in old + new:
            memory.close()  # This fails if the engine has kept a view.
        return results


def _copy_in(memory, array):
    view = np.ndarray(array.shape, array.dtype, memory)
    view[...] = array
    view.flags.writeable = False
    return view


class Text(Stepper):
    """Generates with a decoder, and compares each step with the bare engine's."""

    def __init__(self, opened, model):
        specs = opened.signature.inputs if isinstance(opened, Core) else opened.inputs
        super().__init__(
            opened.executable, range(1, len(specs) - 1), decoders.empty_cache(specs[2:])
        )
        self.oracle, self.length = bare(model), 0

    def add(self, count=1, **options):
        given = decoders.tokens(np.arange(self.length, self.length + count) % 47, self.length)
        expected = run_session(self.oracle, *given, *self.state)
        assert_close(results := self.step(*given, **options), expected, 1e-3)
        self.length += count
        return results


@pytest.fixture(autouse=True)
def binding_small_state(monkeypatch):
    monkeypatch.setattr(session, "_LEAST_BOUND_BYTES", 4096)


@pytest.fixture
def plans(monkeypatch):
    """Gets an item for each plan that is made rather than revised."""
    made, bind = [], Plan.bind
    monkeypatch.setattr(Plan, "bind", lambda *args, **named: made.append(1) or bind(*args, **named))
    return made


@on_both_engines
@pytest.mark.parametrize("style", decoders.STYLES)
def test_a_cache_grows_in_its_places(engine, style):
    text = Text(engine(model := decoders.decoder(style)), model)
    for count in (3, 1, 1, 1, 500, *[1] * 12, 2, 2, 2, 7, 1, 1, 1):
        text.add(count)
    assert all(text.in_place)
    text.add(room=64)
    assert not any(text.in_place)
    text.add()
    assert all(text.in_place)


@pytest.mark.parametrize("least", [0, phases.LEAST_SHARED_CYCLES], ids=["shared", "alone"])
@pytest.mark.parametrize("style", decoders.STYLES)
def test_two_texts_revise_their_plans_and_get_the_bytes_of_a_stateless_run(
    monkeypatch, plans, style, least
):
    monkeypatch.setattr(phases, "LEAST_SHARED_CYCLES", least)
    core, fresh = Core(model := decoders.decoder(style)), Core(model)
    texts, made = [Text(core, model), Text(core, model)], []
    for text, count in zip(texts, (70, 600), strict=True):
        text.add(count)
    for text in texts * 12:
        given, before = decoders.tokens([text.length % 47], text.length) + text.state, len(plans)
        results = text.add()
        made.append(len(plans) - before)
        fresh.executable.trim()
        assert [x.tobytes() for x in results] == [x.tobytes() for x in fresh.run(*given)]
    assert not any(made[2:])


@needs_two_cpus
@pytest.mark.parametrize("style", ["joined", "grouped"])
def test_helpers_give_the_same_bytes(monkeypatch, style):
    monkeypatch.setattr(phases, "LEAST_SHARED_CYCLES", 0)
    monkeypatch.setattr(phases, "wish", lambda *_: 2)
    model = decoders.decoder(style)
    one, two = Text(Core(model), model), Text(Core(model, threads=2), model)
    one.add(300), two.add(300)
    before = helped()
    while two.length < 308 or helped() == before:
        assert two.length < 2000, "no helper took a task"
        assert [x.tobytes() for x in one.add()] == [x.tobytes() for x in two.add()]


@on_both_engines
@pytest.mark.parametrize("style", ["joined", "grouped"])
def test_a_bad_step_is_explained_and_spoils_no_later_one(engine, style):
    text = Text(engine(model := decoders.decoder(style)), model)
    for count in (400, 1, 1, 1):
        text.add(count)
    with pytest.raises(InvalidDataError, match="999"):
        text.step(*decoders.tokens([999], text.length))
    with pytest.raises(InvalidDataError):
        text.step(*decoders.tokens([1], text.length + 5))
    text.add()
    assert all(text.in_place)


def leaving_alone(reader):
    """A model that passes its state on, and adds what ``reader`` picks from it to ``x``."""
    b = Builder()
    x, state = b.input("x", (4,)), b.Identity(b.input("state", ("n",)))
    return b.build(b.Add(x, reader(b, state)), b.Identity(b.Identity(state)))


READERS = {
    "nothing": lambda b, state: 1.0,
    "slice": lambda b, state: b.Slice(state, [0], [4]),
    "gather": lambda b, state: b.Gather(state, [3, 2, 1, 0]),
    "numpy": lambda b, state: b.GatherND(state, [[3], [2], [1], [0]]),
}


@on_both_engines
@pytest.mark.parametrize("size", [4, 1 << 18])
@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_state_that_is_left_alone_is_returned_as_it_came(engine, reader, size):
    executable, oracle = engine(model := leaving_alone(reader)).executable, bare(model)
    for seed in range(3):
        x, state = noise(4), noise(size, seed=seed)
        stepper, expected = Stepper(executable, [1], [state]), run_session(oracle, x, state)
        assert_close(stepper.step(x), expected)
        assert stepper.unchanged == [True]
        # Without a session, another output's buffer may be that input.
        assert_close(stateless := executable.run([x, state], never_interrupt), expected)
        assert not np.may_share_memory(stateless[1], state)


@on_both_engines
@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8, np.int64, bool])
def test_state_of_any_type_is_left_alone(engine, dtype):
    b = Builder()
    state = b.input("state", (1 << 16,), dtype)
    model = b.build(b.Cast(b.Slice(state, [0], [4]), to=1), b.Identity(state))
    stepper = Stepper(engine(model).executable, [1], [(np.arange(1 << 16) % 2).astype(dtype)])
    assert stepper.step()[0].tolist() == [0, 1, 0, 1]
    assert stepper.unchanged == [True]


@on_both_engines
def test_state_that_swaps_or_repeats(engine):
    b = Builder()
    first, second, third = (b.input(name, (1 << 16,)) for name in "abc")
    total = b.Add(second, third)
    model = b.build(b.Identity(total), b.Identity(first), total, b.Identity(third))
    state, oracle = [noise(1 << 16, seed=seed) for seed in range(3)], bare(model)
    stepper = Stepper(engine(model).executable, [0, 1, 2], state)
    for _ in range(5):
        expected = run_session(oracle, *stepper.state)
        assert_close(stepper.step(), expected)


@on_both_engines
def test_state_whose_growth_depends_on_the_data(engine):
    b = Builder()
    wanted, state = b.input("wanted", (4,), bool), b.input("state", ("n", 1024))
    model = b.build(b.Concat(state, b.Compress(noise(4, 1024), wanted, axis=0), axis=0))
    stepper, oracle = Stepper(engine(model).executable, [0], [noise(64, 1024)]), bare(model)
    for count in (1, 1, 1, 3, 3, 3, 0, 0, 0, 2, 2, 2):
        expected = run_session(oracle, np.arange(4) < count, *stepper.state)
        assert_close(stepper.step(np.arange(4) < count), expected)
    assert stepper.in_place == [True]


@on_both_engines
def test_a_cache_of_fixed_size_is_updated_in_its_place(engine):
    b = Builder()
    row, new = b.input("row", (1, 1), np.int64), b.input("new", (1, 1024))
    model = b.build(b.ScatterND(b.input("cache", (64, 1024)), row, new))
    stepper, oracle = Stepper(engine(model).executable, [0], [noise(64, 1024)]), bare(model)
    for index in range(4):
        given = np.int64([[index]]), noise(1, 1024, seed=index)
        expected = run_session(oracle, *given, *stepper.state)
        assert_close(stepper.step(*given), expected)
    assert stepper.in_place == [True]


def test_onnxruntime_steps_a_model_that_takes_strings():
    b = Builder()
    words, state = b.input("words", (1,), object), b.input("state", (1 << 16,))
    stepper = Stepper(
        Device(b.build(b.Identity(words), b.Neg(state))).executable, [1], [noise(1 << 16)]
    )
    for turn in range(1, 6):
        word, state = stepper.step(np.array(["word"], object))
        assert word == "word" and (state == (-1) ** turn * noise(1 << 16)).all()


def test_state_that_decides_addresses_stays_in_the_arena():
    """So a client that writes to its places in mid-run steers no kernel."""
    b = Builder()
    order = b.input("order", (1 << 14,), np.int64)
    moved = b.Gather(order, order)
    executable = Core(b.build(moved, b.Gather(noise(1 << 14), moved))).executable
    state, place = np.arange(1 << 14), np.zeros(1 << 17, np.uint8)
    stop = threading.Event()

    def scribble():
        while not stop.is_set():
            place.fill(0x7F)

    (thread := threading.Thread(target=scribble)).start()
    try:
        for _ in range(50):
            outputs = executable.step([state], {0: (0, place)}, never_interrupt)
            assert_close(outputs, [state, noise(1 << 14)])
    finally:
        stop.set()
        thread.join()
