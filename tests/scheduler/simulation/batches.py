"""The part of the judge that knows batches, by the rules of docs/batching.md."""

import math

from msgspec.structs import replace

from trilane import RequestStatus
from trilane.scheduler.policy import events
from trilane.scheduler.policy.lifecycle import BATCH_PATIENCE_S


def _likeness(seen):
    request = seen.request
    return request.model, request.priority, request.cap, request.depth, request.rows.form


def _fit(group):
    rows = [seen.request.rows for seen in group]
    return sum(each.count for each in rows) <= min(each.most for each in rows)


class BatchJudge:
    def on_join(self, action, seen):
        members = seen.members = [self.open[each] for each in action.members]
        seen.request = replace(members[0].request, id=action.id)
        assert len(members) > 1 and _fit(members)
        assert len(set(map(_likeness, members))) == 1, "unlike requests were joined"
        assert all(member.state == "queued" and not member.outcome for member in members)

    def first_of(self, action, seen):
        """Return the request whose turn this start is."""
        seen.request = action.request if seen.members else seen.request
        return seen.members[0] if seen.members else seen

    def begin(self, seen, first):
        """Nothing that could have joined is left behind, unless it has a deadline to think of."""
        seen.state, seen.core, seen.on_worker = first.state, first.core, True
        for member in seen.members:
            member.state, member.core, member.on_worker, member.batch = "member", None, False, seen
        for other in self.having("queued") if first.request.rows else ():
            if other.request.rows and other.request.deadline == math.inf and not other.outcome:
                is_like = _likeness(other) == _likeness(first)
                assert not (is_like and _fit([*(seen.members or [first]), other]))

    def on_deliver(self, action, seen):
        assert list(action.members) == [member.request.id for member in seen.members]
        seen.is_delivering = True

    def note_batchs_end(self, seen, event):
        """A crash is no member's outcome, since it may be another member's fault."""
        for member in seen.members:
            if isinstance(event, events.Finished) and member.request.id in event.delivered:
                member.decide(RequestStatus.FINISHED)
            elif isinstance(event, events.Failed) and not event.is_crash:
                member.decide(RequestStatus.FAILED)

    def excuse_stopping(self, seen):
        """A batch is stopped only for a member that cannot leave, or once it seems to hang."""
        if seen.request.is_batch and not seen.outcome:
            must_wait = any(each.outcome and not seen.outlives(each) for each in seen.members)
            lost_at = math.inf if seen.lost_member_at is None else seen.lost_member_at
            assert must_wait or self.now >= lost_at + BATCH_PATIENCE_S
            seen.decide(RequestStatus.CANCELLED)

    def leave_batch(self, member):
        batch = member.batch
        if batch.request.id in self.open:
            assert batch.outlives(member), "a member ended while its batch needed it"
            batch.lost_member_at = (
                self.now if batch.lost_member_at is None else batch.lost_member_at
            )
        batch.members = [each for each in batch.members if each is not member]
        member.suspensions, member.most_cores = batch.suspensions, batch.most_cores
        member.helper_s, member.batch = batch.helper_s, None

    def on_requeue(self, action, seen):
        assert seen.batch.request.id in self.ended
        assert seen.outcome in (None, RequestStatus.TIMED_OUT, RequestStatus.CANCELLED)
        count = seen.batch.left_out.get(seen.request.id)
        rows = replace(seen.request.rows, count=count) if count else None
        seen.batch, seen.request = None, replace(seen.request, rows=rows)
        self.note_queued(seen)

    def each_batch_keeps_its_promises(self):
        for seen in self.open.values():
            assert seen.batch is None or seen.batch.request.id in self.open
            assert seen.members or not seen.request.is_batch, "a batch outlived its members"
            if seen.lost_member_at is not None:
                assert self.alarm <= self.now + BATCH_PATIENCE_S, "it could hang for ever"
