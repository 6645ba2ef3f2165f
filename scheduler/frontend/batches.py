"""Batches: which requests may be in one, and what the broker keeps of each."""

from __future__ import annotations

from msgspec.structs import replace

from trilane.runtime.protocol.client import Submit
from trilane.scheduler.policy.events import Rows
from trilane.scheduler.state import OpenRequest

_PACKED = "str", "bytes"


def rows_of(submit: Submit, max_batch: int) -> Rows | None:
    """Describe a request's rows, if it could share a batch.

    The shape of a tensor of strings is inside it. So a request that has only those counts as one
    row here, and its worker leaves it for a later batch if it does not fit.
    """
    if submit.burst or submit.profile_runs or submit.state or submit.generates:
        return None
    counts, form = set(), []
    for tensor in submit.inputs:
        if tensor.dtype in _PACKED:
            form.append((tensor.dtype, tensor.shape[:0]))
        else:
            counts.add(tensor.shape[0] if tensor.shape else 0)
            form.append((tensor.dtype, tensor.shape[1:]))
    count = counts.pop() if counts else 1
    if counts or not form or not 0 < count < max_batch:
        return None
    return Rows(count, max_batch, tuple(form))


def join(batch_id: int, members: list[OpenRequest]) -> OpenRequest:
    """Make what stands for a batch. In the stats, and to its calls, it is its first member."""
    batch = replace(members[0], id=batch_id, members={member.id: member for member in members})
    for member in members:
        member.batch = batch
    return batch


def leave(member: OpenRequest) -> None:
    if member.batch is not None and member.batch.members is not None:
        del member.batch.members[member.id]
    member.batch = None
