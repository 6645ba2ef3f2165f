"""The package ships all of its source, and CI runs the README's test command."""

import importlib.resources
import re
import tomllib
from pathlib import Path

import trilane
from trilane.workers.backends.versions import OLDEST

ROOT = Path(__file__).resolve().parents[2]


def test_every_folder_of_source_is_packaged():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join((package, *path.parent.relative_to(ROOT / folder).parts))
        for package, folder in setuptools["package-dir"].items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert found == set(setuptools["packages"])
    assert importlib.resources.files(trilane).joinpath("py.typed").is_file()


def test_the_daemon_holds_the_engines_to_the_bounds_of_their_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for device, version in OLDEST.items():
        assert project["optional-dependencies"][device][0].endswith(f">={version}")


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 .*tox$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()
