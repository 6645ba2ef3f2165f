"""``stats``, ``top`` and ``trace``."""

import fcntl
import http.client
import json
import os
import pty
import re
import select
import struct
import subprocess
import termios

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from tests.app.cli.test_cli import trilane
from tests.support import devices, models
from tests.support.daemon import TRILANE
from tests.support.models import QUICK, X
from tests.support.waiting import until
from trilane.cli.render.screen import screen
from trilane.clients.monitor.activity import Activity, percentile
from trilane.scheduler.stats.counters import BOUNDS_MS, MAX_LATENCY_ROWS

SETTINGS = devices.installing("sleep")
ODD = '[red]"a\\b"\x1b[2J\n{x}'
ODD_AS_TEXT = r'[red]"a\b"\x1b[2J\n{x}'


def samples(text):
    families = text_string_to_metric_families(text)
    return [(s.name, s.labels, s.value) for family in families for s in family.samples]


def value(found, name, **labels):
    (only,) = (v for n, its, v in found if n == name and labels.items() <= its.items())
    return only


def test_histograms_hold_each_finished_request_by_priority_and_model(daemon, client):
    sleep = client.model("sleep", priority="high")
    results = [sleep.run(20.0) for _ in range(9)]
    latency = daemon.stats()["latency"]
    (row,) = (row for row in latency["models"] if row["model"] == "sleep")
    times = [result.queue_ms + result.run_ms for result in results]
    assert row["counts"] == np.histogram(times, [0, *latency["bounds_ms"], np.inf])[0].tolist()
    assert row["sum_ms"] == pytest.approx(sum(times)) == latency["priorities"]["high"]["sum_ms"]


def test_percentiles_from_buckets_are_within_a_bucket_of_numpys():
    times = np.random.default_rng(0).lognormal(2, 1.5, 5000)
    counts = np.histogram(times, [0, *BOUNDS_MS, np.inf])[0].tolist()
    for percent in (1, 50, 90, 99):
        assert percentile(BOUNDS_MS, counts, percent) == pytest.approx(
            np.percentile(times, percent), 0.1
        )


def test_the_map_stops_growing_as_apps_and_models_come_and_go(serve, tmp_path):
    daemon, sizes = serve(), []
    holder = daemon.connect().load(models.add(), device="core")
    for number in range(100):
        (path := tmp_path / f"{number:03}").write_bytes(models.add())
        with daemon.connect(name=path.name) as visitor:
            model = visitor.load(path, device="core")
            for priority in ("low", "mid", "high"):
                model.run(X, priority=priority, timeout_ms=None)
        if number in (89, 99):
            stats = daemon.settled()
            lists = (*stats.values(), *stats["latency"].values())
            sizes.append([len(x) for x in lists if isinstance(x, list)])
    assert sizes[0] == sizes[1] and MAX_LATENCY_ROWS in sizes[1] and holder.run(X)


def test_prometheus_parses_the_metrics_and_names_stay_text(daemon, work):
    with daemon.connect(name=ODD) as odd:
        odd.load(models.add(), device="core").run(X, priority="low")
    totals = daemon.stats()["totals"]
    found = samples(trilane("stats", "--prometheus", "--address", daemon.address).stdout)
    assert value(found, "trilane_up") == 1
    assert value(found, "trilane_requests_total", outcome="finished") == totals["finished"]
    assert value(found, "trilane_app_requests_total", app=ODD_AS_TEXT, outcome="finished") == 1
    buckets = [
        v
        for n, its, v in found
        if n == "trilane_latency_seconds_bucket" and its["priority"] == "low"
    ]
    assert buckets == sorted(buckets) and (buckets[0], buckets[-1]) == (0, 1)


def test_the_endpoint_is_on_loopback_and_outlives_the_daemon_and_the_exit_code_is_a_health_check(
    serve, tmp_path
):
    daemon = serve(env={"BROKEN": str(tmp_path / "broken")}, **devices.installing("fragile"))
    with subprocess.Popen(
        [*TRILANE, "stats", "--listen=0", "--address", daemon.address], stdout=-1, text=True
    ) as exporter:
        try:
            port = int(re.search(r":(\d+)/metrics", exporter.stdout.readline())[1])
            assert [c.laddr for c in psutil.Process(exporter.pid).net_connections()] == [
                ("127.0.0.1", port)
            ]

            def health():
                connection = http.client.HTTPConnection("127.0.0.1", port)
                connection.request("GET", "/metrics")
                up = value(samples(connection.getresponse().read().decode()), "trilane_up")
                return up, trilane("stats", "--address", daemon.address).returncode

            assert health() == (1, 0)
            (tmp_path / "broken").touch()
            fragile = daemon.connect().model("fragile")
            until(lambda: fragile.submit(X).exception() and daemon.stats()["status"] == "error")
            assert health() == (0, 1)
            daemon.kill()
            assert health() == (0, 1)
        finally:
            exporter.kill()


