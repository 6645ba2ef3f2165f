"""Sessions, generators and pipelines through a reload."""

import numpy as np
import pytest

import trilane
from tests.scheduler.models.test_versions import added_by, versions
from tests.support import models, stateful_files
from tests.support.daemon import stop_being
from tests.support.models import ENDLESS, X
from tests.support.site import factory
from tests.support.waiting import reaches, until
from trilane.clients.models.registration import Registration

COUNTER = """
import numpy as np
from trilane import TensorSpec, backend

def make():
    total, following = (TensorSpec(name, [], "int64") for name in ("total", "next"))
    return backend.Function(lambda n: (n + STEP, n + STEP), [total], [following, total])
"""
STATE = {"next": "total"}
GENERATOR = "def make(): return lambda count: (AMOUNT for _ in range(int(count)))"
PIPELINE = """
from trilane import backend

def make():
    inner = backend.model("inner")
    return lambda x: inner.run(x)[0] * 10
"""
RECURSIVE = """
from trilane import TensorSpec, backend

def make():
    def call(n):
        return backend.model("m").run(n - 1)[0] if n else n + AMOUNT
    return backend.Function(call, [TensorSpec("NAME", [], "int64")], [TensorSpec("y", [], "int64")])
"""


def counter(step):
    return COUNTER.replace("STEP", str(step))


def test_a_session_stays_on_its_version_which_goes_when_it_closes(start, site):
    daemon, client = start({"max_client_models": 1}, m=counter(1))
    model = client.model("m", timeout_ms=None)
    used, unused = model.session(state=STATE), model.session(state=STATE)
    assert used.run()[0] == 1
    site.install(m=counter(10))
    client.reload()
    with model.session(state=STATE) as new:
        assert [session.run()[0] for session in (used, unused, new)] == [2, 1, 10]
    site.install(m=None)
    client.reload()
    with pytest.raises(trilane.InvalidArgumentError, match="has removed the model 'm'"):
        model.session(state=STATE).run()
    used.close()
    assert unused.run()[0] == 2 and len(versions(daemon, "m")) == 1
    unused.close()
    until(lambda: not daemon.stats()["models"])


def test_a_restart_that_reorders_the_tensors_fails_the_handles_from_before(start, site):
    daemon, client = start(m=counter(1), renamed=counter(1))
    model, renamed = (client.model(name, timeout_ms=None) for name in ("m", "renamed"))
    session, processes = model.session(state=STATE), daemon.processes()
    session.run()
    site.install(
        m=counter(1).replace("[following, total]", "[total, following]"),
        renamed=counter(1).replace('"next"', '"later"'),
    )
    daemon.kill()
    stop_being(processes)
    daemon.start()
    for run in (session.run, lambda: model.run(1), session.run):
        with pytest.raises(trilane.InvalidArgumentError, match="'total' at another position"):
            run()
    assert renamed.run(1)[0] == 2
    again = client.model("m", timeout_ms=None).session(state=STATE, initial=session.state)
    assert again.run()[0] == 2


def test_a_session_has_the_variables_of_its_version_even_before_the_client_is_told(
    start, site, monkeypatch
):
    files = [stateful_files.total(), stateful_files.total(first=5)]
    _, client = start(m=files[0])
    model, zeros = client.model("m", timeout_ms=None), np.zeros(stateful_files.SHAPE, "f")
    old = model.session()
    monkeypatch.setattr(Registration, "on_reload", lambda *_: None)
    site.install(m=files[1])
    assert client.reload()["outdated"] == []
    assert [session.run(zeros)[0][0, 0] for session in (old, model.session())] == [1, 5]


def test_a_session_shares_the_cap_of_its_model(start):
    daemon, client = start({"cores": 2}, m=models.work())
    model = client.model("m", max_cores=1, timeout_ms=None)
    blocker = daemon.start_endless(model)
    session = model.session(state={"y": "x"}, initial={"x": ENDLESS[0][:4]})
    step = session.submit([4, 4])
    until(lambda: daemon.stats()["totals"]["open"] == 2)
    assert client.model("m").run(*models.QUICK, timeout_ms=None) and not step.done()
    blocker.cancel()
    reaches(step, trilane.RequestStatus.FINISHED)


def test_a_generator_finishes_on_its_version(start, site):
    daemon, client = start(m=GENERATOR.replace("AMOUNT", "1"))
    model = client.model("m", timeout_ms=None)
    results = model.generate(500)
    assert next(results)[0] == 1
    site.install(m=GENERATOR.replace("AMOUNT", "2"))
    client.reload()
    assert len(versions(daemon, "m")) == 2
    assert [result[0] for result in model.generate(1)] == [2]
    assert [result[0] for result in results] == [1] * 499
    until(lambda: len(versions(daemon, "m")) == 1)


def test_a_pipeline_that_has_not_changed_calls_the_new_version(start, site):
    daemon, client = start(outer=PIPELINE, inner=factory(1))
    outer = client.model("outer", timeout_ms=None)
    assert added_by(outer) == 10
    for inner, x in ((models.add(2), X), (models.add(3, [2]), X[:2])):
        site.install(inner=inner)
        report = client.reload()
        assert (report["unchanged"], report["outdated"]) == (["outer"], [])
        until(lambda: len(versions(daemon, "inner")) == 1)
        assert added_by(outer, x) == 10 * (2 if x is X else 3)


def test_a_model_that_calls_itself_does_not_keep_its_old_version(start, site):
    def recursive(amount, name):
        return RECURSIVE.replace("AMOUNT", str(amount)).replace("NAME", name)

    daemon, client = start(m=recursive(0, "n"))
    for amount, name in enumerate(["n", "n", "other"]):
        site.install(m=recursive(amount, name))
        client.reload()
        until(lambda: len(versions(daemon, "m")) == 1)
        assert client.model("m").run(2, timeout_ms=None)[0] == amount
