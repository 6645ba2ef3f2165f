"""Requests that take a chosen time, on the compute core and in a Python model."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

import trilane
from benchmarks.support.arrivals import Submit
from tests.support import busy_models, models
from tests.support.daemon import Daemon

CORES = 2
TIMEOUT_MS = 600


def start_daemon(policy: str = "fifo") -> Daemon:
    return Daemon(cores=CORES, policy=policy, cache_mb=0, **busy_models.installing("computing"))


def run_ms(submit: Submit) -> float:
    """Return the least of a few runs' times, since whatever disturbs a run makes it longer."""
    return min(submit(timeout_ms=None).result().run_ms for _ in range(4))


def on_one_core(client: trilane.Client, **options: Any) -> trilane.Model:
    """Load ``models.work`` without helpers, so that a lone run takes what one does under load."""
    return client.load(models.work(), device="core", max_cores=1, **options)


def core_inputs(model: trilane.Model, ms: float) -> tuple[np.ndarray, np.ndarray]:
    """Find the inputs with which ``models.work`` takes about that long on this machine."""
    size = 128
    for _ in range(3):
        ratio = ms / run_ms(partial(model.submit, *models.job_of(size)))
        size = max(8 * round(size * ratio ** (1 / 3) / 8), 8)
    return models.job_of(size)


def python_inputs(ms: int, *, shape_tells: bool) -> tuple[np.ndarray]:
    """Return the inputs of ``computing``, whose length is their time if ``shape_tells``."""
    return (np.ones(ms) if shape_tells else np.array([float(ms)]),)
