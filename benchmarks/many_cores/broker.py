"""The simulated broker: one thread that runs the real dispatcher, and is charged for its I/O."""

from __future__ import annotations

import itertools
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.many_cores.hardware import Clock, Cpus
from benchmarks.many_cores.scenes import Costs, Figures
from benchmarks.many_cores.workers import Job, Workers
from trilane import Priority, RequestStatus
from trilane.runtime.config.settings import Settings
from trilane.runtime.protocol.client import MAX_BUNDLE
from trilane.scheduler.cores import Cores
from trilane.scheduler.dispatcher import Dispatcher, Event
from trilane.scheduler.frontend import convoys
from trilane.scheduler.io.loop import SLICE_S
from trilane.scheduler.policy import events as policy
from trilane.scheduler.policy.scheduler import Scheduler
from trilane.scheduler.pool import events as pool

_SOCKETS_PER_TURN = 64
"""As in the daemon's loop, this is how many sockets epoll reports at once."""
_SIGNALS = pool.Stop, pool.Continue, pool.Pin


@dataclass(eq=False)
class Call:
    """A client's request. ``answer`` gets the calls whose outcomes come in one packet."""

    client: int
    priority: Priority
    job: Job
    answer: Callable[[list[Call]], None]
    is_bundled: bool = False
    followers: list[Call] = field(default_factory=list)


