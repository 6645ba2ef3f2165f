"""How long a worker may stay in each state."""

from __future__ import annotations

import math

from trilane.scheduler.pool.worker import LOADING, TRIAL, Worker

IDLE_S = 2.0
"""A worker that its lane can do without exits after it has been unused for this long."""
PATIENCE_S = 1.0
"""The least time that a worker gets to end a preparation that is no longer wanted."""
TRIAL_PATIENCES = 10


def time_limit(worker: Worker, dispensable: bool) -> float:
    """Return the time by which a worker must have left its state.

    The load of a model that is still wanted has no limit, or a slow one would be started again
    for ever. Any other limit grows with the model's load time, since killing the worker means
    loading it again. Only its time on a core counts.
    """
    model = worker.preparing
    if model is None:
        return worker.since + IDLE_S if dispensable and worker.is_unused else math.inf
    if model.unloaded_at is not None:
        return model.unloaded_at + PATIENCE_S
    if worker.state is LOADING or worker.core is None:
        return math.inf
    patience_s = max(PATIENCE_S, model.load_s)
    return worker.since + patience_s * (TRIAL_PATIENCES if worker.state is TRIAL else 1)
