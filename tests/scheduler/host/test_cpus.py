import math
import os

import pytest

from trilane import InvalidArgumentError
from trilane.runtime.config.settings import Settings
from trilane.scheduler.host import cpus as host


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(2, 10)))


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
def test_the_default_keeps_within_mask_and_quota(eight_cores, monkeypatch, quota, count):
    monkeypatch.setattr(host, "cpu_quota", lambda: quota)
    chosen = host.choose_cores(Settings())
    assert len(chosen) == count and set(chosen) <= set(range(2, 10))


@pytest.mark.parametrize("cpus", ["2,4-6", " 4 - 6, 2,2", (6, 5, 4, 2)])
def test_a_list_of_cpus(eight_cores, cpus):
    assert host.choose_cores(Settings(cpus=cpus)) == [2, 4, 5, 6]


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
def test_cores_that_are_not_there_are_refused(eight_cores, settings, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        host.choose_cores(settings)
