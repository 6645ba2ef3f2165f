"""A simulated daemon with its clients."""

from __future__ import annotations

import itertools
import random
from collections import deque
from collections.abc import Callable

from benchmarks.many_cores.broker import Broker, Call
from benchmarks.many_cores.hardware import Clock, Cpus
from benchmarks.many_cores.scenes import Costs, Figures, Scene
from benchmarks.many_cores.workers import Job
from trilane import Priority
from trilane.runtime.protocol.client import MAX_BUNDLE
from trilane.scheduler.pool.events import WarmUpWanted

_LEAD_S = 0.03
"""A scene runs for this long before it is measured, and on for as long as a lane grows."""
_DRAIN_S = 2
_MAP_WORK_S, _MAP_LEAST, _MAP_MOST = 0.008, 4, 512
"""As in ``map``: the work and the least requests that are open for each core, and the most."""


class Simulation:
    def __init__(self, cores: int, costs: Costs, spread: bool = True) -> None:
        self.cores, self.costs = cores, costs
        self.clock, self.chance = Clock(), random.Random(0)
        self.cpus = Cpus(self.clock, cores)
        self.broker = Broker(self.clock, self.cpus, cores, costs, spread)
        self._ids = itertools.count(1)
        self._models: dict[tuple[Priority, int], int] = {}
        self.clock.advance(1)

    def warm(self, priority: Priority, wish: int) -> int:
        """Return a model that is warm in a lane. The pool remembers a wish, so each has its own."""
        if (priority, wish) not in self._models:
            model = self._models[priority, wish] = next(self._ids)
            self.broker.post(WarmUpWanted((0, model), model, (priority,), "core"))
            self.clock.advance(1)
        return self._models[priority, wish]

    def play(self, scene: Scene, seconds: float) -> Figures:
        clients = self._clients(scene)
        stagger_s = max(scene.period_s, scene.run_s)
        for client in clients:
            self.clock.at(self.clock.now + self.chance.random() * stagger_s, client.send)
        workers = None
        while workers != (workers := self._census()):
            self.clock.advance(_LEAD_S + stagger_s)
        figures = self.broker.figures = Figures(seconds)
        self.clock.advance(seconds)
        self.broker.figures = Figures()
        for client in clients:
            client.has_left = True
        self.clock.advance(_DRAIN_S)
        if any(client.open for client in clients):
            raise RuntimeError(f"some simulated requests were never answered, in {scene}")
        return figures

    def _census(self) -> list[bool]:
        return [process.is_warm for process in self.broker.workers.by_id.values()]

    def _clients(self, scene: Scene) -> list[_Client]:
        costs, clients = self.costs, list[_Client]()
        for _ in range(scene.clients):
            model = self.warm(Priority.LOW, scene.wish)
            job = Job(model, scene.run_s + costs.worker_s[scene.way], scene.wish)
            if scene.way == "map":
                clients.append(_Mapper(self, next(self._ids), Priority.LOW, job))
            else:
                clients.append(_Paced(self, next(self._ids), job, scene.period_s))
        if scene.urgent:
            run_s = 0 if scene.urgent == "tiny" else costs.resnet_s
            wish = costs.resnet_wish if scene.urgent == "resnet" else 1
            job = Job(self.warm(Priority.HIGH, wish), run_s + costs.worker_s["run"], wish)
            clients.append(_Urgent(self, next(self._ids), job, scene.urgent_gap_s))
        return clients


class _Client:
    """One thread, which spends half of a request's cost on sending it and half on its outcome."""

    way = "run"

    def __init__(self, simulation: Simulation, number: int, priority: Priority, job: Job) -> None:
        self._simulation, self._clock, self._broker = (
            simulation,
            simulation.clock,
            simulation.broker,
        )
        self._number, self._priority, self._job = number, priority, job
        self._cpu: int | None = None
        self.open = 0
        self.has_left = False

    def send(self) -> None:
        if not self.has_left:
            self.open += 1
            self._spend(1, self._broker.submit, self._call())

    def _call(self) -> Call:
        return Call(self._number, self._priority, self._job, self._on_packet, self.way == "map")

    def _on_packet(self, calls: list[Call]) -> None:
        self.open -= 1
        self._spend(1, self._on_result)

    def _on_result(self) -> None:
        raise NotImplementedError

    def _spend(self, requests: int, then: Callable[..., None], *arguments: object) -> None:
        seconds = requests * self._simulation.costs.client_s[self.way] / 2
        end, self._cpu = self._simulation.cpus.spend(seconds, self._cpu)
        self._clock.at(end, then, *arguments)


class _Paced(_Client):
    """Its requests fall due at random, and each waits for the one before it."""

    def __init__(self, simulation: Simulation, number: int, job: Job, period_s: float) -> None:
        super().__init__(simulation, number, Priority.LOW, job)
        self._period_s, self._due_at = period_s, 0.0

    def _on_result(self) -> None:
        self._broker.figures.low_done += 1
        gap_s = self._simulation.chance.expovariate(1) * self._period_s
        self._due_at = (self._due_at or self._clock.now) + gap_s
        self._clock.at(max(self._due_at, self._clock.now), self.send)


class _Urgent(_Client):
    def __init__(self, simulation: Simulation, number: int, job: Job, gap_s: float) -> None:
        super().__init__(simulation, number, Priority.HIGH, job)
        self._gap_s, self._sent_at = gap_s, 0.0

    def send(self) -> None:
        self._sent_at = self._clock.now
        super().send()

    def _on_result(self) -> None:
        cold_s = self._simulation.costs.cold_s if self._gap_s else 0
        self._broker.figures.latencies_s.append(self._clock.now - self._sent_at + cold_s)
        pause_s = self._simulation.chance.uniform(0.5, 1.5) * self._gap_s
        self._clock.at(self._clock.now + pause_s, self.send)


class _Mapper(_Client):
    """Tops a window up in bundles, and takes its results in order."""

    way = "map"

    def __init__(self, simulation: Simulation, number: int, priority: Priority, job: Job) -> None:
        super().__init__(simulation, number, priority, job)
        cores, per_core = simulation.cores, min(int(_MAP_WORK_S / job.each_s), MAX_BUNDLE)
        self._size = max(min(per_core * cores, _MAP_MOST), _MAP_LEAST * cores)
        self._least_room = min(self._size // 2, MAX_BUNDLE) if per_core >= _MAP_LEAST else 1
        self._window: deque[Call] = deque()
        self._answered: set[Call] = set()
        self._is_busy = False

    def send(self) -> None:
        """Do the next piece of work, if there is any."""
        self._is_busy, window, room = True, self._window, self._size - len(self._window)
        if room >= self._least_room and not self.has_left:
            calls = [self._call() for _ in range(min(room, MAX_BUNDLE))]
            window += calls
            self.open += len(calls)
            self._spend(len(calls), self._hand_over, calls)
            return
        taken = 0
        while (
            window
            and window[0] in self._answered
            and room + taken < max(self._least_room, room + 1)
        ):
            self._answered.remove(window.popleft())
            taken += 1
        self._is_busy = bool(taken)
        if taken:
            self._spend(taken, self.send)

    def _hand_over(self, calls: list[Call]) -> None:
        self._broker.submit_bundle(calls)
        self.send()

    def _on_packet(self, calls: list[Call]) -> None:
        self._answered.update(calls)
        self.open -= len(calls)
        self._broker.figures.low_done += len(calls)
        if not self._is_busy:
            self.send()
