"""The manual is held to the product."""

import contextlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from tests.clients.cluster.test_dask import local_cluster
from tests.support import models
from tests.support.daemon import Daemon
from tests.support.gateway import gateway
from tests.support.scripts import output_of
from trilane.cli.parser import build_parser

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

RUN = """
    import ast, asyncio
    code = compile(sys.argv[1], "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if coroutine := eval(code, {"__name__": "__main__"}):
        asyncio.run(coroutine)
    print("the end")
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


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
    folder = tmp_path_factory.mktemp("reader")
    (folder / "detector.onnx").write_bytes(detector())
    return folder


@pytest.fixture(scope="module")
def shared_daemon(folder):
    with Daemon(low_yields=False, model=f"detector={folder}/detector.onnx") as daemon:
        yield daemon


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere_and_its_commands_parse(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
        ]
    for command in re.findall(
        r"(?:^|[/…] ?)trilane (\w.*)", "".join(blocks(page, "sh")), re.MULTILINE
    ):
        if page.name != "deployment.md":
            build_parser().parse_args(shlex.split(command, comments=True))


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
