"""Bound requests, and buffers over the app's own files."""

import itertools
import os

import numpy as np
import pytest

import trilane
import trilane.aio
from tests.support import devices, models
from tests.support.models import X
from tests.support.waiting import until
from trilane import InvalidArgumentError, InvalidDataError

SETTINGS = devices.installing("shrink")


def test_a_request_runs_again_and_again_on_what_is_in_its_buffers(client, add):
    source, target = client.buffer(add.inputs[0]), client.buffer(add.outputs[0])
    with add.request({"x": source}, target, priority="high") as request:
        for value in range(3):
            source.array[:] = value
            result = request.run()
            assert target.array.tolist() == [value + 1] * 4
            assert np.shares_memory(result[0], target.array) and result.priority.name == "HIGH"
        heard = []
        job = request.submit(callback=heard.append, tag="t", priority="low")
        assert job.result().priority.name == "LOW" and until(lambda: heard) == [job]
    with pytest.raises(InvalidArgumentError, match="request is closed"):
        request.run()


def test_one_models_output_is_the_next_ones_input(client, add):
    buffers = [client.buffer(add.inputs[0]) for _ in range(3)]
    chain = [add.request([a], [b]) for a, b in itertools.pairwise(buffers)]
    assert [request.run()[0][0] for request in chain] == [1, 2]


def test_a_request_is_checked_when_it_is_made(client, add):
    good, short = client.buffer(4, "f"), client.buffer(3, "f")
    for inputs, outputs, error, complaint in [
        ([X], [good], InvalidArgumentError, "inputs must be a list with a Buffer"),
        ([short], [good], InvalidDataError, r"needs shape \(4,\)"),
        ([good], [short], InvalidDataError, r"needs a buffer of shape \(4,\)"),
        ([good], [good], InvalidDataError, "overlaps"),
        ([good], {"z": short}, InvalidDataError, "gives 1 output .*'z' is unknown"),
    ]:
        with pytest.raises(error, match=complaint):
            add.request(inputs, outputs)
    with pytest.raises(InvalidArgumentError, match=r"dynamic shape \(None,\)"):
        client.buffer(trilane.TensorSpec("x", [None], "f"))


def test_requests_and_imports_outlive_a_restart(serve, tmp_path):
    daemon = serve()
    client = daemon.connect()
    X.tofile(tmp_path / "x")
    request = devices.load(client, "add", "core").request(
        client.import_buffer(tmp_path / "x", 4, "f"), client.buffer(4, "f")
    )
    request.run()
    daemon.kill()
    daemon.start()
    assert request.run()[0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("offset", [0, 12, 4096, 8188])
def test_a_file_is_read_and_written_in_place(client, add, tmp_path, offset):
    path = tmp_path / "a file"
    path.write_bytes(bytes(offset) + X.tobytes() + bytes(16))
    source = client.import_buffer(path, 4, np.float32, offset=offset)
    with path.open("r+b") as file:
        target = client.import_buffer(file, add.outputs[0], offset=offset + 16)
    assert add.run(source, out=[target])[0].tolist() == [1, 2, 3, 4]
    assert np.fromfile(path, "f", offset=offset).tolist() == [0, 1, 2, 3, 1, 2, 3, 4]
    with pytest.raises(InvalidDataError, match="overlaps"):
        add.run(source, out=[client.import_buffer(path, 4, "f", offset=offset + 12)])


def test_a_memfd_or_another_clients_buffer(daemon, client, add):
    fd = os.memfd_create("frame")
    os.write(fd, X.tobytes())
    frame = client.import_buffer(fd, 4, "f")
    os.close(fd)
    with daemon.connect() as other:
        theirs = other.buffer(4, "f")
        add.run(frame, out=[client.import_buffer(theirs, 4, "f")])
        assert theirs.array.tolist() == [1, 2, 3, 4]


def test_a_read_only_file_is_an_input_only(client, add, tmp_path):
    X.tofile(tmp_path / "x")
    with open(tmp_path / "x", "rb") as file:
        frame = client.import_buffer(file.fileno(), 4, "f")
    assert not frame.array.flags.writeable and add.run(frame)[0][3] == 4
    with pytest.raises(InvalidDataError, match="read-only"):
        add.run(X, out=[frame])


def test_a_file_that_shrinks_fails_only_its_request(client, add, tmp_path):
    X.tofile(tmp_path / "x")
    frame = client.import_buffer(tmp_path / "x", 4, "f")
    add.run(frame)
    os.truncate(tmp_path / "x", 0)
    with pytest.raises(InvalidDataError, match="shrunk to 0 bytes, and needs 16"):
        add.run(frame)
    X.tofile(tmp_path / "x")
    name = np.frombuffer(os.fsencode(tmp_path / "x"), np.uint8)
    during, after = client.model("shrink").submit(name, frame), add.submit(X)
    with pytest.raises(trilane.OperationFailedError, match="SIGBUS"):
        during.result()
    assert after.result()[0][3] == 4


def test_what_cannot_be_imported_is_named(client, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    X.tofile(tmp_path / "x")
    for file, offset, complaint in [
        (tmp_path / "nope", 0, "No such file"),
        (tmp_path / "pipe", 0, "no file, memfd or dma-buf"),
        (tmp_path, 0, "directory"),
        (tmp_path / "x", 4, "has 16 bytes, and that shape and offset need 20"),
        (tmp_path / "x", 2, "multiple of the 4 bytes"),
        (999_999, 0, "Bad file descriptor"),
        (X, 0, "from a descriptor or a path"),
    ]:
        with pytest.raises(InvalidArgumentError, match=complaint):
            client.import_buffer(file, 4, "f", offset=offset)


async def test_with_asyncio(daemon, tmp_path):
    X.tofile(tmp_path / "x")
    async with trilane.aio.connect(daemon.address) as client:
        add = await client.load(models.add())
        buffers = await client.import_buffer(tmp_path / "x", 4, "f"), await client.buffer(4, "f")
        async with add.request(*buffers) as request:
            assert (
                (await request.run())[0].tolist()
                == (await request.submit())[0].tolist()
                == [1, 2, 3, 4]
            )
