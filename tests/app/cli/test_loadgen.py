"""``trilane loadgen`` and its mix files."""

import json
import signal
import subprocess

import numpy as np
import psutil
import pytest
from onnx import helper

from tests.app.cli.test_cli import report_of, trilane
from tests.support import devices, models
from tests.support.daemon import TRILANE
from tests.support.waiting import until
from trilane import InvalidArgumentError
from trilane.cli.inputs import given_or_random
from trilane.cli.mix_file import plan_from
from trilane.cli.parser import build_parser
from trilane.clients.loadgen.driver import arrival_times
from trilane.clients.loadgen.mix import Stream

SETTINGS = devices.installing("stall", "sleep")
MIX = """
seconds = 1
assert = ["cam.era.p99<60000", "$batch^.finished>0"]

[[stream]]
name = "cam.era"
model = "models/add.onnx"
priority = "high"
rate = 50
arrivals = "poisson"
notimode = "polling"

[[stream]]
name = "$batch^"
model = "models/work.onnx"
priority = "low"
concurrency = 2
timeout_ms = inf
inputs = { x = [128], shape = "shape.npy" }
"""


@pytest.fixture
def mix(tmp_path, files):
    (tmp_path / "models").symlink_to(files)
    np.save(tmp_path / "shape.npy", [128, 128])

    def write(content=MIX):
        (tmp_path / "mix.toml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return tmp_path / "mix.toml"

    return write


def plan(*arguments):
    return plan_from(build_parser().parse_args(["loadgen", *map(str, arguments)]))


def counted_by(daemon, name):
    (row,) = (row for row in daemon.settled()["usage"] if row["name"] == name)
    return {o: row[o] for o in ("finished", "timed_out", "cancelled", "failed", "rejected")} | {
        "unsent": 0
    }


def test_a_stall_shows_in_every_request_that_was_due_during_it(daemon):
    report = report_of(
        "loadgen",
        "stall",
        "--rate=40",
        "--seconds=2.5",
        "--input=4",
        TRILANE_ADDRESS=daemon.address,
    )
    free_at, least_ms = 0.0, []
    for number in range(100):  # one server, first in first out, with no overhead
        free_at = max(free_at, 25 * number) + (600 if number == 29 else 10)
        least_ms.append(free_at - 25 * number)
    stream, ordered = report["streams"]["stall"], sorted(least_ms)
    for name, rank in (("p50", 50), ("p90", 90), ("p99", 99), ("p99.9", 100), ("max", 100)):
        assert ordered[rank - 1] <= stream["latency_ms"][name] < ordered[rank - 1] + 300
    assert ordered[89] > 400, "a closed loop would have had one slow request"
    assert stream["requests"] == 100 and stream["outcomes"] == counted_by(daemon, "stall")


def test_a_stall_of_the_generator_cannot_hide_either_and_is_warned_of(daemon, files):
    command = [*TRILANE, "loadgen", files / "add.onnx", "--rate=100", "--seconds=1.5", "--json"]
    with subprocess.Popen(
        [*command, "--name=late", "--address", daemon.address], stdout=-1, stderr=-1, text=True
    ) as run:
        (app,) = until(
            lambda: [
                a for a in daemon.stats()["apps"] if a["name"] == "late" and a["total_requests"]
            ]
        )
        generator = psutil.Process(app["pid"])
        assert generator.ppid() == run.pid
        generator.send_signal(signal.SIGSTOP)
        stopped_at = daemon.stats()["uptime_s"]
        until(lambda: daemon.stats()["uptime_s"] > stopped_at + 0.4)
        generator.send_signal(signal.SIGCONT)
        out, err = run.communicate()
    stream = json.loads(out)["streams"]["late"]
    assert stream["latency_ms"]["p90"] > 200 and stream["outcomes"]["finished"] == 150
    assert "the generator was a bottleneck for 'late'" in err


def test_failures_count_as_misses_and_set_the_exit_code(daemon, tmp_path):
    np.save(tmp_path / "ms.npy", np.float32(30))
    arguments = "sleep", "--name=slow", "--rate=100", "--seconds=0.5", "--timeout-ms=200"
    checks = "--assert=p99<100000", "--assert", "slow.timed_out > 0"
    done = trilane(
        "loadgen",
        *arguments,
        *checks,
        f"--input={tmp_path}/ms.npy",
        "--json",
        "--address",
        daemon.address,
    )
    report = json.loads(done.stdout)
    assert done.returncode == 3 and [check["holds"] for check in report["assertions"]] == [
        False,
        True,
    ]
    assert report["streams"]["slow"]["outcomes"] == counted_by(daemon, "slow")
    assert "timeout of 200 ms" in report["streams"]["slow"]["first_error"]


def test_a_mix_with_its_table_its_plot_and_its_trace(daemon, mix, tmp_path):
    outputs = "--plot", tmp_path / "p.svg", "--trace", tmp_path / "t.json"
    done = trilane("loadgen", mix(), *outputs, "--address", daemon.address)
    assert done.returncode == 0, done.stderr
    rows = {line.split()[0]: line.split() for line in done.stdout.splitlines()}
    for name in ("cam.era", "$batch^"):
        assert int(rows[name][-1].replace(",", "")) == counted_by(daemon, name)["finished"] > 0
        assert name in (tmp_path / "p.svg").read_text()
    assert "cam.era.p99<60000 holds" in done.stdout
    names = {
        event["name"] for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    }
    assert {"cam.era: add, HIGH", "$batch^: work, LOW"} <= names


def test_what_a_client_refuses_by_itself_is_unsent_and_ctrl_c_ends_a_recording(serve, tmp_path):
    daemon = serve(max_client_memory_mb=8, **devices.installing("stall"))
    arguments = "loadgen", "stall", "--address", daemon.address, "--input=input_0=2x100000"
    outcomes = report_of(*arguments, "--concurrency=4", "--seconds=0.2")["streams"]["stall"][
        "outcomes"
    ]
    assert outcomes["unsent"] > 0 and outcomes | {"unsent": 0} == counted_by(daemon, "stall")
    command = [*TRILANE, *arguments, "--seconds=10", f"--trace={tmp_path}/t.json"]
    with subprocess.Popen(command, stderr=-1) as run:
        until(lambda: daemon.stats()["totals"]["finished"] > outcomes["finished"] + 5)
        run.send_signal(signal.SIGINT)
        assert run.wait(8) == 130 and b"Traceback" not in run.stderr.read()


def test_poisson_gaps_are_exponential_and_seeded():
    stream = Stream(model="m", arrivals="poisson", rate=1000)
    gaps = np.diff(times := arrival_times(stream, 100, (0, 0)))
    assert gaps.mean() == pytest.approx(0.001, 0.02) == gaps.std()
    assert np.array_equal(times, arrival_times(stream, 100, (0, 0)))


@pytest.mark.parametrize(
    "content",
    [
        MIX.encode("utf-8-sig"),
        MIX.replace("\n", "\r\n"),
        MIX.replace("timeout_ms", "timeout-ms").replace('"high"', '"HIGH"'),
        MIX.replace("[[stream]]", "[[streams]]").replace("rate = 50", "rate = 50.0"),
    ],
    ids=range(4),
)
def test_a_mix_as_people_save_it(mix, content):
    assert plan(mix()) == plan(mix(content))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("rate", "rat", "stream 'cam.era': unknown setting 'rat'. Did you mean 'rate'?"),
        ("seconds", "duration", "unknown setting 'duration'. The settings are stream, seconds"),
        (
            "rate = 50",
            'rate = "50"',
            "stream 'cam.era': bad setting 'rate': expected float, got '50'",
        ),
        ("rate = 50", "", "poisson arrivals need a 'rate'"),
        ('"low"', '"urgent"', "'priority': expected low, mid or high, got 'urgent'"),
        ('model = "models/add.onnx"', "", "stream 'cam.era': the setting 'model' is missing"),
        ("x = [128]", "x = 128", "bad setting 'inputs': expected str or a list"),
        ('"$batch^"\n', '"cam.era"\n', "two streams are called 'cam.era'"),
        ("cam.era.p99", "camera.p99", "must name one of the streams ['cam.era', '$batch^']"),
        ("p99<", "p99 under ", "One reads 'camera.p99<20'"),
        ("seconds = 1", "seconds = 1e9", "bad setting 'seconds': expected float <= 86400"),
        (MIX, "[stream]\nmodel = 'm'", "[[stream]], in double brackets"),
        (MIX, "", "the setting 'stream' is missing"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(mix, old, new, complaint):
    with pytest.raises(InvalidArgumentError) as caught:
        plan(path := mix(MIX.replace(old, new)))
    assert str(caught.value).startswith(f"{path}: ") and complaint in str(caught.value)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (
            "models/add",
            "add",
            "stream 'cam.era': bad setting 'model': '{}/add.onnx' does not exist. Give",
        ),
        (
            "x = [128]",
            "z = [128]",
            "stream '$batch^': bad setting 'inputs': 'work' has no input 'z'",
        ),
    ],
    ids=["model", "input"],
)
def test_so_does_one_that_only_the_daemon_can_tell(daemon, mix, tmp_path, old, new, complaint):
    done = trilane("loadgen", mix(MIX.replace(old, new)), "--address", daemon.address)
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert f"mix.toml: {complaint.format(tmp_path)}" in done.stderr


