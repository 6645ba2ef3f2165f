import contextlib
import math
import os
import time
import uuid

import pytest

from trilane import InvalidArgumentError
from trilane.runtime.config.settings import Settings
from trilane.scheduler.host import cpus as host
from trilane.scheduler.host.claims import Claims
from trilane.scheduler.host.topology import describe_cores, read_topology


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Pretends that the process may use so many CPUs, and returns a sysfs with these files."""

    def make(cpus, files=None, busy=()):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus))
        monkeypatch.setattr(os, "sched_setaffinity", lambda *_: None)
        monkeypatch.setattr(host, "busy_cpus", lambda: set(busy))
        monkeypatch.setattr(host, "cpu_quota", lambda: math.inf)
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return make


@pytest.fixture
def eight_cores(machine):
    machine(range(2, 10))


@pytest.fixture
def claims():
    """Makes the claims of one more daemon, under names that no real one sees."""
    prefix = f"trilane-test-{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(Claims(prefix)))


def each(file, values):
    return {f"devices/system/cpu/cpu{cpu}/{file}": value for cpu, value in enumerate(values)}


FREQUENCY, CAPACITY, FIRMWARE = "cpufreq/cpuinfo_max_freq", "cpu_capacity", "acpi_cppc/highest_perf"
HYBRID = {
    "devices/cpu_atom/cpus": "16-23",
    **each("topology/thread_siblings_list", [f"{n & ~1}-{n | 1}" for n in range(16)]),
}
"""Eight fast cores with two CPUs each, and eight slow ones."""


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "50000 100000"}, 0.5),
        ("0::/a", {"a/cpu.max": "max 100000"}, math.inf),
        ("0::/seen/from/the/host", {"cpu.max": "300000 100000"}, 3),
        (
            "3:cpuset:/x\n2:cpu,cpuacct:/x",
            {
                "cpu,cpuacct/x/cpu.cfs_quota_us": "200000",
                "cpu,cpuacct/x/cpu.cfs_period_us": "50000",
            },
            4,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_the_quota_is_the_tightest_above_the_process(tmp_path, membership, files, quota):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host.cpu_quota(tmp_path / "membership", tmp_path) == quota


@pytest.mark.parametrize(("quota", "count"), [(math.inf, 8), (2.9, 2), (0.5, 1), (20, 8)])
def test_the_default_keeps_within_mask_and_quota(eight_cores, claims, monkeypatch, quota, count):
    monkeypatch.setattr(host, "cpu_quota", lambda: quota)
    chosen = host.choose_cores(Settings(), claims())
    assert len(chosen) == count and set(chosen) <= set(range(2, 10))


@pytest.mark.parametrize("cpus", ["2,4-6", " 4 - 6, 2,2", (6, 5, 4, 2)])
def test_a_list_of_cpus(eight_cores, claims, cpus):
    assert host.choose_cores(Settings(cpus=cpus), claims()) == [2, 4, 5, 6]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (Settings(cores=9), "only 8"),
        (Settings(cpus="0-3"), "may use"),
        (Settings(cpus=()), "may use"),
        (Settings(cpus="5-3"), "such as 0,2-3"),
        (Settings(cpus="two"), "such as 0,2-3"),
    ],
)
def test_cores_that_are_not_there_are_refused(eight_cores, claims, settings, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        host.choose_cores(settings, claims())


@pytest.mark.parametrize(
    ("files", "speeds"),
    [
        ({}, [0, 0, 0, 0]),
        ({"devices/cpu_atom/cpus": "2-3", **each(CAPACITY, [1024] * 4)}, [1, 1, 0, 0]),
        (each(CAPACITY, [400, 400, 870, 1024]) | each(FREQUENCY, [2000] * 4), [0, 0, 1, 2]),
        (each(CAPACITY, [1024] * 4) | each(FREQUENCY, [5200, 5000, 3900, 3900]), [1, 1, 0, 0]),
        (each(FREQUENCY, [4900] * 4) | each(FIRMWARE, [236, 166, 201, 181]), [0, 0, 0, 0]),
        (each(FIRMWARE, [39, 65, 64, 39]), [0, 1, 1, 0]),
        (each(FREQUENCY, [5000, "<unknown>", 3000]), [0, 0, 0, 0]),
    ],
)
def test_cpus_are_classed_by_what_sysfs_says(machine, files, speeds):
    assert read_topology(range(4), machine(range(4), files)).speed == dict(enumerate(speeds))


def test_siblings_are_the_other_cpus_of_a_core(machine):
    siblings = read_topology([2, 5, 20], machine(range(24), HYBRID)).siblings
    assert siblings == {2: {3}, 5: {4}, 20: set()}


@pytest.mark.parametrize(
    ("count", "busy", "chosen"),
    [
        (4, [], [9, 11, 13, 15]),
        (2, [15, 12], [9, 11]),
        (9, [], [*range(1, 16, 2), 23]),
        (17, [], [1, 3, 5, 7, 9, 11, 13, *range(14, 24)]),
        (1, range(16), [23]),
    ],
)
def test_idle_whole_and_fast_cores_come_first(machine, claims, count, busy, chosen):
    sysfs = machine(range(24), HYBRID, busy)
    assert host.choose_cores(Settings(cores=count), claims(), sysfs) == chosen


def test_a_worker_gets_cpus_of_one_speed_on_different_cores(machine, claims):
    sysfs = machine([0, 1, 2, 3, 5, 16, 17], HYBRID)
    groups = host.group_cores(Settings(cores_per_worker=2), claims(), sysfs)
    assert groups == {1: [1, 2], 3: [3, 5], 16: [16, 17]}


def test_daemons_spread_even_if_they_start_together_and_reuse_what_one_leaves(machine, claims):
    sysfs = machine(range(2))
    daemons = [claims() for _ in range(4)]  # None has seen another's claim.
    taken = [host.choose_cores(Settings(cores=1), daemon, sysfs) for daemon in daemons]
    assert taken == [[1], [0], [1], [0]]
    for daemon in daemons[0], daemons[1], daemons[3]:
        daemon.close()
    assert host.choose_cores(Settings(cores=1), claims(), sysfs) == [0]


def test_named_cpus_are_claimed_too(machine, claims):
    sysfs = machine(range(2))
    host.choose_cores(Settings(cpus="1"), claims(), sysfs)
    assert host.choose_cores(Settings(cores=1), claims(), sysfs) == [0]


def test_a_cpu_whose_idle_time_stands_still_is_busy(tmp_path, monkeypatch):
    def write(idle):
        rows = [f"cpu{cpu} 1 2 3 {ticks} 5 6 7" for cpu, ticks in enumerate(idle)]
        (tmp_path / "stat").write_text("\n".join(["cpu  1 2 3 4 5 6 7", *rows, "ctxt 9"]))

    write([100, 100, 100])
    monkeypatch.setattr(time, "sleep", lambda _: write([105, 100, 101]))
    assert host.busy_cpus(str(tmp_path / "stat")) == {1, 2}


def test_cores_are_described_as_groups_of_cpus(machine):
    root = machine(range(24), HYBRID)
    speeds, siblings = describe_cores({0: [0], 1: [1], 2: [2], 16: [16]}, root)
    assert speeds == {0: 1, 1: 1, 2: 1, 16: 0}
    assert siblings == {0: {1}, 1: {0}, 2: set(), 16: set()}
    assert describe_cores({0: [0, 1], 2: [2, 16]}, root) == ({0: 1, 2: 0}, {0: set(), 2: set()})
