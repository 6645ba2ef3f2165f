"""Profiling a model, from Python and with ``trilane profile``."""

import json
import subprocess

import numpy as np
import pytest
from onnx import helper

import trilane
from tests.support import devices, models
from tests.support.daemon import TRILANE
from tests.support.models import X

SETTINGS = devices.installing("sleep")
ROWS = np.ones((256, 512), np.float32)


def layers():
    """A large layer with its activation, then a small one."""
    nodes = [
        helper.make_node("MatMul", ["x", "wide"], ["a"], "large [bold]\x1b"),
        helper.make_node("Relu", ["a"], ["b"], "activation"),
        helper.make_node("MatMul", ["b", "narrow"], ["y"], "small"),
    ]
    io = [models.tensor("x", "f", [256, 512])], [models.tensor("y", "f", [256, 2])]
    return models.build(nodes, *io, wide=np.ones((512, 1024), "f"), narrow=np.ones((1024, 2), "f"))


@pytest.mark.parametrize("device", ["core", "onnxruntime"])
def test_steps_have_their_time_and_their_bytes(client, device):
    model = client.load(layers(), device=device)
    profile = model.profile(ROWS, runs=7)
    first, *_, last = steps = profile.steps
    assert (profile.device, profile.runs) == (device, 7) and profile.image_bytes > 512 * 1024 * 4
    assert first.nodes[0].startswith("large") and last.nodes == ("small",)
    assert (first.written_bytes, last.written_bytes) == (256 * 1024 * 4, 256 * 2 * 4)
    assert first.read_bytes - first.weight_bytes == ROWS.nbytes and first.cycles is None
    assert first.share > 0.5 and sum(step.share for step in steps) == pytest.approx(1)
    assert sum(step.time_ms for step in steps) == pytest.approx(profile.total_ms)
    assert first.start_ms + first.time_ms <= last.start_ms
    assert model.run(ROWS)[0].shape == (256, 2)


def test_a_fused_step_counts_once_for_its_first_node(client):
    profile = client.load(layers(), device="core").profile(ROWS)
    large, activation, small = profile.nodes
    assert (activation.fused_into, activation.time_ms) == (large.name, None)
    assert large.time_ms + small.time_ms == pytest.approx(profile.total_ms)


def test_a_device_without_steps_gives_the_whole_run_and_invents_nothing(client):
    (step,) = client.model("sleep").profile(20.0, runs=3).steps
    assert step.time_ms >= 20 and (step.nodes, step.read_bytes) == ((), None)
    assert devices.load(client, "add", "litert").profile(X).nodes == ()


def test_a_profile_is_a_request_like_any_other(work):
    with pytest.raises(trilane.RequestTimeoutError):
        work.profile(*models.ENDLESS, timeout_ms=50)
    with pytest.raises(trilane.InvalidArgumentError, match="runs must be from 1 to 1000"):
        work.profile(*models.QUICK, runs=0)


def test_the_command_prints_tables_and_writes_a_trace(daemon, tmp_path):
    (tmp_path / "m.onnx").write_bytes(layers())
    command = [
        *TRILANE,
        "profile",
        tmp_path / "m.onnx",
        "--device=core",
        f"--address={daemon.address}",
    ]
    text = subprocess.check_output(command, text=True)
    assert all(
        part in text for part in ("fused step", "fused into", r"large [bold]\x1b", "1.0 MiB")
    )
    report = json.loads(
        subprocess.check_output([*command, "--json", "--trace", tmp_path / "t.json"])
    )
    spans = [
        e for e in json.loads((tmp_path / "t.json").read_text())["traceEvents"] if e["ph"] == "X"
    ]
    assert [e["dur"] for e in spans] == [step["time_ms"] * 1000 for step in report["steps"]]