class Broker:
    """Its loop takes turns as the daemon's does: the sockets that are ready, and then a tick."""

    def __init__(self, clock: Clock, cpus: Cpus, cores: int, costs: Costs, spread: bool) -> None:
        self._clock, self._cpus, self._costs = clock, cpus, costs
        self._cores, limits = Cores(range(cores)), Settings()
        scheduler = Scheduler(
            self._cores,
            order=limits.policy,
            max_requests=limits.max_requests,
            max_client_requests=limits.max_client_requests,
        )
        self._dispatcher = Dispatcher(self._cores, scheduler, limits.power)
        self.workers = Workers(clock, cpus, costs, spread, self.post)
        self.figures = Figures()
        self._calls: dict[int, Call] = {}
        self._ids = itertools.count(1)
        self._ready: deque[Callable[[], None]] = deque()
        self._urgent: deque[Callable[[], None]] = deque()
        """The packets of HIGH clients and workers, which wait for a slice of the turn at most."""
        self._looks_at = 0.0
        self._bundles: deque[list[Call]] = deque()
        self._outbox: dict[int, list[Call]] = defaultdict(list)
        self._is_awake, self._left_in_turn, self._rings_at = False, 0, math.inf
        self._cpu: int | None = None
        self._spent_s = 0.0
        self._effects: list[tuple[float, Callable[..., None], tuple[Any, ...]]] = []
        """What the current step does to others, each after so much of the step's time."""
        self._wake()

    # What arrives.

    def post(self, event: Event) -> None:
        worker = self._dispatcher.pool.lanes.by_id.get(getattr(event, "worker", 0))
        queue = self._urgent if worker and worker.lane is Priority.HIGH else self._ready
        queue.append(lambda: (self._charge_packet(), self._decide(event)))
        self._wake()

    def submit(self, call: Call) -> None:
        """Take a request on a direct connection."""
        queue = self._urgent if call.priority is Priority.HIGH else self._ready
        queue.append(lambda: self._read([call]))
        self._wake()

    def submit_bundle(self, calls: list[Call]) -> None:
        """Take a packet through ZeroMQ, whose one socket all clients share."""
        if not self._bundles:
            self._ready.append(self._read_bundle)
        self._bundles.append(calls)
        self._wake()

    # The loop.

    def _wake(self) -> None:
        if not self._is_awake:
            self._is_awake = True
            self._clock.at(self._clock.now + self._costs.wake_s, self._step)

    def _ring(self, at: float) -> None:
        if at == self._rings_at:
            self._rings_at = math.inf
            self._wake()

    def _step(self) -> None:
        """Read one packet, or end the turn. Its effects follow as the time is spent."""
        looks = not self._left_in_turn or self._clock.now > self._looks_at
        if looks and self._urgent:
            self._urgent.popleft()()
        elif self._left_in_turn:
            self._looks_at = self._clock.now + SLICE_S if looks else self._looks_at
            self._left_in_turn -= 1
            self._ready.popleft()()
        elif not self._end_turn():
            return
        end, self._cpu = self._cpus.spend(self._spent_s, self._cpu)
        for offset_s, effect, arguments in self._effects:
            self._clock.at(end - self._spent_s + offset_s, effect, *arguments)
        self._clock.at(end, self._step)
        self.figures.broker_s += self._spent_s
        self._spent_s, self._effects = 0.0, []

    def _end_turn(self) -> bool:
        """Tick and send the bundles of outcomes. Return false if the broker then sleeps."""
        if self._dispatcher.next_alarm() <= self._clock.now:
            self._decide(policy.Ticked())
        for calls in self._outbox.values():
            for start in range(0, len(calls), MAX_BUNDLE):
                self._send_outcomes(calls[start : start + MAX_BUNDLE])
        self._outbox.clear()
        self._left_in_turn = min(len(self._ready), _SOCKETS_PER_TURN)
        self._is_awake = bool(self._left_in_turn or self._urgent or self._spent_s or self._effects)
        if not self._is_awake and (alarm := self._dispatcher.next_alarm()) < self._rings_at:
            self._rings_at = alarm
            self._clock.at(alarm, self._ring, alarm)
        return self._is_awake

    def _read_bundle(self) -> None:
        while self._bundles and self._spent_s < SLICE_S:
            self._read(self._bundles.popleft())
        if self._bundles:
            self._ready.append(self._read_bundle)

    def _read(self, calls: list[Call]) -> None:
        """Open a packet's requests, and join them into convoys by the daemon's rule."""
        self._charge_packet()
        while calls:
            leader = calls[0]
            is_behind = self._dispatcher.policy.count_waiting(leader.priority) >= self._cores.count
            within_s = convoys.LONG_S if is_behind else convoys.SHORT_S
            size = max(int(within_s / leader.job.each_s), 1)
            leader.followers, calls = calls[1:size], calls[size:]
            self._spent_s += (1 + len(leader.followers)) * self._costs.request_s / 2
            self._schedule(leader)

    def _schedule(self, call: Call) -> None:
        request = policy.Request(next(self._ids), call.client, call.priority, self._clock.now)
        request.model, request.followers = call.job.model, len(call.followers)
        self._calls[request.id] = call
        self._decide(policy.Submitted(request))

    # Decisions and actions.

    def _decide(self, event: Event) -> None:
        started = time.thread_time()
        actions = self._dispatcher.handle(event, self._clock.now)
        took_s = time.thread_time() - started
        self._spent_s += took_s
        self.figures.dispatcher_s += took_s
        for action in actions:
            self._carry_out(action)

    def _carry_out(self, action: pool.Action) -> None:
        if isinstance(action, policy.Report):
            if action.status is not RequestStatus.FINISHED:
                raise RuntimeError(f"a simulated request did not finish: {action}")
            call = self._calls.pop(action.id)
            self._answer([call, *call.followers])
        elif isinstance(action, policy.Suspend) and self._calls[action.id].followers:
            self._ready.append(lambda: self._disband(action.id))
        elif isinstance(action, pool.Run):
            self._charge_packet()
            call = self._calls[action.request]
            self._then(self.workers.run, action, call.job, 1 + len(call.followers))
        elif isinstance(action, policy.Lend):
            self._spent_s += self._costs.packet_s  # It writes to a table, which costs no more.
            self._then(self.workers.lend, action)
        elif isinstance(action, _SIGNALS):
            self._spent_s += self._costs.signal_s
            self._then(self.workers.obey, action)
        elif isinstance(action, pool.WorkerAction):
            self._charge_packet()
            self._then(self.workers.obey, action)

    def _disband(self, request: int) -> None:
        """Answer what a suspended convoy has finished, and schedule the unstarted ones singly."""
        if (leader := self._calls.get(request)) is None or not leader.followers:
            return
        calls, leader.followers = [leader, *leader.followers], []
        begun = len(calls) - self.workers.revoke(request, leader.job.each_s, len(calls) - 1)
        self._answer(calls[: begun - 1])
        self._calls[request] = calls[begun - 1]
        self._decide(policy.Disbanded(request))
        for call in calls[begun:]:
            self._schedule(call)

    def _answer(self, calls: list[Call]) -> None:
        for call in calls:
            self._spent_s += self._costs.request_s / 2
            if call.is_bundled:
                self._outbox[call.client].append(call)
            else:
                self._send_outcomes([call])

    def _send_outcomes(self, calls: list[Call]) -> None:
        self._charge_packet()
        self._effects.append((self._spent_s + self._costs.wake_s, calls[0].answer, (calls,)))

    def _charge_packet(self) -> None:
        self._spent_s += self._costs.packet_s
        self.figures.packets += 1

    def _then(self, effect: Callable[..., None], *arguments: object) -> None:
        self._effects.append((self._spent_s, effect, arguments))