def test_a_trace_has_starts_suspensions_and_ends_on_a_track_for_each_core(daemon, tmp_path):
    with daemon.connect(name=ODD) as client:
        work = devices.load(client, "work", "core")
        low = daemon.start_endless(work, priority="low")
        command = [
            *TRILANE,
            "trace",
            "-o",
            tmp_path / "t.json",
            "--seconds=0.5",
            "--address",
            daemon.address,
        ]
        with subprocess.Popen(command, stderr=-1) as recorder:
            while recorder.poll() is None:
                work.run(*QUICK, priority="high")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    (track,) = (event for event in events if event["name"] == "thread_name")
    assert track["args"]["name"] == f"core {daemon.stats()['cpus'][0]}"
    spans = [event for event in events if event["ph"] == "X"]
    assert {span["tid"] for span in spans} == {track["tid"]} and len(spans) > 20
    assert (np.diff([t for s in spans for t in (s["ts"], s["ts"] + s["dur"])]) >= -0.01).all()
    kinds = {(s["name"], s["args"]["began"], s["args"]["ended"]) for s in spans[1:-1]}
    assert kinds == {
        (f"{ODD_AS_TEXT}: model, LOW", "resumed", "suspended"),
        (f"{ODD_AS_TEXT}: model, HIGH", "started", "finished"),
    }
    assert {s["args"]["request"] for s in spans if s["name"].endswith("LOW")} == {str(low.id)}


@pytest.mark.parametrize("size", [(120, 40), (80, 24), (40, 14), (12, 5), (1, 1)])
def test_the_screen_names_the_culprit_and_fits(daemon, work, size):
    with daemon.connect(name=ODD) as flooder:
        flood = devices.load(flooder, "work", "core")
        suspended = daemon.start_endless(work, priority="low")
        daemon.start_endless(flood)
        queued = [flood.submit(*QUICK) for _ in range(7)]
        before = until(lambda: (stats := daemon.stats())["queues"]["mid"] == len(queued) and stats)
        now = until(
            lambda: (stats := daemon.stats())["uptime_s"] > before["uptime_s"] + 0.1 and stats
        )
        suspended.cancel()
    console = Console(width=size[0], color_system=None)
    with console.capture() as capture:
        console.print(screen(now, Activity(before, now), *size))
    lines = capture.get().splitlines()
    assert max(map(len, lines)) <= size[0] and len(lines) <= max(size[1], 14)
    assert "\x1b" not in capture.get()
    if size[0] >= 40:
        assert re.match(r"\S+ +MID +(9\d|100)% +8 ?", lines[4])
    if size[0] >= 80:
        assert re.fullmatch(
            rf"{re.escape(ODD_AS_TEXT)} takes \d+% of the CPU, at MID, and holds up test.", lines[1]
        )
        assert lines[-1].split()[1:] == [ODD_AS_TEXT, "MID", "model", "test", "LOW", "model"]


def test_top_in_a_terminal_survives_a_restart_and_a_resize_and_quits_on_q(serve):
    daemon = serve()
    terminal, far = pty.openpty()
    modes = termios.tcgetattr(far)

    def resize(columns):
        fcntl.ioctl(far, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))

    def shows(text):
        return until(
            lambda: select.select([terminal], [], [], 1)[0] and text in os.read(terminal, 2**16)
        )

    resize(80)
    env = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")} | {"TERM": "xterm"}
    command = [*TRILANE, "top", "--interval=0.05", "--address", daemon.address]
    with subprocess.Popen(command, stdin=far, stdout=far, stderr=-1, env=env) as top:
        try:
            assert shows(b"No requests.")
            daemon.kill()
            assert shows(b"Waiting for the daemon")
            daemon.start()
            resize(30)
            job = daemon.start_endless(
                devices.load(daemon.connect(name="newcomer"), "work", "core")
            )
            assert shows(b"newcomer takes") and job.running()
            os.write(terminal, b"q")
            until(
                lambda: (
                    (
                        select.select([terminal], [], [], 0)[0] and os.read(terminal, 2**16),
                        top.poll(),
                    )[1]
                    == 0
                )
            )
        finally:
            top.kill()
    assert termios.tcgetattr(far) == modes
    os.close(terminal)
    os.close(far)


def test_drops_show_by_stream_and_its_name_stays_text(daemon, work):
    daemon.start_endless(work)
    before = daemon.stats()
    with daemon.connect(name="cameras") as client:
        add = client.load(models.add(), device="core", warm=[], timeout_ms=None)
        for stream, frames in ((add.stream(name=ODD), 42), (add.stream(), 27)):
            for _ in range(frames):
                stream.push(X)
        now = client.stats()

    def lines(before, height=24):
        console = Console(width=100, color_system=None)
        with console.capture() as capture:
            console.print(screen(now, Activity(before, now), 100, height))
        return [line.split() for line in capture.get().splitlines()]

    assert [ODD_AS_TEXT, "cameras", "40", "42"] in lines(before)
    assert ["model-1", "cameras", "25", "27"] in lines(before)
    assert all(len(lines(before, height)) <= height for height in range(14, 24))
    assert {app.name: app.losses for app in Activity(before, now).apps()}["cameras"] == 65
    assert not [line for line in lines(now) if line[:1] == ["stream"]]
    found = samples(trilane("stats", "--prometheus", "--address", daemon.address).stdout)
    assert value(found, "trilane_stream_dropped_frames_total", stream=ODD_AS_TEXT) == 40
    assert value(found, "trilane_stream_frames_total", app="cameras", stream="model-1") == 27
    table = trilane("stats", "--address", daemon.address).stdout.splitlines()
    assert ["cameras", ODD_AS_TEXT, "model", "mid", "42", "40"] in map(str.split, table)
    del now["streams"]  # as from a daemon of the first release
    assert lines(None)
