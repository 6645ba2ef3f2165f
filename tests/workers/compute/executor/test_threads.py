"""A model that is opened on several threads, as in a worker with several cores."""

import pytest

from tests.workers.compute.executor.test_runner import Stopped, stop_at
from tests.workers.compute.models import Builder, Core, noise
from trilane.cli import architectures
from trilane.workers.backends.core import CoreBackend


def dense():
    b = Builder(opset=20)
    x = b.input("x", (None, 200))
    for seed, (rows, columns) in enumerate([(200, 1001), (1001, 77), (77, 515)]):
        x = b.Gelu(b.MatMul(x, noise(rows, columns, seed=seed) / 16))
    return b.build(b.MatMul(x, b.Transpose(x)))


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize(
    ("build", "shape"),
    [(dense, (333, 200)), (lambda: architectures.resnet18(size=100), (1, 3, 100, 100))],
    ids=["dense", "resnet18"],
)
def test_any_number_of_threads_gives_the_same_bytes_after_any_stop(build, shape, threads):
    core, x = Core(build()), noise(*shape)
    expected = core.run(x)[0].tobytes()
    core.executable = CoreBackend().open(core.image, threads)
    for call in range(3):
        with pytest.raises(Stopped):
            core.run(x * 2, checkpoint=stop_at(call))
        assert core.run(x)[0].tobytes() == expected
