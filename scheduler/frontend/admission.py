"""The checks that a request must pass before the policy hears of it."""

from __future__ import annotations

from collections.abc import Collection

from trilane.runtime.constraints import Priority
from trilane.runtime.errors import InvalidArgumentError, ResourceExhaustedError
from trilane.runtime.protocol.client import Submit
from trilane.scheduler.errors import too_high
from trilane.scheduler.state import Client, ModelRef, Segment

_MAX_UNREAD_SPILLS = 256


def resolve(client: Client, submit: Submit) -> tuple[ModelRef, Collection[Segment]]:
    """Return the model and the segments that a request names, or raise why it is refused."""
    if submit.priority > client.max_priority:
        raise too_high(client, submit.priority)
    if client.lifeline.backlog_fds > _MAX_UNREAD_SPILLS:
        raise ResourceExhaustedError(
            f"this client has left over {_MAX_UNREAD_SPILLS} results unread."
        )
    try:
        return _look_up(client, submit)
    except KeyError:
        client.lifeline.drain()  # The Load or Attach that it names may be unread so far.
    if client.gone:  # The lifeline's end was unread too.
        raise InvalidArgumentError("this client has left.")
    if failure := client.failed_loads.get(submit.model):
        raise failure.to_error()
    try:
        return _look_up(client, submit)
    except KeyError as error:
        kind = "segment" if submit.model in client.models else "model"
        raise InvalidArgumentError(f"this client has no {kind} {error.args[0]}.") from None


def _look_up(client: Client, submit: Submit) -> tuple[ModelRef, Collection[Segment]]:
    ref, known = client.models[submit.model], client.segments
    if ref.closed:
        if failure := client.failed_loads.get(submit.model):
            raise failure.to_error()
        raise InvalidArgumentError(f"this client has no model {submit.model}.")
    segments = {known[tensor.segment] for tensor in submit.inputs + submit.outputs}
    if channel := submit.burst:
        segments.update(known[segment] for segment in (channel.ring, channel.done, channel.control))
    return ref, segments


def check_burst(submit: Submit, bursts: int, cores: int) -> None:
    if submit.priority is not Priority.HIGH or submit.profile_runs:
        raise InvalidArgumentError("a burst must be a HIGH request, and cannot be profiled.")
    if bursts + 1 >= cores:
        raise ResourceExhaustedError(
            f"a burst holds a core, and the last is never given to one. There are {cores}, and "
            f"bursts hold {bursts}. Close one, or use model.request."
        )
