"""The command line as a user runs it: its reports, its errors and its exit statuses."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support import models
from tests.support.daemon import TRILANE
from tests.support.models import X


def trilane(*arguments, **env):
    command = [*TRILANE, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | env, timeout=150
    )


def report_of(*arguments, **env):
    done = trilane(*arguments, "--json", **env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_serve_says_in_one_line_that_it_is_ready(daemon):
    assert daemon.ready_line == f"trilane is ready at {daemon.address}, on 1 core\n"


def test_run_reads_and_writes_numpy_files(daemon, tmp_path):
    (tmp_path / "m.onnx").write_bytes(models.sum_and_difference())
    np.save(tmp_path / "a=1.npy", X)
    np.save(tmp_path / "b.npy", np.ones(4))
    done = trilane(
        *("run", tmp_path / "m.onnx", "--address", daemon.address, "--output", tmp_path / "out"),
        *("--input", f"b={tmp_path}/b.npy", "--input", f"a={tmp_path}/a=1.npy"),
    )
    assert (done.returncode, done.stderr) == (0, "") and "difference" in done.stdout
    with np.load(tmp_path / "out") as saved:
        assert saved["sum"].tolist() == [1, 2, 3, 4]
        assert saved["difference"].tolist() == [-1, 0, 1, 2]


def test_run_says_that_an_installed_model_stays_on_its_device(serve, files):
    address = serve(model=f"add={files}/add.onnx").address
    done = trilane("run", "add", "--address", address, "--device", "onnxruntime")
    assert done.returncode == 0 and "is installed on 'core'" in done.stderr


def test_run_starts_a_daemon_if_none_is_up_and_says_so(daemon, files, tmp_path):
    np.save(tmp_path / "x.npy", X)
    arguments = "run", files / "add.onnx", "--input", tmp_path / "x.npy", "--json"
    done = trilane(*arguments, TRILANE_ADDRESS=daemon.address + "-not")
    assert "embedded" in done.stderr
    (output,) = json.loads(done.stdout)["outputs"]
    assert (output["name"], output["shape"], output["max"], output["argmax"]) == ("y", [4], 4, 3)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("run {files}/nope.onnx --address {address}", "does not exist"),
        ("run {files}/add.onnx --address {address} --input q=1.npy", "a name from ['x']"),
        ("run {files}/add.onnx --address {address} --input x={files}/add.onnx", "not a whole .npy"),
        ("run {files}/add.onnx --address {address} --priority urgent", "'low', 'mid', 'high'"),
        ("run {files}/add.onnx --address {address}-not", "trilane serve"),
        ("stats --address {address}-not", "trilane serve"),
        ("serve --address {address}", "already"),
        ("serve --address {address}-2 --cores 0", "'cores'"),
        ("serve --address {address}-2 --cores two", "--cores"),
        ("serve --address {files}/add.onnx/x", "cannot serve|too long"),
        ("demo {files}/nope.onnx", "does not exist"),
        ("frobnicate", "invalid choice"),
    ],
)
def test_an_error_is_one_line_and_a_failing_exit(daemon, files, arguments, complaint):
    done = trilane(*arguments.format(files=files, address=daemon.address).split())
    lines = done.stderr.splitlines()
    assert done.returncode and not done.stdout and "Traceback" not in done.stderr
    assert [line for line in lines if line.startswith("trilane")] == lines[-1:]
    assert any(words in lines[-1] for words in complaint.split("|"))


def test_stats_as_json_and_as_tables_in_which_names_stay_text(daemon):
    name = "[bold]cam\x1b[2J\nera"
    with daemon.connect(name=name) as client:
        client.load(models.add(), device="core").run(X)
        assert report_of("stats", "--address", daemon.address)["apps"][0]["name"] == name
        table = trilane("stats", TRILANE_ADDRESS=daemon.address).stdout
    assert r"[bold]cam\x1b[2J\nera" in table and "\x1b" not in table


@pytest.mark.daemon
def test_the_demo_measures_its_cases_on_models_that_it_builds():
    done = trilane("demo", "--seconds", 4, "--json")
    assert "seeded random weights" in done.stderr and "round 1" in done.stderr
    report = json.loads(done.stdout)
    assert report["preemptions"] > 0
    for case in ("alone", "preempting", "one_core", "queued", "onnxruntime"):
        assert report[case]["samples"] > 0


@pytest.mark.daemon
def test_the_demo_takes_the_users_models(files):
    done = trilane("demo", files / "add.onnx", files / "add.onnx", "--seconds", 1)
    assert done.returncode == 0 and "seeded" not in done.stderr
    assert all(case in done.stdout for case in ("alone", "queue", "preempting"))
    assert "x the time of onnxruntime" in done.stdout


@pytest.mark.daemon
def test_the_demo_goes_on_without_onnxruntime(files, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = trilane(
        "demo", files / "add.onnx", files / "add.onnx", "--seconds", 0.1, PYTHONPATH=path
    )
    assert done.returncode == 0 and "Install the extra" in done.stderr
    assert "preempting" in done.stdout and "onnxruntime" not in done.stdout


@pytest.mark.daemon
def test_the_demo_leaves_onnxruntime_out_for_a_model_that_it_cannot_run(files, tmp_path):
    assert trilane("compile", files / "add.onnx", "-o", tmp_path / "add.npubin").returncode == 0
    done = trilane("demo", tmp_path / "add.npubin", files / "add.onnx", "--seconds", 0.1)
    assert done.returncode == 0 and "onnxruntime cannot run" in done.stderr
    assert "preempting" in done.stdout and "onnxruntime" not in done.stdout
