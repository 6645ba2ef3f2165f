"""Batches of requests from C."""

import sys

import pytest

from tests.compatibility.test_capabilities import WITHOUT_CAPABILITIES
from tests.support import models
from tests.support.c_programs import finish, paused
from tests.support.waiting import until


@pytest.fixture
def sources(tmp_path):
    """A model's file, and the name under which ``settings`` installs it."""
    (file := tmp_path / "rows.onnx").write_bytes(models.add(1, [None]))
    return file, "rows"


@pytest.fixture
def settings(sources):
    return {"cores": 1, "model": f"rows={sources[0]}"}


def test_queued_requests_are_joined_up_to_max_batch(serve, settings, sources, start):
    daemon = serve(**settings)
    work = daemon.connect().load(models.work(), device="core")
    for source in sources:
        for max_batch, sizes in ((0, "1 1 1 "), (2, "2 2 1 "), (2**32 - 1, "3 3 3 ")):
            process = start(daemon, "joins_requests", source, max_batch)
            with paused(process, "ok:"):
                blocker = daemon.start_endless(work, priority="high")
            until(lambda: daemon.stats()["queues"]["mid"] == 3)
            assert blocker.cancel() and finish(process) == sizes


def test_a_daemon_that_would_ignore_max_batch_is_not_asked(
    serve, settings, sources, start, monkeypatch
):
    command = [sys.executable, "-c", WITHOUT_CAPABILITIES]
    monkeypatch.setattr("tests.support.daemon.TRILANE", command)
    daemon = serve(**settings)
    for source in sources:
        refusal = finish(start(daemon, "joins_requests", source, 2))
        assert refusal.startswith("not_supported") and "lacks the option max_batch" in refusal
        with paused(process := start(daemon, "joins_requests", source, 1), "ok:"):
            pass
        assert finish(process) == "1 1 1 "
