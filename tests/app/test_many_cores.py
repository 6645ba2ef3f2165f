"""The simulation of large machines, which has to keep in step with the dispatcher."""

import pytest

from benchmarks.many_cores.scenes import Costs, Scene
from benchmarks.many_cores.simulation import Simulation
from trilane import Priority

EACH = {"run": 1e-4, "map": 5e-5}
COSTS = Costs(EACH, EACH, 1e-5, resnet_s=0.02, resnet_gain=1.8, resnet_wish=4, packet_s=2e-5)


def workers_of(simulation):
    return list(simulation.broker.workers.by_id.values())


@pytest.mark.parametrize("way", ["run", "map"])
@pytest.mark.parametrize("spread", [True, False])
def test_urgent_requests_get_through_a_load_and_have_helpers_only_if_spread(way, spread):
    simulation = Simulation(8, COSTS, spread)
    figures = simulation.play(Scene(clients=4, way=way, urgent="resnet"), 0.3)
    assert figures.low_done and figures.latencies_s
    assert max(worker.helper_threads for worker in workers_of(simulation)) == (3 if spread else 0)


def test_an_idle_machine_has_as_many_workers_whatever_its_size():
    small, large = Simulation(8, COSTS), Simulation(32, COSTS)
    for simulation in (small, large):
        simulation.warm(Priority.LOW, wish=1)
    assert len(workers_of(large)) == len(workers_of(small))
    large.play(Scene(0.05, clients=64), 0.05)
    assert len(workers_of(large)) > 32
    large.clock.advance(120)
    assert len(workers_of(large)) == len(workers_of(small))
