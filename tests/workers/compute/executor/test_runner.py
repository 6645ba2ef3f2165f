"""Plans, the shared arena, checkpoints and images."""

import itertools
import mmap
import tracemalloc

import numpy as np
import psutil
import pytest

from tests.workers.compute.models import Builder, Core, check, mapped, noise
from trilane.cli import architectures
from trilane.runtime.errors import InvalidDataError, InvalidModelError, ResourceExhaustedError
from trilane.workers.backends.core import CoreBackend
from trilane.workers.compute.executor.runner import WORKSPACE
from trilane.workers.compute.formats.image import read_image
from trilane.workers.compute.limits import KEPT_BYTES, MAX_PLANS, MIB
from trilane.workers.compute.native import library
from trilane.workers.compute.native.team import phases
from trilane.workers.compute.workspace import never_interrupt


class Stopped(BaseException):
    pass


def stop_at(call):
    calls = itertools.count()

    def checkpoint():
        if next(calls) == call:
            raise Stopped

    return checkpoint


def sized_by_input():
    """The mean of an n x n matrix of x, for the n that an input's values give."""
    b = Builder()
    x, n = b.input("x", (1,)), b.input("n", (1,), np.int64)
    square = b.Expand(x, b.Concat(n, n, axis=0))
    return b.build(b.ReduceMean(square, keepdims=0), b.Shape(square), x)


def mixed():
    b = Builder(opset=20)
    x = b.input("x", ("n", 4, 9, 9))
    x = b.Conv(x, noise(4, 1, 3, 3), group=4, pads=[1] * 4)
    x = b.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4)
    scores = b.Softmax(b.MatMul(x, b.Transpose(x, perm=[0, 1, 3, 2])))
    x = b.LayerNormalization(b.MatMul(scores, x), noise(9))
    return b.build(b.Softmax(b.Gelu(b.MatMul(x, noise(9, 2)))))


def resident_bytes():
    return psutil.Process().memory_info().rss


@pytest.mark.parametrize(
    ("build", "shape"),
    [(mixed, (2, 4, 9, 9)), (lambda: architectures.resnet18(size=100), (1, 3, 100, 100))],
    ids=["mixed", "resnet18"],
)
def test_the_same_bytes_whatever_came_before(monkeypatch, build, shape):
    monkeypatch.setattr(library, "POLL_CYCLES", 0)
    core, x = Core(build()), noise(*shape)
    expected = core.run(x)[0].tobytes()
    misaligned = np.ndarray(shape, x.dtype, bytearray(x.nbytes + 4), 4)
    misaligned[...] = x
    for call in (0, 3, 6):
        with pytest.raises(Stopped):
            core.run(x * 2, checkpoint=stop_at(call))
        for arena in (WORKSPACE.tensors, WORKSPACE.temporaries):
            np.frombuffer(arena.take(0), np.uint8).fill(255)
        assert core.run(misaligned)[0].tobytes() == expected
    assert (
        CoreBackend().open(mapped(core.image), 1).run([x], never_interrupt)[0].tobytes() == expected
    )


def test_a_long_convolution_can_stop_part_way():
    b = Builder()
    core = Core(b.build(b.Conv(b.input("x", (1, 8, 300, 300)), noise(128, 8, 7, 7))))
    with pytest.raises(Stopped):
        core.run(noise(1, 8, 300, 300), checkpoint=stop_at(20))


def test_shapes_from_an_inputs_values():
    core = check(sized_by_input(), np.float32([2]), np.int64([3]))
    for n in (5, 3, 40):
        mean, shape, x = core.run(np.float32([n]), np.int64([n]))
        assert (mean, shape.tolist(), x) == (n, [n, n], n)
    with pytest.raises(InvalidDataError, match="negative"):
        core.run(np.float32([1]), np.int64([-2]))


def test_shapes_from_computed_values():
    b = Builder()
    x = b.input("x", (None,))
    y = b.Neg(x)
    count = b.ReduceSum(b.Cast(b.Greater(x, 0.0), to=7))
    model = b.build(b.Slice(y, [0], count), y)
    for seed in range(4):
        check(model, noise(9, seed=seed))


@pytest.mark.parametrize("n", [100_000, 2**40])
def test_a_plan_past_the_memory_limit(n):
    core = Core(sized_by_input())
    with pytest.raises(ResourceExhaustedError, match="limit"):
        core.run(np.float32([1]), np.int64([n]))
    assert core.run(np.float32([1]), np.int64([2]))[0] == 1


def test_a_huge_run_leaves_no_memory_behind():
    core, before = Core(sized_by_input()), resident_bytes()
    assert core.run(np.float32([1]), np.int64([8000]))[0] == 1
    assert resident_bytes() - before < KEPT_BYTES


@pytest.mark.parametrize("least", [0, 1 << 62], ids=["with phases", "without"])
def test_memory_is_flat_over_many_shapes(least, monkeypatch):
    """A table with phases is longer, so either all of these have them or none has."""
    monkeypatch.setattr(phases, "LEAST_SHARED_CYCLES", least)
    core = Core(mixed())
    tracemalloc.start()
    try:
        held = []
        for batch in range(1, 4 * MAX_PLANS):
            core.run(noise(batch, 4, 9, 9))
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[-1] < 1.3 * held[2 * MAX_PLANS]


def test_closing_lets_go_of_the_image_and_the_arena():
    image = bytes(Core(sized_by_input()).image)
    with mmap.mmap(-1, len(image)) as memory:  # Closing it fails while anything views it.
        memory.write(image)
        executable = CoreBackend().open(memoryview(memory), 1)
        executable.run([np.float32([1]), np.int64([2800])], never_interrupt)
        before = resident_bytes()
        executable.close()
        assert before - resident_bytes() > 10 * MIB


def test_weights_are_used_in_place():
    core = Core(mixed())
    for weights in read_image(core.image).constants.values():
        assert np.shares_memory(weights, np.frombuffer(core.image, np.uint8))
        assert weights.ctypes.data % 64 == 0


def test_steps_remember_their_source_nodes():
    b = Builder()
    core = Core(b.build(b.Relu(b.Add(b.MatMul(b.input("x", (2, 3)), noise(3, 4)), noise(4)))))
    assert [step.sources for step in read_image(core.image).steps] == [("matmul0", "add1", "relu2")]


def test_an_empty_batch():
    assert Core(mixed()).run(noise(0, 4, 9, 9))[0].shape == (0, 4, 9, 2)


@pytest.mark.filterwarnings("error")
def test_no_warnings():
    b = Builder()
    x = b.input("x", (2,))
    core = Core(b.build(b.Div(b.Log(x), b.Exp(b.Div(1.0, 0.0)))))
    assert np.isnan(core.run(np.float32([0, -1]))[0]).all()


def test_warming_tolerates_a_model_that_refuses_zeros():
    b = Builder()
    core = Core(b.build(b.Div([6], b.input("x", (None,), np.int64))))
    core.executable.warm(core.signature, never_interrupt)
    assert core.run(np.int64([2]))[0] == 3


def test_a_damaged_image():
    image = bytes(Core(mixed()).image)
    for cause, damaged in {
        "not a model compiled": b"X" + image[1:],
        "format version 99": image[:8] + b"\x63" + image[9:],
        "checksum": image[:40] + b"\xff" + image[41:],
        "damaged": image[:-80],
    }.items():
        with pytest.raises(InvalidModelError, match=cause):
            CoreBackend().open(mapped(damaged), 1)
