import math
import os
import sys

import pytest
from support import run

from fastimagenet import cgroups, cpus


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step\n", {"job/cpu.max": "250000 100000\n", "job/step/cpu.max": "max 100000\n"}, 2.5),
        ("0::/seen/from/the/host\n", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/job\n",
            {"cpu,cpuacct/job/cpu.cfs_quota_us": "50000\n", "cpu,cpuacct/job/cpu.cfs_period_us": "100000\n"},
            0.5,
        ),
        ("1:cpu:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, expected):
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert cgroups.cpu_quota(tmp_path / "membership", tmp_path) == expected


def test_the_tightest_memory_limit_counts(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/job/step\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    assert cgroups.memory_limit(tmp_path / "membership", tmp_path) == math.inf
    (tmp_path / "job/memory.max").write_text("4096\n")
    assert cgroups.memory_limit(tmp_path / "membership", tmp_path) == 4096


@pytest.mark.parametrize(("quota", "ranks", "expected"), [(math.inf, 8, 12), (32, 8, 4), (2, 8, 1), (0.5, 1, 1)])
def test_cores_are_shared_among_local_ranks(monkeypatch, quota, ranks, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)))
    monkeypatch.setattr(cpus, "cpu_quota", lambda: quota)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert cpus.cpus_per_rank() == expected


def test_real_affinity_is_respected():
    one_core = {min(os.sched_getaffinity(0))}
    program = "from fastimagenet.cpus import available_cpus; print(available_cpus())"
    assert run(sys.executable, "-c", program, preexec_fn=lambda: os.sched_setaffinity(0, one_core)).out == "1\n"
