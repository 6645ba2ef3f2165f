"""Models that the operator installs: files, and Python code."""

import subprocess

import numpy as np
import pytest

import trilane
import trilane.aio
from tests.clients.models.test_loading import save_with_external_data
from tests.support import models, python_models
from tests.support.daemon import TRILANE, flags
from tests.support.devices import installing
from tests.support.models import X
from tests.support.scripts import output_of

SETTINGS = installing("add", "echo", "moody")


def test_a_function_has_its_declared_tensors_and_is_checked_against_them(client):
    add = client.model("add", priority="high")
    assert (add.name, add.device, add.priority) == ("add", "python", trilane.Priority.HIGH)
    assert add.inputs == (trilane.TensorSpec("x", (4,), np.float32),)
    assert add.run({"x": X})["y"].tolist() == [1, 2, 3, 4]
    with pytest.raises(trilane.InvalidDataError, match=r"needs shape \(4,\)"):
        add.run(X[:3])


@pytest.mark.parametrize(
    ("mood", "complaint"),
    [
        (2, "gave 2 outputs, and declares 1"),
        (3, r"float64 of shape \(3,\) as 'y', and declares float32 of shape \(2,\)"),
        (4, "gave int64"),
        (5, "gave a NoneType"),
        (6, "raised KeyError: 6"),
    ],
)
def test_a_function_that_misbehaves_fails_its_request(daemon, client, mood, complaint):
    daemon.expects_tracebacks = True
    moody = client.model("moody")
    with pytest.raises(trilane.OperationFailedError, match=complaint):
        moody.run(mood)
    assert moody.run(0)[0].dtype == np.float32


def test_a_bare_callable_takes_and_gives_any_tensors(client):
    echo = client.model("echo")
    assert echo.inputs == echo.outputs == ()
    big = np.arange(300_000).astype(">i4")[::2]
    for arrays in [
        (X,),
        (X,),
        (X > 1, big, 2.5),
        (X > 1, big, 2.5),
        (),
        (np.empty((0, 3)),),
        (big,),
    ]:
        result = echo.run(*arrays)
        assert result.names == tuple(f"output_{i}" for i in range(len(arrays)))
        for ours, theirs in zip(result, map(np.asarray, arrays), strict=True):
            assert ours.dtype.name == theirs.dtype.name and np.array_equal(ours, theirs)
    source, target = client.buffer(4, np.int16), client.buffer(4, np.int16)
    source.array[:] = 7
    assert echo.run(source, X, out=[target])[1].tolist() == X.tolist()
    assert target.array.tolist() == [7] * 4
    for bad in ("text", {"x": X}, [[1], [2, 3]]):
        with pytest.raises(trilane.InvalidDataError):
            echo.run(bad)


def test_a_client_can_neither_name_code_nor_use_what_is_not_installed(client):
    reference = "tests.support.python_models:add"
    with pytest.raises(trilane.InvalidArgumentError, match=r"has 'add', 'echo', 'moody'.*--model"):
        client.model(reference)
    with pytest.raises(trilane.NotSupportedError, match="no device 'python'"):
        client.load(reference.encode(), device="python")


async def test_asyncio_has_the_same_calls(daemon):
    async with trilane.aio.connect(daemon.address) as client:
        add = await client.model("add")
        frame = await client.buffer(add.inputs[0])
        assert (await add.run(frame))[0].tolist() == [1] * 4
        assert (await add.profile(X)).device == "python"
        await add.trim()
        assert (await client.devices())[0].name == "core"
        assert (await client.supported_operations(models.add()))[0].supported


def test_a_config_installs_files_and_code_from_its_own_folder_and_they_survive_a_restart(
    serve, tmp_path
):
    save_with_external_data(tmp_path / "my models" / "m.onnx")
    (tmp_path / "mine.py").write_text("def make(): return lambda x: x * 2")
    (tmp_path / "c.toml").write_text('[models]\n"плюс" = "my models/m.onnx"\ntwice = "mine:make"')
    daemon = serve(config=tmp_path / "c.toml")
    client = daemon.connect()
    plus, twice = client.model("плюс"), client.model("twice")
    same = client.load(tmp_path / "my models" / "m.onnx")
    assert same.device == plus.device == "core"
    rows = [(m["name"], m["installed"], m["references"]) for m in daemon.stats()["models"]]
    assert rows == [("плюс", True, 2), ("twice", True, 1)]
    daemon.kill()
    daemon.start()
    assert plus.run(X)[0].tolist() == [1, 2, 3, 4] and twice.run(X)[0].tolist() == [0, 2, 4, 6]


@pytest.mark.daemon
def test_embedded_installs_what_its_owner_can_import(files):
    with trilane.embedded(
        cores=1, model={"f": python_models.add, "g": files / "add.onnx"}
    ) as client:
        assert [client.model(name).run(X)[0][0] for name in "fg"] == [1, 1]
    code = """
        def make(): ...
        try: trilane.embedded(model={"m": make})
        except trilane.InvalidArgumentError as error: print(error)
    """
    assert "cannot import 'make'. Move it to the top level of a module" in output_of(code)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (
            {"model": "m=nope.onnx"},
            "install the model 'm' from 'nope.onnx': the file does not exist",
        ),
        ({"model": "m=nope:make"}, "No module named 'nope'. Install its package"),
        (installing("no_callable"), "must return a callable or a Function, and gave 5"),
        ({"model": "m.onnx"}, "--model must be NAME=FILE"),
        (
            {"backend": "os:getcwd"},
            "cannot load the backend os:getcwd: TypeError: it is no subclass",
        ),
        ({"backend": "npu"}, "a backend is given as module:Class"),
        ({"cores_per_worker": 2}, "cores_per_worker is 2, which does not divide the daemon's 1"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
@pytest.mark.daemon
def test_what_cannot_be_installed_stops_the_start_with_one_line(
    tmp_path_factory, settings, complaint
):
    address = tmp_path_factory.mktemp("d")
    command = [*TRILANE, "serve", "--cores=1", f"--address={address}", *flags(settings)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and not done.stdout
    assert complaint in done.stderr and done.stderr.count("\n") == 1
