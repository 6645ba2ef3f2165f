"""Runs the manual's examples, and checks its links, paths and tables against the product."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from tests.app import tutorial
from tests.clients.cluster.test_dask import local_cluster
from tests.support import models, pipelines, stateful_models, tflite_files
from tests.support.daemon import TRILANE, Daemon
from tests.support.gateway import gateway
from tests.support.scripts import output_of
from tests.support.waiting import PATIENCE_S
from trilane.cli.mix_file import plan_from
from trilane.cli.parser import build_parser
from trilane.runtime.config.sources import read_config
from trilane.scheduler.pool.worker import TRANSITIONS
from trilane.workers.backends.registry import ENTRY_POINT_GROUP

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

RUN = """
    import ast, asyncio
    code = compile(sys.argv[1], "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if coroutine := eval(code, {"__name__": "__main__"}):
        asyncio.run(coroutine)
    print("the end")
"""

# Appended to a page's command, where they override its own flags. They keep the command short, on
# loopback, and on a core that the tests may use.
OVERRIDES = {
    "demo": ["--seconds=0.1"],
    "frigate": ["--endpoint=tcp://127.0.0.1:*"],
    "gateway": ["--host=127.0.0.1", "--port=0", "--grpc-port=0"],
    "loadgen": ["--seconds=0.5"],
    "serve": [f"--cpus={min(os.sched_getaffinity(0))}"],
    "trace": ["--seconds=0.2"],
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def examples(find):
    """Return what ``find`` gives for each page, as parameters. The tutorial has its own test."""
    pages = [page for page in PAGES if page != tutorial.PAGE]
    return [pytest.param(found, id=page.name) for page in pages for found in find(page)]


def commands(page):
    """Return each ``trilane`` command of the page's ``sh`` blocks, with its variables."""
    pattern = r"(?:^|\.venv/bin/)((?:\w+=\S+ )*trilane .*)"
    return re.findall(pattern, "".join(blocks(page, "sh")), re.MULTILINE)


def quoted(page):
    """Return what the page's prose and tables have in backticks."""
    return re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))


