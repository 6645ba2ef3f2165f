"""One screen of ``trilane top``. Where it is narrow, the last columns go first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from trilane.cli.render.tables import cell_text
from trilane.clients.monitor.activity import (
    AcceleratorActivity,
    Activity,
    AppActivity,
    Stats,
    StreamActivity,
)
from trilane.runtime.text import plain

_STYLES = {"high": "bold magenta", "mid": "cyan", "low": "green"}
_ALARM = "bold red"
_BAR_CELLS = 16
_DOMINANT_SHARE, _LITTLE_SHARE = 0.4, 0.05
_NOTICEABLE_MS = 5


def screen(stats: Stats, activity: Activity, width: int, height: int) -> Group:
    apps, cores = activity.apps(), _cores(stats)
    title = f"trilane {stats['version']}: {stats['status']}, over the last {activity.seconds:.0f} s"
    priorities = [
        [
            _priority(row.priority),
            row.queued,
            _ms(row.p99_ms),
            _ms(row.p50_ms),
            row.per_second,
            _losses(row.losses),
        ]
        for row in activity.priorities()
    ]
    spare = max(height - len(priorities) - 9, 2)  # the two lines on top, the headers, and the gaps
    accelerators = [_accelerator(row, stats) for row in activity.accelerators()]
    accelerators = accelerators[: max(spare // 2 - 2, 1)]
    spare = max(spare - len(accelerators) - 2, 2) if accelerators else spare
    accelerator_table = _table(["accelerator", "busy", "queued", "running"], accelerators, 4, width)
    streams = activity.streams()[: max(spare // 2 - 2, 0)]
    spare -= len(streams) + 2 if streams else 0
    stream_table = _table(["stream", "app", "dropped", "frames"], map(_stream, streams), 2, width)
    app_rows = min(len(apps), max(spare - len(cores), spare // 2))
    app_headers = ["app", "level", "CPU", "open", "wait ms", "preempts", "lost", "done/s", ""]
    return Group(
        _line(title, _ALARM if stats["status"] == "error" else "bold"),
        _headline(apps),
        "",
        _table(app_headers, map(_app, apps[:app_rows]), 2, width),
        "",
        *((stream_table, "") if streams else ()),
        _table(["level", "queued", "p99 ms", "p50 ms", "done/s", "lost"], priorities, 1, width),
        "",
        *((accelerator_table, "") if accelerators else ()),
        _table(["core", "running", "suspended"], cores[: spare - app_rows], 3, width),
    )


def _line(text: str, style: str = "") -> Text:
    return Text(plain(text), style, no_wrap=True, overflow="ellipsis")


def _headline(apps: Sequence[AppActivity]) -> Text:
    """Name the busiest app, and any that it holds up: those at its priority or below that wait."""
    if not apps:
        return _line("No requests.")
    top, ranks = apps[0], list(_STYLES)
    text = f"{top.name} takes {top.share:.0%} of the CPU, at {top.priority.upper()}"
    delayed = [
        app.name
        for app in apps[1:]
        if ranks.index(app.priority) >= ranks.index(top.priority)
        and app.name != top.name
        and _waits(app)
    ]
    if top.share < _DOMINANT_SHARE or not delayed:
        return _line(f"{text}.")
    return _line(f"{text}, and holds up {', '.join(dict.fromkeys(delayed))}.", _ALARM)


def _waits(app: AppActivity) -> bool:
    """Whether an app's requests are noticeably delayed."""
    if app.wait_ms is None:  # none of its requests has ended
        return app.open > 0 and app.share < _LITTLE_SHARE
    return app.wait_ms > _NOTICEABLE_MS


def _app(app: AppActivity) -> list[object]:
    bar = Text("█" * round(app.share * _BAR_CELLS), _STYLES[app.priority])
    figures = (
        app.open,
        _ms(app.wait_ms),
        app.preemptions_caused,
        _losses(app.losses),
        app.per_second,
    )
    return [app.name, _priority(app.priority), f"{app.share:.0%}", *figures, bar]


def _stream(stream: StreamActivity) -> list[object]:
    return [stream.name, stream.app_name, _losses(stream.dropped), f"{stream.frames:,}"]


def _accelerator(row: AcceleratorActivity, stats: Stats) -> list[object]:
    busy = (worker for worker in row.workers if worker["state"] != "idle")
    return [row.name, f"{row.share:.0%}", row.queued, _describe(busy, stats)]


def _cores(stats: Stats) -> list[list[object]]:
    """Return a row for each core, with what runs on it and what was suspended on it."""
    describe = partial(_describe, stats=stats)
    return [
        [
            core,
            describe(w for w in stats["workers"] if core in (w["core"], *w.get("helpers", ()))),
            describe(
                w for w in stats["workers"] if w["state"] == "paused" and w["last_core"] == core
            ),
        ]
        for core in stats["cpus"][:: stats["cores_per_worker"]]
    ]


def _describe(workers: Iterable[dict[str, Any]], stats: Stats) -> Text:
    parts = (Text(plain(_work_of(w, stats)), _STYLES.get(w["priority"], "")) for w in workers)
    return Text(", ").join(parts) or Text("-")


def _work_of(worker: dict[str, Any], stats: Stats) -> str:
    idle = "stopping" if worker["state"] == "stopping" else "warming"
    whose = next((app["name"] for app in stats["apps"] if app["id"] == worker["app"]), idle)
    work = " ".join(filter(None, [whose, (worker["priority"] or "").upper(), worker["model"]]))
    if (size := worker.get("batch_size") or 1) > 1:
        work += f", a batch of {size}"
    return f"{work}, for {worker['caller']} {worker['request']}" if worker.get("caller") else work


def _priority(priority: str) -> Text:
    return Text(priority.upper(), _STYLES[priority])


def _ms(ms: float | None) -> str | None:
    return None if ms is None else f"{ms:,.{0 if ms >= 100 else 1 if ms >= 1 else 2}f}"


def _losses(count: int) -> Text:
    return Text(f"{count:,}", _ALARM if count else "")


def _table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], labels: int, width: int
) -> Table:
    """Make a table of the columns that fit. The first ``labels`` are names, which may be cut."""
    cells = [[c if isinstance(c, Text) else Text(cell_text(c)) for c in row] for row in rows]
    table, left = Table(box=None, header_style="reverse", pad_edge=False), width + 2
    widest = max(width // 2 - 4, 4)
    for index, header in enumerate(headers):
        needed = max([len(header), *(row[index].cell_len for row in cells)])
        needed = min(needed, widest) if index < labels else needed
        if (left := left - needed - 2) < 0:
            break
        side = "right" if index >= labels and header else "left"
        table.add_column(header, justify=side, width=needed, no_wrap=True, overflow="ellipsis")  # type: ignore[arg-type, unused-ignore]
    for row in cells:
        table.add_row(*row[: len(table.columns)])
    return table
