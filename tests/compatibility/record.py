"""Record what the importable Trilane promises, so that later versions can be held to it.

At a release, install it, and run this from the repository's root on a machine with two cores:

    python -m tests.compatibility.record tests/compatibility/release2 examples

The second argument is the folder of that release's examples. First add any new setting to
``samples/``, and any new message to ``converse``.
"""

import argparse
import contextlib
import pickle
import shutil
import tempfile
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

import trilane
from tests.compatibility import api, commands, facts, monitoring, pickles, wire
from tests.compatibility.monitoring import AN_HOUR_MS, SETTINGS
from tests.support import models
from tests.support.daemon import Daemon
from tests.support.raw import memfd
from tests.support.waiting import reaches
from trilane.clients.gateway.routes import Gateway


def converse(daemon):
    """Make a client and a daemon exchange every message, with several kinds of outcome."""
    with daemon.connect(name="compatibility") as client:
        client.devices()
        client.supported_operations(models.add(), "core")
        with client.load(models.add(), device="core", priority="high", timeout_ms=60_000) as add:
            add.run(models.X)
            add.submit(2 * models.X, priority="mid").result()
            add.profile(models.X, runs=2)
            with (
                memfd(bytes(16) + (3 * models.X).tobytes()) as file,
                client.import_buffer(file, [4], "float32", offset=16) as buffer,
            ):
                add.run(buffer)
            add.trim()
        _load_in_other_ways(client)
        _fail_in_each_way(client)
        with contextlib.suppress(trilane.ResourceExhaustedError):
            daemon.connect(name="one too many")


def _load_in_other_ways(client):
    options = {"device": "core", "timeout_ms": None}
    info = trilane.TensorInfo(dtype="uint8", quant=(0.5, 3))
    with client.load(models.add(), input_info={"x": info}, output_info=[info], **options) as model:
        model.run(np.arange(4, dtype=np.uint8))
    with client.load(models.repeat(), **options) as model:  # Its output is spilled.
        model.run(np.float32([7]), np.array([2, 3]))
    with tempfile.TemporaryDirectory() as folder:
        external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        onnx.save(onnx.load_from_string(models.add(5)), f"{folder}/apart.onnx", **external)
        with client.load(f"{folder}/apart.onnx", **options) as model:
            model.run(models.X)


def _fail_in_each_way(client):
    with contextlib.suppress(trilane.InvalidModelError):
        client.load(b"no model", device="core")
    with client.model("sleep", timeout_ms=None) as sleep:
        job = reaches(sleep.submit(AN_HOUR_MS), trilane.RequestStatus.RUNNING)
        job.cancel()
        sleep.submit(AN_HOUR_MS, timeout_ms=50).exception()
    with client.load(models.repeat(), device="core", timeout_ms=None) as repeat:
        too_small = client.buffer([1, 1], "float32")
        repeat.submit(np.float32([7]), np.array([2, 3]), out=[too_small]).exception()


def burst(daemon):
    with daemon.connect(name="compatibility") as client:
        x = client.buffer([4], "float32")
        x.array[:] = models.X
        with client.model("add", timeout_ms=None) as add, add.burst([x]) as opened:
            opened.run()


def _routes():
    options = SimpleNamespace(token=None, max_priority=trilane.Priority.HIGH, timeout_ms=None)
    application = Gateway(None, options).application()
    return [
        f"{method} {route.path}"
        for route in application.routes
        for method in sorted(route.methods - {"HEAD"})
    ]


def _record_files(folder, examples):
    shutil.copytree(facts.HERE / "samples", folder)
    for example in examples.glob("*.toml"):
        shutil.copy(example, folder)
    (folder / "add.onnx").write_bytes(models.add())
    given = tomllib.loads((folder / "every_setting.toml").read_text())
    missing = commands.settings_of().keys() - {*given, "cpus"}
    assert not missing, f"add {missing} to samples/every_setting.toml"
    facts.write(folder / "values.txt", commands.describe_files(folder))


def _record_pickles(folder, daemon):
    folder.mkdir()
    with daemon.connect() as client:
        for name, value in pickles.samples(client).items():
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    facts.write(folder / "values.txt", pickles.describe_pickles(folder))


def _record_wire(folder):
    folder.mkdir()
    with Daemon(cores=1, max_clients=1, **SETTINGS) as daemon, wire.recording() as steps:
        converse(daemon)
    wire.write(folder / "conversation.jsonl", steps)
    with Daemon(cores=2, **SETTINGS) as daemon, wire.recording() as steps:
        burst(daemon)
    wire.write(folder / "burst.jsonl", steps)
    with wire.recording() as steps:
        trilane.embedded(name="compatibility", cores=1).close()
    wire.write(folder / "embedded.jsonl", steps)


def record(folder, examples):
    folder.mkdir()
    facts.write(folder / "api.txt", api.describe_all())
    facts.write(folder / "commands.txt", commands.describe_commands())
    facts.write(folder / "settings.txt", commands.describe_settings())
    _record_files(folder / "files", examples)
    _record_wire(folder / "wire")
    with Daemon(cores=1, **SETTINGS) as daemon:
        facts.write(folder / "reports.txt", monitoring.describe_reports(daemon))
        facts.write(folder / "routes.txt", monitoring.describe_routes(daemon, _routes()))
        _record_pickles(folder / "pickles", daemon)
    with Daemon(cores=2, **SETTINGS) as daemon:
        facts.write(folder / "burst_stats.txt", monitoring.describe_burst(daemon))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the recording")
    parser.add_argument("examples", type=Path, help="the folder of the release's examples")
    arguments = parser.parse_args()
    record(arguments.folder.resolve(), arguments.examples)