def test_a_streams_max_batch_joins_its_requests(serve, tmp_path):
    (file := tmp_path / "rows.onnx").write_bytes(models.add(1, [None]))
    daemon = serve(cores=1, model=f"installed={file}")
    given = {"file": ("rows.onnx", 4), "used": ("installed", 4), "plain": ("rows.onnx", 1)}
    stream = '[[stream]]\nname = "{}"\nmodel = "{}"\nmax_batch = {}\nconcurrency = 8\n'
    (mix := tmp_path / "mix.toml").write_text("".join(stream.format(k, *given[k]) for k in given))
    assert trilane("loadgen", mix, "--seconds=1", "--address", daemon.address).returncode == 0
    assert {row["name"] for row in daemon.stats()["usage"] if row.get("batched")} == {
        "file",
        "used",
    }


def test_flags_make_one_stream():
    (stream,) = plan("m.onnx", "--priority=LOW", "--max-cores=1").streams
    assert stream.max_cores == 1
    assert (stream.name, stream.priority, stream.arrivals) == ("m", "low", "closed")
    with pytest.raises(InvalidArgumentError, match="--rate is for one model"):
        plan("mix.toml", "--rate=5")


def with_inputs(path, **shapes):
    """Save a model that passes on inputs of these shapes."""
    nodes = [helper.make_node("Identity", [name], [f"{name}_out"]) for name in shapes]
    inputs = [models.tensor(name, "f", shape) for name, shape in shapes.items()]
    outputs = [models.tensor(f"{name}_out", "f", shape) for name, shape in shapes.items()]
    path.write_bytes(models.build(nodes, inputs, outputs))
    return str(path)


