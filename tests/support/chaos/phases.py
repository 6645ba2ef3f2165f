"""Apps that do everything at once, while the daemon's processes and other apps are killed.

Beside ordinary requests they call Python models that hold a file lock or run a subprocess, and one
of them loads and unloads models, frees large buffers, overloads the daemon and leaves in a hurry.
Another runs pipelines and reads generators, another steps through sessions, and the last reloads.
Three more have their requests joined into batches, on the cores and on an accelerator.

The seed fixes what each app and the killer choose; how those interleave is up to the machine.
Only processes that descend from this one's daemon or scripts are signalled.
"""

import contextlib
import os
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from tests.support import busy_models
from tests.support.chaos.apps import (
    INSTALLED,
    MOST_OPEN,
    OUTCOMES,
    App,
    Neighbour,
    subprocess_ids,
    undisturbed_answers,
)
from tests.support.chaos.batcher import PLUG_IN, Batcher, Relayer, installing_row_models
from tests.support.chaos.composer import INSTALLING, Composer
from tests.support.chaos.killer import Killer, restart
from tests.support.chaos.leaks import end_workers_of_installed_models, footprint
from tests.support.chaos.operator import Operator
from tests.support.chaos.stepper import Stepper
from tests.support.daemon import Daemon, all_workers
from tests.support.site import Site
from tests.support.waiting import PATIENCE_S, until

APPS = 3


def _differences(daemon, apps):
    """By how much each app's own count of outcomes is ahead of the daemon's."""
    apps = [app for app in apps if not isinstance(app, Composer | Relayer | Stepper | Operator)]
    ahead = Counter({(app.name, o): count for app in apps for o, count in app.outcomes.items()})
    for row in daemon.settled()["usage"]:
        if any(row["name"] == app.name for app in apps):
            ahead.subtract({(row["name"], o): row.get(o, 0) for o in OUTCOMES.values()})
    return ahead


def _phase(daemon, apps, killer, *, kill_broker):
    """A dead broker takes its counts with it. In any other phase they must equal the apps'."""
    before, stop = _differences(daemon, apps), threading.Event()
    with ThreadPoolExecutor(len(apps)) as threads:
        acting = [threads.submit(app.act_until, stop) for app in apps]
        try:
            killer.rampage(kill_broker=kill_broker)
        except BaseException:
            daemon.kill()  # which frees the apps' threads
            raise
        finally:
            stop.set()
        _wait_for(daemon, acting)
    assert kill_broker or _differences(daemon, apps) == before
    ids = subprocess_ids(daemon)
    until(lambda: not busy_models.living_subprocesses(ids), "no subprocess outlives its request")


def _wait_for(daemon, acting):
    """An app may hang in a request without a timeout. Only the daemon's death frees its thread."""
    if wait(acting, PATIENCE_S).not_done:
        stats = daemon.stats()
        daemon.kill()
        raise AssertionError(f"requests hang: {stats['queues']}, {all_workers(stats)}")
    for future in acting:
        future.result()


def run_chaos(seed, phases=1, seconds=0):
    """Go on for at least so many phases and seconds, and give the counts. Raises on any fault."""
    cores = min(len(os.sched_getaffinity(0)), 2)
    settings = {"max_client_requests": MOST_OPEN, **busy_models.installing(*INSTALLED)}
    installed = [*settings.pop("model"), *INSTALLING]
    with (
        tempfile.TemporaryDirectory() as folder,
        Daemon(
            cores=cores,
            low_yields=False,
            config=(site := Site(Path(folder))).config,
            backend=PLUG_IN,
            model=installed + installing_row_models(site.folder),
            **settings,
        ) as daemon,
    ):
        restart(daemon)  # An installed file's image is then the cache's, as it will be at the end.
        (daemon.folder / "lock").touch()
        (ids := subprocess_ids(daemon)).mkdir()
        answers = undisturbed_answers(daemon)
        held, pss_before = footprint(daemon)
        apps = [App(daemon, f"app {i}", seed, answers) for i in range(APPS)]
        apps.append(Neighbour(daemon, "neighbour", seed, answers))
        apps += Composer(daemon, seed, answers), Stepper(daemon, seed, answers)
        apps += (Batcher(daemon, f"batcher {i}", seed, answers) for i in range(2))
        apps.append(Relayer(daemon, "relayer", seed, answers))
        apps.append(Operator(daemon, seed, answers, site))
        killer, phase, end = Killer(daemon, seed), 0, time.monotonic() + seconds
        try:
            while phase < phases or time.monotonic() < end:
                _phase(daemon, apps, killer, kill_broker=phase % 4 == 0)
                phase += 1
            apps[-1].uninstall()
        finally:
            for app in apps:
                app.client.close()
            busy_models.kill_subprocesses(ids)  # of which there are none, unless a phase has failed
        acts = sum((app.acts for app in apps), Counter())
        acts["subprocesses started"] = busy_models.spawned_count(ids)
        outcomes = sum((app.outcomes for app in apps), Counter())
        del apps, app
        end_workers_of_installed_models(daemon, held[0])
        with contextlib.suppress(AssertionError):  # the comparison below says more
            until(lambda: footprint(daemon)[0] == held)
        held_after, pss_after = footprint(daemon)
        assert held_after == held, f"{held} became {held_after}: {all_workers(daemon.stats())}"
    pss_mb = pss_before, pss_after
    return {"outcomes": outcomes, "acts": acts, "kills": killer.kills, "pss_mb": pss_mb}
