"""Buffers as inputs and outputs, and when their memory is freed."""

import numpy as np
import pytest

from tests.support import models
from tests.support.daemon import memfds
from tests.support.models import X
from tests.support.scripts import output_of
from tests.support.waiting import until
from trilane import InvalidArgumentError, InvalidDataError


def test_a_buffer_is_zeroed_and_used_in_place(daemon, client, add, work):
    source, target = client.buffer(4, np.float32), client.buffer([4], "float32")
    assert source.array.tolist() == [0] * 4
    blocker = daemon.start_endless(work)
    plain = X.copy()
    copied, shared = add.submit(plain), add.submit(source, out=[target])
    plain[:] = source.array[:] = 10
    blocker.cancel()
    assert copied.result()[0].tolist() == [1, 2, 3, 4]
    assert shared.result()[0].tolist() == target.array.tolist() == [11] * 4
    assert np.shares_memory(shared.result()[0], target.array)
    assert add.run(target)[0].tolist() == [12] * 4


def test_out_may_be_roomy_or_partly_left_to_trilane(client):
    model = client.load(models.sum_and_difference(), device="core")
    roomy = client.buffer(10, np.float32)
    total, difference = model.run(X, X, out=[roomy, None])
    assert total.tolist() == [0, 2, 4, 6] == roomy.array[:4].tolist()
    assert difference.tolist() == [0] * 4


def test_a_buffer_that_is_too_small_gets_the_needed_shape(client, add):
    small = client.buffer(3, np.float32)
    with pytest.raises(InvalidDataError, match=r"output 'y'.*shape \(4,\)"):
        add.submit(X, out=[small])
    with pytest.raises(InvalidDataError, match=r"output 'y'.*shape \(2, 5\)"):
        client.load(models.repeat(), device="core").run([1.0], [2, 5], out=[small])


def test_buffers_that_cannot_serve_are_refused(daemon, client, add):
    good, closed = client.buffer(4, np.float32), client.buffer(4, np.float32)
    closed.close()
    with pytest.raises(InvalidDataError, match="overlaps"):
        add.run(good, out=[good])
    with pytest.raises(InvalidDataError, match="buffer of float32, got one of float64"):
        add.run(client.buffer(4, float))
    with pytest.raises(InvalidDataError, match=r"1 output.*out has 2"):
        add.run(X, out=[good, None])
    with pytest.raises(InvalidArgumentError, match="closed"):
        add.run(closed)
    with daemon.connect() as other, pytest.raises(InvalidArgumentError, match="another client"):
        add.run(other.buffer(4, np.float32))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, -1), "f4"), ((2, None), "f4"), (2.5, "f4"), (2, object), (2, ">f4"), (2, "nonsense")],
)
def test_a_buffer_needs_a_real_shape_and_type(client, shape, dtype):
    with pytest.raises(InvalidArgumentError, match="a buffer's"):
        client.buffer(shape, dtype)


def test_closing_waits_for_the_request_and_for_views(daemon, client, add, work):
    def buffers():
        return sum("trilane-buffer" in memfds(process) for process in daemon.processes())

    blocker = daemon.start_endless(work)
    source = client.buffer(4, np.float32)
    view = source.array
    view[:] = 5
    job = add.submit(source)
    source.close()
    add.close()
    with pytest.raises(InvalidArgumentError, match="closed"):
        add.run(X)
    blocker.cancel()
    assert job.result()[0].tolist() == [6] * 4
    until(lambda: len(daemon.stats()["models"]) == 1)
    assert "trilane-buffer" in memfds(daemon.processes()[0]) and view.tolist() == [5] * 4
    del view
    until(lambda: buffers() == 0)


def test_a_buffer_takes_one_descriptor_and_the_last_names_the_limit(daemon):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        client, buffers = trilane.connect(sys.argv[1]), []
        try:
            while True:
                buffers.append(client.buffer(4, np.float32))
        except trilane.ResourceExhaustedError as error:
            print(len(buffers), error)
    """
    count, message = output_of(code, daemon.address).split(maxsplit=1)
    assert int(count) > 1000 and "raise `ulimit -n`" in message
