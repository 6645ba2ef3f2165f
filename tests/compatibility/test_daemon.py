"""The promises of each release that take a running daemon to check."""

from tests.compatibility import facts, monitoring, wire
from tests.compatibility.facts import assert_kept, assert_none, each_release
from tests.compatibility.monitoring import SETTINGS


@each_release
def test_a_recorded_conversation_gets_the_same_answers(release, serve):
    steps = wire.read(release / "wire" / "conversation.jsonl")
    assert_none(wire.replay(steps, serve(max_clients=1, **SETTINGS).address))


@each_release
def test_a_recorded_burst_gets_the_same_answers(release, serve):
    steps = wire.read(release / "wire" / "burst.jsonl")
    assert_none(wire.replay(steps, serve(cores=2, **SETTINGS).address))


@each_release
def test_stats_traces_and_metrics(release, serve):
    assert_kept(facts.read(release / "reports.txt"), monitoring.describe_reports(serve(**SETTINGS)))


@each_release
def test_stats_of_a_burst(release, serve):
    today = monitoring.describe_burst(serve(cores=2, **SETTINGS))
    assert_kept(facts.read(release / "burst_stats.txt"), today)


@each_release
def test_the_gateways_routes(release, serve):
    recorded = facts.read(release / "routes.txt")
    routes = [name for name, status in recorded.items() if status]
    assert_kept(recorded, monitoring.describe_routes(serve(**SETTINGS), routes))
