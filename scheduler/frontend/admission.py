"""What is checked about an order before the policy hears of it."""

from __future__ import annotations

from collections.abc import Collection

from trilane.runtime.constraints import Priority
from trilane.runtime.errors import InvalidArgumentError, ResourceExhaustedError
from trilane.runtime.protocol.client import Submit
from trilane.scheduler.frontend.access import too_high
from trilane.scheduler.state import Client, ModelRef, Segment

_MAX_UNREAD_SPILLS = 256


def resolve(app: Client, submit: Submit) -> tuple[ModelRef, Collection[Segment]]:
    """The model and the segments that an order names, if the app may have it."""
    if submit.priority > app.ceiling:
        raise too_high(app, submit.priority)
    if app.connection.backlog_fds > _MAX_UNREAD_SPILLS:
        raise ResourceExhaustedError(
            f"this client has left over {_MAX_UNREAD_SPILLS} results unread."
        )
    try:
        return _look_up(app, submit)
    except KeyError:
        app.connection.drain()  # they were sent first, but by another route
    if failure := app.failed_loads.get(submit.model):
        raise failure.to_error()
    try:
        return _look_up(app, submit)
    except KeyError as error:
        kind = "segment" if submit.model in app.models else "model"
        raise InvalidArgumentError(f"this client has no {kind} {error.args[0]}.") from None


def _look_up(app: Client, submit: Submit) -> tuple[ModelRef, Collection[Segment]]:
    ref, known = app.models[submit.model], app.segments
    if ref.closed:
        raise InvalidArgumentError(f"this client has no model {submit.model}.")
    segments = {known[tensor.segment] for tensor in submit.inputs + submit.outputs}
    if channel := submit.burst:
        segments.update(known[segment] for segment in (channel.ring, channel.done, channel.control))
    return ref, segments


def check_burst(submit: Submit, bursts: int, cores: int) -> None:
    if submit.priority is not Priority.HIGH or submit.profile_runs:
        raise InvalidArgumentError("a burst is a HIGH request, and no profile.")
    if bursts + 1 >= cores:
        raise ResourceExhaustedError(
            f"a burst holds a core, and the last is never given: the daemon has {cores}, of which "
            f"bursts hold {bursts}. Close one, or use model.request."
        )