def detector():
    nodes = [
        helper.make_node("Conv", ["image", "weights"], ["boxes"]),
        helper.make_node("Sigmoid", ["boxes"], ["scores"]),
    ]
    outputs = [models.tensor(name, "f", [1, 4, 1, 1]) for name in ("boxes", "scores")]
    image = models.tensor("image", "f", [1, 3, 32, 32])
    return models.build(nodes, [image], outputs, weights=np.ones((4, 3, 32, 32), "f"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The reader's working folder, with every file that the pages take for granted."""
    folder = tmp_path_factory.mktemp("reader")
    (folder / "detector.onnx").write_bytes(detector())
    for name in ("add.onnx", "model.onnx"):
        (folder / name).write_bytes(models.add())
    (folder / "rows.onnx").write_bytes(models.add(shape=["n", 4]))
    (folder / "lstm.onnx").write_bytes(stateful_models.recurrent())
    model, _ = tflite_files.one_operator("RELU", [tflite_files.given(models.X)])
    (folder / "model.tflite").write_bytes(tflite_files.pack(model))
    (folder / "mix.toml").write_text(blocks(ROOT / "docs/loadgen.md", "toml")[0])
    shutil.copy(ROOT / "examples/trilane.toml", folder)
    (package := folder / "my_package").mkdir()
    plugin = (ROOT / "examples/plugin/example_plugin.py").read_text()
    (package / "__init__.py").write_text(plugin.replace("AffineBackend", "MyBackend"))
    (package / "models.py").write_text("def make():\n    return abs\n")
    return folder


@pytest.fixture(scope="module")
def shared_daemon(folder):
    installed = [f"detector={folder}/detector.onnx", *pipelines.installed("words")]
    installed.append("minilm=tests.support.embedding_models:rows")
    with Daemon(low_yields=False, model=installed) as daemon:
        yield daemon


def without_figures(output):
    """Return the words of each line, without what differs from one run to the next."""
    output = re.sub(r"at /\S+,", "at ADDRESS,", output)
    output = re.sub(r"\(\d+ ms .*\)", "(TIMES)", output)  # A state that took no time is left out.
    output = output.replace(" 0 suspensions", " no suspensions").replace("█", "")
    output = re.sub(r"\b\d[\d.,]*(e[-+]\d+)?|(?<= )-(?= )", "N", output)  # "-" stands for none.
    return [line.split() for line in output.splitlines()]


@pytest.mark.daemon
def test_the_tutorial_shows_what_its_steps_print():
    # On a busy machine a yielding LOW lane gets no CPU, by design.
    page = tutorial.PAGE.read_text().replace("trilane serve", "trilane serve --no-low-yields")
    steps = list(tutorial.follow(page))
    assert len(steps) == len(blocks(tutorial.PAGE, "text"))
    for step, command, output in steps:
        assert without_figures(output) == without_figures(step["shown"]), command


@pytest.mark.parametrize("page", examples(lambda page: [page] if blocks(page, "python") else []))
def test_a_pages_snippets_run_in_order(page, daemon, folder, monkeypatch):
    """Only the ports are changed, to those of the servers that the test starts."""
    monkeypatch.setenv("TRILANE_ADDRESS", daemon.address)
    code = "\n".join(blocks(page, "python"))
    if "burst(" in code and daemon.stats()["cores"] < 2:
        pytest.skip("needs 2 cores")
    with contextlib.ExitStack() as stack:
        if ":8000" in code:
            code = code.replace(":8000", f":{stack.enter_context(gateway(daemon.address)).port}")
        if ":8786" in code:
            cluster = stack.enter_context(local_cluster())
            code = code.replace("tcp://127.0.0.1:8786", cluster.scheduler_address)
        assert output_of(RUN, code, cwd=folder).endswith("the end\n")


@pytest.mark.parametrize("command", examples(commands))
def test_a_command_runs(command, daemon, folder):
    """A server must announce itself and then stop on SIGINT. Any other command must end well."""
    words = shlex.split(command, comments=True)
    start = words.index("trilane")
    variables, arguments = dict(word.split("=") for word in words[:start]), words[start + 1 :]
    parsed = build_parser().parse_args(arguments)
    listens = "--listen" in arguments
    arguments += ["--listen=0"] if listens else OVERRIDES.get(parsed.command, [])
    with contextlib.ExitStack() as stack:
        if parsed.command == "serve":
            address = stack.enter_context(tempfile.TemporaryDirectory(prefix="tl-", dir="/tmp"))
            arguments.append(f"--address={address}")
        elif "address" in parsed:
            arguments.append(f"--address={daemon.address}")
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        process = stack.enter_context(
            subprocess.Popen(
                [*TRILANE, *arguments], cwd=folder, env=os.environ | variables, text=True, **pipes
            )
        )
        stack.callback(process.kill)
        statuses = {0}
        if listens or parsed.command in ("serve", "gateway", "frigate"):
            assert " at " in process.stdout.readline(), process.stderr.read()
            process.send_signal(signal.SIGINT)
            statuses.add(128 + signal.SIGINT)
        elif "--assert" in arguments:
            statuses.add(3)  # Whether a latency is met depends on the machine.
        _, errors = process.communicate(timeout=4 * PATIENCE_S)
    assert process.returncode in statuses and "Traceback" not in errors, errors


@pytest.mark.parametrize("text", examples(lambda page: blocks(page, "toml")))
def test_a_toml_block_is_accepted_by_its_parser(text, tmp_path):
    """A block is part of a plug-in's pyproject.toml, a mix, or else the daemon's config."""
    (path := tmp_path / "block.toml").write_text(text)
    keys = tomllib.loads(text)
    if "project" in keys:
        assert list(keys["project"]["entry-points"]) == [ENTRY_POINT_GROUP]
    elif "stream" in keys:
        plan = plan_from(build_parser().parse_args(["loadgen", str(path)]))
        assert len(plan.streams) == len(keys["stream"])
    else:
        assert read_config(str(path)).keys() >= keys.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_and_flags_in_its_prose_exist(page, capsys):
    """Most are incomplete or have placeholders, so they are looked up in the command's help."""
    for mention in quoted(page):
        if named := re.match(r"trilane ([a-z][a-z-]*)", mention):
            with pytest.raises(SystemExit, match=r"^0$"):
                build_parser().parse_args([named[1], "--help"])
            flags = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
            assert set(re.findall(r"--[\w-]+", mention)) <= flags, mention


@pytest.fixture(scope="module")
def source_paths():
    """Every file and folder of the source, as "/scheduler/broker.py" or "/scheduler/"."""
    names = "app benchmarks clients docs examples runtime scheduler tests workers"
    paths = [path for name in names.split() for path in (ROOT / name, *(ROOT / name).rglob("*"))]
    return [f"/{path.relative_to(ROOT)}{'/' if path.is_dir() else ''}" for path in paths]


@pytest.mark.parametrize("page", [p for p in PAGES if p != tutorial.PAGE], ids=lambda p: p.name)
def test_the_source_paths_that_it_names_exist(page, source_paths):
    """A page may leave out a path's first folders. The tutorial names only the reader's files."""
    named = {text for text in quoted(page) if re.fullmatch(r"\w[\w/]*(/|\.py)", text)}
    missing = {name for name in named if not any(p.endswith(f"/{name}") for p in source_paths)}
    for module in re.findall(r"python -m ((?:benchmarks|tests)[\w.]*\w)", page.read_text()):
        path = "/" + module.replace(".", "/")
        if {f"{path}.py", f"{path}/__main__.py"}.isdisjoint(source_paths):
            missing.add(module)
    assert not missing


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
        ]


def test_the_table_of_operators_is_what_the_registries_give():
    made = subprocess.check_output([sys.executable, ROOT / "docs/list_operators.py"], text=True)
    assert made == (ROOT / "docs/operators.md").read_text()


def test_the_manual_has_every_key_of_the_stats(daemon):
    with daemon.connect() as client:
        client.model("detector").run(np.zeros((1, 3, 32, 32)))
    stats, manual = daemon.stats(), (ROOT / "docs/monitoring.md").read_text()
    rows = [stats[key][0] for key in ("workers", "apps", "usage", "requests", "models")]
    keys = {key for row in (stats, stats["totals"], stats["latency"], *rows) for key in row}
    assert keys <= set(re.findall(r"`(\w+)`", manual))


def test_the_table_of_a_workers_states_is_the_pools():
    page, shown = (ROOT / "docs/architecture.md").read_text(), {}
    for state, *cells in re.findall(r"^\| `([A-Z_]+)` \|.*\|(.*)\|(.*)\|$", page, re.MULTILINE):
        shown[state] = dict(zip(*(re.findall(r"`(\w+)`", cell) for cell in cells), strict=True))
    assert shown.pop("DEAD") == {}
    assert {state: exits | {"Terminate": "DEAD"} for state, exits in shown.items()} == {
        state.name: {cause.__name__: after.name for cause, after in exits.items()}
        for state, exits in TRANSITIONS.items()
    }
