"""The programs and files in examples/ work as they stand."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import decoders
from tests.support.real_models import onnxruntime_session, shared_file
from tests.workers.compute.models import run_session
from trilane.cli.mix_file import plan_from
from trilane.cli.parser import build_parser

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.mark.daemon
@pytest.mark.download
def test_search_finds_paragraphs_by_meaning(tmp_path):
    paragraphs = [
        "The plumber comes every October to check the heating.",
        "Knead the dough for ten minutes, then leave it to rise.",
        "Our train leaves at six from the second platform.",
    ]
    (tmp_path / "notes.txt").write_bytes("\r\n\r\n".join(paragraphs).encode("utf-8-sig"))
    queries = ["--query", "when is the boiler serviced?", "--query", "how to make bread"]
    done = subprocess.run(
        [sys.executable, EXAMPLES / "search.py", tmp_path / "notes.txt", *queries],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Indexed 3 paragraphs" in done.stdout
    answers = [line.strip() for line in done.stdout.splitlines() if line.startswith("    ")]
    assert answers[-2:] == paragraphs[:2]


@pytest.mark.parametrize("own_model", [False, True])
@pytest.mark.daemon
def test_classify_sees_the_uniform(own_model):
    arguments = [shared_file("samples/grace_hopper.bmp"), "--top", "3"]
    if own_model:
        arguments += ["--model", shared_file("models/mobilenet_v2_224_uint8.tflite")]
        arguments += ["--labels", shared_file("samples/imagenet_labels.txt")]
    command = [sys.executable, EXAMPLES / "classify.py", *arguments]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert len(lines) == 3 and any("military uniform" in line for line in lines)


@pytest.mark.daemon
@pytest.mark.download
def test_the_pipeline_finds_the_officer_and_her_tie_and_nothing_on_a_wall(tmp_path):
    Image.new("L", (64, 48), 128).save(tmp_path / "wall.png")
    pictures = shared_file("samples/grace_hopper.bmp"), tmp_path / "wall.png"
    command = [sys.executable, EXAMPLES / "pipeline.py", *pictures, "--frames", "1"]
    said = subprocess.check_output(command, text=True, cwd=tmp_path)
    portrait, rest = said.split("wall.png\n")
    person, tie = re.findall(r"  (\w+) at \((\d+), (\d+)\): (.*)", portrait)
    assert (person[0], person[3]) == ("person", "military uniform")
    assert tie[0] == "tie" and " tie" in tie[3]
    assert abs(int(tie[1]) - 256) < 20 and 430 < int(tie[2]) < 510
    assert re.fullmatch(r"Alone, .* ms .*\nBeside .* ms .*\n.* did \d+ pictures.\n", rest)


@pytest.mark.daemon
def test_the_camera_keeps_its_frames_beside_a_batch_job():
    command = [sys.executable, EXAMPLES / "camera.py", "--seconds", "1"]
    counts = re.findall(
        r"(\d+) (frames|answered|dropped|late|suspended)",
        subprocess.check_output(command, text=True),
    )
    found = {word: int(count) for count, word in counts}
    assert found["frames"] == 30 == found["answered"] + found["dropped"] + found["late"]
    assert found["answered"] > 0


@pytest.mark.parametrize("style", ["stacked", "grouped"])
@pytest.mark.daemon
def test_the_chat_continues_its_text_as_onnxruntime_does(tmp_path, style):
    (model := tmp_path / "model.onnx").write_bytes(decoders.decoder(style))
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(decoders.VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    command = [sys.executable, EXAMPLES / "chat.py", model, "w3 w1 w4", "w15 w9", "--tokens=20"]
    said = subprocess.check_output(command, text=True)

    engine, text = onnxruntime_session(model), []
    shapes = ([x if isinstance(x, int) else 0 for x in y.shape] for y in engine.get_inputs()[2:])
    empty = [np.zeros(shape, np.float32) for shape in shapes]
    for question in ([3, 1, 4], [15, 9]):
        text += question
        for _ in range(20):  # With no cache, so that a wrong one shows.
            text.append(run_session(engine, *decoders.tokens(text, 0), *empty)[0][0, -1].argmax())
    assert list(map(int, re.findall(r"w(\d+)", said))) == text
    assert "Wrote 40 tokens" in said


@pytest.mark.daemon
def test_our_side_of_the_comparison_with_other_servers_runs(tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs 2 cores")
    options = ["--peers=", "--rounds=1", "--samples=4", f"--output={tmp_path}"]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.peers", *options], cwd=EXAMPLES.parent, check=True
    )
    assert "| Trilane, LOW flood | 4 |" in (tmp_path / "peers.md").read_text()
    assert (tmp_path / "peers.png").read_bytes().startswith(b"\x89PNG")


def test_a_pytorch_module_is_preempted():
    if importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    said = subprocess.check_output([sys.executable, EXAMPLES / "torch_model.py"], text=True)
    assert "with 1 preemption" in said


def test_the_mix_is_well_formed():
    plan = plan_from(build_parser().parse_args(["loadgen", str(EXAMPLES / "mix.toml")]))
    assert [stream.arrivals for stream in plan.streams] == ["fixed", "poisson", "closed"]
