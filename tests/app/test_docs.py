"""The manual is held to the product."""

import re
import subprocess
import sys
from pathlib import Path

from tests.support.scripts import output_of

DOCS = Path(__file__).resolve().parents[2] / "docs"


def test_the_table_of_operators_is_what_the_registries_give():
    made = subprocess.check_output([sys.executable, DOCS / "list_operators.py"], text=True)
    assert made == (DOCS / "operators.md").read_text()


def test_the_snippets_on_building_a_model_run():
    snippets = re.findall(r"```python\n(.*?)```", (DOCS / "graph.md").read_text(), re.DOTALL)
    assert output_of("".join(snippets) + "print(means.shape, y.dtype)").endswith("(5, 8) int8\n")
