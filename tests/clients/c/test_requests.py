"""Requests from C to a real daemon. What each case checks by itself is in cases/."""

import signal
import subprocess

import pytest

from tests.clients.c.conftest import CASES
from tests.support import c_programs, pipelines
from tests.support.c_programs import finish, paused
from tests.support.daemon import kill_each
from tests.support.waiting import until

INSTALLED = [f"{name}=tests.support.python_models:{name}" for name in ("add", "echo", "sleep")]
SETTINGS = {"model": [*INSTALLED, *pipelines.installed("words")]}
THREADED = ["each_has_its_own_client", "share_a_client_under_a_mutex", "cancel_from_others"]


def worker_running(daemon, priority):
    def find():
        rows = daemon.stats()["workers"]
        return [row for row in rows if (row["state"], row["priority"]) == ("running", priority)]

    return until(find, f"a {priority} request runs")[0]


@pytest.mark.parametrize(
    "case",
    [
        "loads_bytes",
        "refuses_bad_models",
        "takes_null",
        "follows_dynamic_shapes",
        "refuses_bad_shapes",
        "runs_a_bare_function",
        "shares_buffers",
        "allocates_nothing_in_a_run",
        "runs_out_of_descriptors",
        "times_out",
        "polls_without_sleeping",
        "calls_each_callback_once",
        "keeps_outcomes_that_come_during_a_run",
        "lets_a_callback_do_anything",
        "survives_signals",
        "waits_for_a_busy_daemon",
        "waits_a_while_for_a_late_outcome",
        "forks_and_execs",
        *THREADED,
    ],
)
def test_case(case, daemon, run):
    run(daemon, case)
    assert "dropped app" not in daemon.log


@pytest.fixture(scope="session")
def watched_for_races(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tsan")
    (folder / "empty.c").write_text("int main(void) { return 0; }\n")
    flags = ["-g", "-pthread", "-fsanitize=thread"]
    empty = c_programs.build("cc", *flags, folder / "empty.c", output=folder / "empty")
    if subprocess.run([empty], capture_output=True).returncode:
        pytest.skip("this compiler's ThreadSanitizer does not work on this kernel")
    sources = CASES / "main.c", CASES / "threads.c"
    return c_programs.build("cc", *flags, *sources, output=folder / "cases")


@pytest.mark.parametrize("case", THREADED)
def test_threads_do_not_race(case, daemon, run, watched_for_races):
    run(daemon, case, program=watched_for_races)


def test_high_suspends_low_which_is_then_cancelled(daemon, start):
    process = start(daemon, "preempts_and_cancels")
    with paused(process, "submitted"):
        worker_running(daemon, "low")
    finish(process)


def test_a_signals_handler_cancels_a_blocking_run(daemon, start):
    process = start(daemon, "is_cancelled_by_a_signal")
    worker_running(daemon, "mid")
    process.send_signal(signal.SIGINT)
    finish(process)


def test_the_daemon_gets_back_what_is_freed(daemon, start):
    def holdings():
        stats = daemon.stats()
        app = next(app for app in stats["apps"] if app["pid"] == process.pid)
        assert app["name"] == "cases"
        files = [model for model in stats["models"] if model["device"] == "core"]
        return len(files), app["allocated_bytes"] > app["freed_bytes"]

    process = start(daemon, "frees_in_any_order")
    with paused(process, "holding"):
        until(lambda: holdings() == (1, True))
    with paused(process, "freed"):
        until(lambda: holdings() == (0, False))
    finish(process)


def test_it_keeps_to_the_daemons_limits(serve, run):
    limits = {"max_client_buffers": 8, "max_client_memory_mb": 2, "max_message_kb": 1}
    run(serve(model=INSTALLED[1], **limits), "keeps_to_the_limits")


def test_a_late_answer_to_a_load_is_ignored(daemon, start):
    process = start(daemon, "gives_up_on_a_load")
    with paused(process, "connected"):
        freeze(daemon)
    with paused(process, "gave up"):
        daemon.process.send_signal(signal.SIGCONT)
    finish(process)


def test_a_workers_death_fails_only_its_request(daemon, start):
    process = start(daemon, "outlives_a_worker")
    pid = worker_running(daemon, "mid")["pid"]
    kill_each([each for each in daemon.processes() if each.pid == pid])
    finish(process)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_daemons_end_is_reported_to_every_call(number, serve, start):
    daemon = serve(drain_ms=1)
    process = start(daemon, "outlives_a_daemon")
    worker_running(daemon, "high")
    daemon.process.send_signal(number)
    with paused(process, "unavailable"):
        daemon.process.wait()
    daemon.start()
    finish(process)


def freeze(daemon):
    broker = daemon.processes()[0]
    broker.suspend()
    until(lambda: broker.status() == "stopped")


@pytest.mark.parametrize("call", ["connect", "load", "timeout", "run", "poll", "free", "attach"])
def test_no_call_hangs_on_a_frozen_daemon(call, daemon, start):
    process = start(daemon, "meets_a_frozen_daemon", call)
    try:
        with paused(process, "ready"):
            freeze(daemon)
        finish(process)
    finally:
        daemon.process.send_signal(signal.SIGCONT)
