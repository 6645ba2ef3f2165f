"""Calls: the requests that a Python model makes while it runs, through a client in its worker."""

from __future__ import annotations

from trilane.runtime.errors import InvalidArgumentError, ResourceExhaustedError
from trilane.runtime.protocol.client import Submit
from trilane.scheduler.state import Client, OpenRequest

MAX_DEPTH = 8
"""How deeply calls may nest. Each level holds a worker for each core while it waits."""


def parent_of(client: Client, submit: Submit, running: OpenRequest | None) -> OpenRequest | None:
    """Return the request of which this one is a call, given the one that its worker is running.

    All that ``backend.model`` sends is a call. So is a blocking request on a client that the model
    has opened by itself, since its worker would otherwise sleep on a core that the request needs.
    """
    if running is None and client.is_for_calls:
        raise InvalidArgumentError("a model can call another only while it runs a request.")
    if running is None or not (client.is_for_calls or submit.direct):
        return None
    if running.depth >= MAX_DEPTH:
        raise ResourceExhaustedError(
            f"calls may nest {MAX_DEPTH} deep, and these go deeper: "
            f"{_path_to(running)}. Does a model call itself without end?"
        )
    return running


def _path_to(request: OpenRequest) -> str:
    return (
        f"{_path_to(request.parent)} > {request.ref.name}" if request.parent else request.ref.name
    )
