"""What the judge of the policy knows of one request."""

from dataclasses import dataclass, field

from trilane import Priority, RequestStatus
from trilane.scheduler.policy import events


@dataclass(eq=False)
class Seen:
    request: events.Request
    state: str  # held, queued, running, suspended, waiting, on_slot or member
    core: int | None = None
    outcome: RequestStatus | None = None  # what the first event decided
    interrupted_at: float | None = None
    on_worker: bool = False
    suspensions: int = 0
    causes: set = field(default_factory=set)  # every reason that it has had to end
    passed_over: bool = False
    is_owed: bool = False  # it may go first, since a request of its kind was passed over
    wish: int = 1
    borrowed: tuple = ()
    helper_s: float = 0.0
    most_cores: int = 1
    awaited: set = field(default_factory=set)  # its calls, and "reader"
    has_yielded: bool = False
    batch: "Seen | None" = None
    members: list = field(default_factory=list)  # those that are left, if it is a batch
    left_out: dict = field(default_factory=dict)
    is_delivering: bool = False
    lost_member_at: float | None = None

    @property
    def helper_rank(self):
        return -1 if self.request.is_burst else self.priority

    @property
    def wants_more(self):
        return self.state == "running" and len(self.borrowed) + 1 < self.wish and not self.outcome

    def yields_to(self, other):
        """Whether its helpers must give their cores to another request."""
        return not (self.helper_rank is Priority.HIGH and other.priority is Priority.LOW)

    def outlives(self, member):
        """Whether this batch goes on without a member that is stopped."""
        return not self.is_delivering and self.members != [member]

    def wake(self, cause):
        self.awaited.discard(cause)
        if self.state == "waiting" and not self.awaited:
            self.state = "suspended"

    def decide(self, outcome):
        self.outcome = self.outcome or outcome
        self.causes.add(outcome)

    @property
    def kind(self):
        return self.request.client, self.request.model, self.priority

    @property
    def pipeline(self):
        return self.priority, self.request.model, self.request.depth

    @property
    def has_place(self):
        return self.state in ("running", "on_slot")

    @property
    def priority(self):
        return self.request.priority
