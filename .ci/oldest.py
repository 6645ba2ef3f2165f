"""Runs ``pip install`` with each dependency held at the oldest version that pyproject.toml allows.

The tools of the extra "test" are not held, since users do not install them.
"""

import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path


def pins() -> list[str]:
    """Turn each requirement's lower bound into an exact version. One that has none is an error."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    used = [x for name in extras.keys() - {"all", "examples", "test"} for x in extras[name]]
    used = [requirement for requirement in used if not requirement.startswith("trilane[")]
    found = []
    for requirement in (*project["dependencies"], *used):
        if not (bound := re.fullmatch(r"([\w.-]+)[>~]=([\d.]+)(?:,[^;]+)?(;.*)?", requirement)):
            sys.exit(f"pyproject.toml: give {requirement!r} a lower bound, as in 'name>=1.2'.")
        found.append(f"{bound[1]}=={bound[2]}{bound[3] or ''}")
    return found


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        print(*pins(), sep="\n", file=file, flush=True)
        command = [sys.executable, "-I", "-m", "pip", "install", "--constraint", file.name]
        sys.exit(subprocess.call([*command, *sys.argv[1:]]))
