"""Whole models on several threads, on the process's own CPUs and on borrowed ones."""

import random
import threading
from functools import cache

import numpy as np
import pytest

from tests.support import real_models
from tests.workers.compute.executor.test_memo import stack
from tests.workers.compute.executor.test_runner import Stopped, stop_at
from tests.workers.compute.helpers import (
    helped,
    helper_states,
    lending,
    needs_two_cpus,
    wait_for,
    wait_until_asleep,
)
from tests.workers.compute.models import Builder, Core, integers, noise
from trilane import InvalidDataError
from trilane.cli import architectures
from trilane.workers.backends.core import CoreBackend
from trilane.workers.compute.native.target import host
from trilane.workers.compute.workspace import never_interrupt

pytestmark = needs_two_cpus


def dense():
    b = Builder(opset=20)
    x = b.input("x", (None, 200))
    for seed, (rows, columns) in enumerate([(200, 1001), (1001, 77), (77, 515)]):
        x = b.Gelu(b.MatMul(x, noise(rows, columns, seed=seed) / 16))
    return b.build(b.MatMul(x, b.Transpose(x)))


def _mobilenet():
    path = real_models.shared_file("models/mobilenet_v2_224_uint8.tflite")
    return path.read_bytes(), integers(np.uint8, 1, 224, 224, 3)


def _minilm():
    ids = np.arange(1000, 1077)[None]
    return real_models.minilm().read_bytes(), ids, ids * 0 + 1, ids * 0


_MODELS = {
    "dense": lambda: (dense(), noise(333, 200)),
    "repeated layers": lambda: (stack(4), noise(1, 40, 9000)),
    "resnet18": lambda: (architectures.resnet18(size=100), noise(1, 3, 100, 100)),
    "mobilenet": _mobilenet,
    "minilm": _minilm,
}


@cache
def _opened(name):
    model, *inputs = _MODELS[name]()
    return Core(model), inputs


def _bytes(core, inputs):
    return [result.tobytes() for result in core.run(*inputs)]


@pytest.fixture(scope="module", autouse=True)
def _forget_models():
    yield
    _opened.cache_clear()


@pytest.mark.parametrize("name", _MODELS)
def test_any_number_of_threads_gives_the_same_bytes_after_any_stop(name):
    core, inputs = _opened(name)
    expected = _bytes(core, inputs)
    for threads in (2, 3, 5, 1):
        core.executable.close()
        core.executable, before = CoreBackend().open(core.image, threads), helped()
        for call in range(3):
            assert _bytes(core, inputs) == expected
            with pytest.raises(Stopped):
                core.run(*(x // 2 for x in inputs), checkpoint=stop_at(call))
            wait_until_asleep()
        if threads > 1:
            wait_for(lambda: _bytes(core, inputs) and helped() > before)  # noqa: B023
        else:
            assert helped() == before


@pytest.mark.parametrize("name", _MODELS)
def test_loans_that_come_and_go_at_random_change_no_byte(name):
    core, inputs = _opened(name)
    expected, before, done = _bytes(core, inputs), helped(), threading.Event()

    def change_loans():
        draw = random.Random(0)
        while not done.wait(draw.uniform(0, 0.001)):
            draw.choice([lender.lend, lender.lend, lender.recall])()

    with lending() as lender:
        (broker := threading.Thread(target=change_loans)).start()
        try:
            while len(lender.wishes) < 10 or (helped() == before and len(lender.wishes) < 1000):
                assert _bytes(core, inputs) == expected
        finally:
            done.set()
            broker.join()
        wait_until_asleep()
    assert helped() > before


def test_a_profile_is_shared_as_a_run_is():
    (core, inputs), before = _opened("dense"), helped()
    with lending() as lender:
        lender.lend()
        wait_for(lambda: core.executable.profile(inputs, never_interrupt, 1) and helped() > before)


def test_a_bad_index_is_explained_whichever_thread_meets_it():
    b = Builder()
    core = Core(b.build(b.Gather(noise(50, 512), b.input("rows", (None,), np.int64))))
    with lending() as lender:
        lender.lend()
        for place in range(0, 4000, 333):
            rows = np.arange(4000) % 50
            assert (core.run(rows)[0] == noise(50, 512)[rows]).all()
            rows[place] = 50
            with pytest.raises(InvalidDataError, match="50"):
                core.run(rows)
        assert lender.wishes


def test_the_wish_grows_with_the_work_and_a_small_run_wakes_nobody():
    core, _ = _opened("dense")
    lanes = host().target.lanes  # Wider registers take more rows in the same time.
    with lending() as lender:
        lender.lend()
        wait_until_asleep()
        before = helper_states()
        core.run(noise(2 * lanes, 200))
        assert (lender.wishes, helper_states()) == ([], before)
        for rows in (15 * lanes, 64 * lanes, 256 * lanes):
            core.run(noise(rows, 200))
    few, more, most = lender.wishes
    assert 2 <= few <= 4 and few < more < most


def test_a_run_that_is_mostly_numpy_wishes_for_nothing():
    wishes = []
    for sums in (0, 20):
        b = Builder()
        x = b.MatMul(b.input("x", (2000, 64)), noise(64, 512))
        for _ in range(sums):
            x = b.CumSum(x, np.array(1))
        with lending() as lender:
            Core(b.build(x)).run(noise(2000, 64))
        wishes.append(len(lender.wishes))
    assert wishes == [1, 0]
