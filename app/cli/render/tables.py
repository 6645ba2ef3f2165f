"""Reports as tables, or as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trilane.runtime.text import plain


def print_json(report: object) -> None:
    print(json.dumps(msgspec.to_builtins(report), indent=2))


def cell_text(cell: object) -> str:
    return "-" if cell is None else f"{cell:,.1f}" if isinstance(cell, float) else plain(cell)


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, labels: int = 1
) -> None:
    """Print a table. The first ``labels`` columns are names, and the rest are figures."""
    table = Table(box=None, header_style="bold", pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < labels else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell_text(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)


def print_section(
    headers: Sequence[str], rows: Sequence[Sequence[object]], *, labels: int | None = None
) -> None:
    """Print a table after a blank line, unless it has no rows.

    By default every column is a label.
    """
    if rows:
        print()
        print_table(headers, rows, labels=len(headers) if labels is None else labels)
