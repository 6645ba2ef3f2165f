"""How long a worker may stay in each state."""

from __future__ import annotations

import math

from trilane.scheduler.pool.worker import LOADING, TRIAL, Worker

IDLE_S = 2.0
"""A worker that its lane can do without exits after it has been unused for this long."""
PATIENCE_S = 1.0
"""The least time that a worker gets to end a preparation that is no longer wanted."""
TRIAL_PATIENCES = 10
SLOT_PATIENCE_S = 0.5
"""The same for a slot's worker. It is shorter, since no other worker can take the slot's work."""
SLOT_LOAD_S = 600.0
"""The longest that a load may keep a slot. Some providers build their kernels for minutes."""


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


def slot_time_limit(worker: Worker, dispensable: bool) -> float:
    """Return the time by which the worker of an accelerator's slot must have left its state.

    Work that is no longer wanted may go on for as long as it would take to load the worker's
    models again. Waiting and then killing thus costs at most twice the better of the two.
    """
    model = worker.preparing
    if model is None:
        return worker.since + IDLE_S if dispensable and worker.is_unused else math.inf
    if worker.state is TRIAL:
        return worker.since + max(PATIENCE_S, model.load_s) * TRIAL_PATIENCES
    patience_s = max(SLOT_PATIENCE_S, sum(each.load_s for each in worker.models.values()))
    if worker.state is not LOADING:
        return worker.since + patience_s
    if model.unloaded_at is not None:
        return min(worker.since + SLOT_LOAD_S, model.unloaded_at + patience_s)
    return worker.since + SLOT_LOAD_S
