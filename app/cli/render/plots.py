"""The picture of a load: how long each stream's requests took, and what the cores did."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from trilane.cli.files import write_atomically
from trilane.clients.loadgen.driver import Tally
from trilane.clients.monitor.recording import Recording
from trilane.runtime.errors import InvalidArgumentError
from trilane.runtime.text import plain

_FORMATS = "png", "svg", "pdf"
_POINTS = 2000
_OTHERS = "0.75"


def format_of(path: str) -> str:
    """Return the image format that a path's suffix names, or refuse the path."""
    if (kind := Path(path).suffix[1:].lower()) not in _FORMATS:
        raise InvalidArgumentError(f"a plot's name must end in .png, .svg or .pdf, got {path!r}.")
    return kind


@mpl.rc_context({"text.parse_math": False})
def plot_load(
    tallies: Mapping[str, Tally], recording: Recording, seconds: float, path: str
) -> None:
    """Save a plot of the latencies, above the middle ``seconds`` of the recording."""
    colours = {name: f"C{number}" for number, name in enumerate(tallies)}
    heights = 3.4, 0.8 + 0.3 * len(recording.cores)
    figure = Figure(figsize=(10, sum(heights) + 0.6), layout="constrained")
    top, bottom = figure.subplots(2, 1, height_ratios=heights)
    _latencies(top, tallies, colours)
    _timeline(bottom, recording, seconds, colours)
    handles = [
        Patch(color=colours[name], label=_label(name, tally)) for name, tally in tallies.items()
    ]
    if any(span.app not in colours for span in recording.spans):
        handles.append(Patch(color=_OTHERS, label="other apps"))
    figure.legend(
        handles,
        [str(h.get_label()) for h in handles],
        loc="outside upper center",
        ncols=4,
        frameon=False,
    )
    with write_atomically(path) as file:
        figure.savefig(file, format=format_of(path), dpi=90)


def _label(name: str, tally: Tally) -> str:
    missed = len(tally.latencies_ms) - tally.outcomes["finished"]
    return plain(name) + (f" ({missed:,} missed)" if missed else "")


def _latencies(axes: Axes, tallies: Mapping[str, Tally], colours: Mapping[str, str]) -> None:
    """Plot the share of requests that take longer than each latency.

    A line that stops short of the bottom has requests that never finished.
    """
    axes.set(
        xscale="log", yscale="log", xlabel="latency, ms", ylabel="% of requests that take longer"
    )
    for name, tally in tallies.items():
        if count := len(ms := np.sort(tally.latencies_ms)):
            beyond = np.unique(np.geomspace(1, count, _POINTS).round().astype(int))[::-1]
            axes.step(ms[count - beyond], 100 * beyond / count, color=colours[name])
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set(
            major_formatter=FuncFormatter(lambda x, _: f"{x:g}"), minor_formatter=NullFormatter()
        )
    axes.grid(alpha=0.3)


def _timeline(axes: Axes, recording: Recording, seconds: float, colours: Mapping[str, str]) -> None:
    """Plot a row for each core, with a bar for each span and a mark for each suspension."""
    bars, suspensions = defaultdict(list), []
    origin = max((recording.start_s + recording.end_s - seconds) / 2, recording.start_s)
    for span in recording.spans:
        start_ms, end_ms = ((s - origin) * 1000 for s in (span.start_s, span.end_s))
        if end_ms > 0 and start_ms < seconds * 1000 and span.core in recording.cores:
            row = recording.cores.index(span.core)
            bars[row, colours.get(span.app, _OTHERS)].append((start_ms, end_ms - start_ms))
            if span.ended == "suspended":
                suspensions.append((end_ms, row - 0.42))
    for (row, colour), spans in bars.items():
        gaps = 0.5 if len(spans) < 100 else 0
        axes.broken_barh(
            spans, (row - 0.3, 0.7), facecolor=colour, edgecolor="white", linewidth=gaps
        )
    axes.plot(*np.reshape(suspensions, (-1, 2)).T, "kv", markersize=3)
    axes.set_yticks(range(len(recording.cores)), [f"core {core}" for core in recording.cores])
    shown_ms = min(seconds, recording.end_s - recording.start_s) * 1000
    axes.set(xlim=(0, shown_ms), ylim=(len(recording.cores) - 0.5, -0.6))
    axes.set_xlabel("ms, in the middle of the run; ▾ marks a suspension")