@pytest.mark.parametrize(
    ("given", "sees_file", "expected"),
    [
        ({"ids": [2, 16]}, True, [(2, 16), (16, 2), (2, 64), (2, 16, 3)]),
        ({}, True, [(64, 64), (64, 64), (64, 64), (1, 64, 3)]),
        ({"ids": [2, 16]}, False, [(2, 16), (2, 16), (2, 16), (2, 16, 3)]),
    ],
)
def test_made_up_inputs_agree_on_their_axes(client, tmp_path, given, sees_file, expected):
    shapes = {"ids": ["n", "s"], "mask": ["s", "n"], "past": ["n", "p"], "rest": [None, "?", 3]}
    file = with_inputs(tmp_path / "m.onnx", **shapes)
    inputs = given_or_random(client.load(file), given, file if sees_file else None)
    assert [array.shape for array in inputs] == expected


def test_one_given_shape_is_enough_and_a_run_in_which_nothing_finishes_fails(daemon, tmp_path):
    (file := tmp_path / "pair.onnx").write_bytes(models.sum_and_difference())
    arguments = "loadgen", file, "--seconds=0.3", "--address", daemon.address, "--input=a=16"
    outcomes = report_of(*arguments)["streams"]["pair"]["outcomes"]
    assert outcomes["finished"] > 0 == outcomes["failed"]
    done = trilane(*arguments, "--input=b=5")
    assert done.returncode == 1 and "no request finished: " in done.stderr
    assert "first error" in done.stdout
