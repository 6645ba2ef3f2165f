"""What a daemon at rest holds, which must be the same before the chaos and after it."""

import contextlib
import gc
import os
from functools import partial

import psutil

import trilane
from tests.support import models
from tests.support.chaos.apps import (
    INSTALLED,
    LEVELS,
)
from tests.support.chaos.composer import COMPOSED
from tests.support.chaos.row_models import SLOTS
from tests.support.daemon import holdings, kill_each, memfds
from tests.support.waiting import until

_CALLERS = *COMPOSED, "relay"


def end_workers_of_installed_models(daemon, before):
    """An installed model is never unloaded, so the workers that ran it may stay.

    Check that they are few and hold no client's memory. With them gone, the daemon is as it began.
    The slots' workers are spared, so that whatever they have gathered shows in the footprint.
    """
    until(lambda: not _end_callers(daemon), "no worker has a pipeline")
    until(
        lambda: _other_memfds(_at_rest(daemon)) == _other_memfds(before),
        "only images and loans have been added",
    )
    stats = daemon.stats()
    installed = {model["id"] for model in stats["models"] if model["installed"]}
    workers = _workers_with(installed, stats)
    assert len(workers) <= len(INSTALLED) * len(LEVELS) * stats["cores"], stats["workers"]
    kill_each(workers)


def _other_memfds(held):
    return [name for name in held["memfds"] if name not in ("trilane-image", "trilane-loans")]


def _end_callers(daemon):
    """Kill and give the workers of pipelines. They are clients, whose small blocks last as long.

    While one lives it keeps warm the models that it calls, so the daemon may replace another.
    """
    stats = daemon.settled()
    composed = {model["id"] for model in stats["models"] if model["name"] in _CALLERS}
    workers = _workers_with(composed, stats)
    for worker in workers:
        assert not {"trilane-outputs", "trilane-buffer"} & set(memfds(worker))
    kill_each(workers)
    return workers


def _workers_with(model_ids, stats):
    workers = []
    for row in stats["workers"]:
        if model_ids & set(row["models"]):
            with contextlib.suppress(psutil.NoSuchProcess):  # It was a spare.
                workers.append(psutil.Process(row["pid"]))
    return workers


def _at_rest(daemon):
    """The holdings of a daemon without clients, once two looks at them agree."""

    def steady():
        with contextlib.suppress(psutil.NoSuchProcess):
            first = _without_first_uses(daemon)
            return first == _without_first_uses(daemon) and first

    return until(steady, "the daemon is at rest")


def _without_first_uses(daemon):
    """The holdings, less what a worker keeps from its first helper and its first convoy."""
    held, stats = holdings(daemon), daemon.stats()
    of_broker = set(_open_files(stats["pid"]))
    for worker in (psutil.Process(row["pid"]) for row in stats["workers"] if row["pid"]):
        names = [psutil.Process(thread.id).name() for thread in worker.threads()]
        files, helpers = _open_files(worker.pid), names.count("trilane-helper")
        code = sum("trilane-code" in name for name in files)
        tickets = sum(name.startswith("socket:") and name in of_broker for name in files)
        assert helpers < stats["cores"] and code <= 1 and tickets <= 1
        held["threads"] -= helpers
        held["descriptors"] -= code + 3 * tickets  # The broker holds both ends of that socket.
    held["memfds"] = [name for name in held["memfds"] if name != "trilane-code"]
    return held


def _open_files(pid):
    """Name a process's descriptors, apart from the standard ones."""
    try:
        return [
            os.readlink(f"/proc/{pid}/fd/{n}") for n in os.listdir(f"/proc/{pid}/fd") if int(n) > 2
        ]
    except FileNotFoundError:
        raise psutil.NoSuchProcess(pid) from None


def footprint(daemon):
    """What the daemon and this process hold, and the daemon's PSS in MB."""
    with trilane.connect(daemon.address) as client:
        client.load(models.add(), device="core")  # which brings back the compilers' fork server
        with client.model("slotted"):
            until(partial(_slots_are_warm, daemon), "each slot's worker has only that model")
    del client
    gc.collect()  # errors that were caught hold their frames, and so buffers
    me = psutil.Process()
    held = _at_rest(daemon), me.num_fds(), me.num_threads(), memfds(me), len(me.children())
    return held, until(partial(_pss_mb, daemon))


def _slots_are_warm(daemon):
    (npu,) = daemon.settled()["accelerators"]
    return [len(row["models"]) for row in npu["workers"]] == [1] * SLOTS


def _pss_mb(daemon):
    """Give None if a spare worker exits meanwhile."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(process.memory_full_info().pss for process in daemon.processes()) / 1e6
