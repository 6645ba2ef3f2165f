"""Convoys: tiny requests of one bundle, which a worker runs one after another.

To the policy and the pool a convoy is one request, its *leader*, so the broker's cost of starting
and ending it is shared. Whatever happens to the leader, the convoy is disbanded first: the requests
that have run are finished, the one that has begun takes the leader's place, and the others are
scheduled singly.
"""

from __future__ import annotations

from typing import NamedTuple

from trilane.runtime.protocol.client import Submit
from trilane.scheduler.policy.events import Timings
from trilane.scheduler.state import OpenRequest, Pace

SHORT_S, LONG_S = 0.0005, 0.002
"""How long a convoy may be expected to take: while a core might idle, and behind a queue."""
OVERDUE_S = 0.005
"""A convoy is disbanded this long after its start, so that a slow request holds up no others."""
_MAX_TENSORS = 8
_MAX_SLOWING = 1.5
"""One run raises a pace by at most this factor, since it may only have lost its CPU."""


class Remains(NamedTuple):
    """What is left of a convoy, apart from its leader."""

    finished: list[tuple[OpenRequest, Timings]]
    unstarted: list[OpenRequest]


def note_pace(request: OpenRequest) -> None:
    """Remember how long a finished request took, for the next ones like it."""
    forms, took_s, before = _forms_of(request.submit), request.took_s, request.ref.pace
    if before and before.forms == forms:
        took_s = min(took_s, before.took_s * _MAX_SLOWING)
    fits = request.spill is None and 0 < len(request.outputs) <= _MAX_TENSORS - len(forms)
    request.ref.pace = Pace(forms, request.outputs, took_s) if fits and took_s else None


def room_behind(leader: OpenRequest, within_s: float) -> int:
    """Return how many requests like this one may follow it."""
    pace = leader.ref.pace
    if pace is None or leader.ref.held or not is_like(leader.submit, leader.submit, pace):
        return 0
    return max(int(within_s / pace.took_s) - 1, 0)


def is_like(submit: Submit, first: Submit, pace: Pace) -> bool:
    """Whether a request may be in a convoy with another. It needs no alarm of its own."""
    return (
        submit.timeout_s is None
        and submit.model == first.model
        and submit.priority is first.priority
        and submit.direct == first.direct
        and not (submit.burst or submit.profile_runs or submit.state or submit.generates)
        and len(submit.outputs) == len(pace.outputs)
        and _forms_of(submit) == pace.forms
    )


def disband(leader: OpenRequest) -> Remains:
    """Revoke a convoy's tickets, and make the leader stand for the request that began last."""
    convoy, leader.convoy = leader.convoy, None
    assert convoy is not None
    ends = convoy.tickets.revoke() if convoy.tickets else []
    followers, begun = convoy.followers, len(ends)
    for follower in followers:
        follower.convoy = None
    if not begun:
        return Remains([], followers)
    first = followers[begun - 1]
    leader.ahead_s, leader.later_s = ends[-1] - convoy.started_at, first.sent_at - leader.sent_at
    leader.trade_places(first)
    finished, start, outputs = [], convoy.started_at, convoy.pace.outputs
    for request, end in zip([first, *followers], ends, strict=False):
        request.outputs = outputs
        finished.append((request, Timings(start - request.sent_at, end - start)))
        start = end
    return Remains(finished, followers[begun:])


def _forms_of(submit: Submit) -> list[tuple[str, tuple[int, ...]]]:
    return [(tensor.dtype, tensor.shape) for tensor in submit.inputs]
