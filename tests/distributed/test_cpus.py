import math
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from support import run

from fastimagenet.data.loader.prefetch import default_workers, make_renderer
from fastimagenet.distributed import gpus as numa
from fastimagenet.distributed import ranks
from fastimagenet.utils import limits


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
    assert limits.cpu_quota(tmp_path / "membership", tmp_path) == expected


def test_the_tightest_memory_limit_counts(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/job/step\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    assert limits.memory_limit(tmp_path / "membership", tmp_path) == math.inf
    (tmp_path / "job/memory.max").write_text("4096\n")
    assert limits.memory_limit(tmp_path / "membership", tmp_path) == 4096


@pytest.mark.parametrize(("quota", "local_ranks", "expected"), [(math.inf, 8, 12), (32, 8, 4), (2, 8, 1), (0.5, 1, 1)])
def test_cores_are_shared_among_local_ranks(monkeypatch, quota, local_ranks, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)))
    monkeypatch.setattr(limits, "cpu_quota", lambda: quota)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_ranks))
    assert ranks.cpus_per_rank() == expected


def test_real_affinity_is_respected():
    one_core = {min(os.sched_getaffinity(0))}
    program = "from fastimagenet.utils.limits import available_cpus; print(available_cpus())"
    assert run(sys.executable, "-c", program, preexec_fn=lambda: os.sched_setaffinity(0, one_core)).out == "1\n"


@pytest.mark.parametrize(("share", "on_cpu", "on_gpu"), [(12, 12, 11), (2, 2, 1), (1, 1, 1)])
def test_a_gpu_leaves_its_launching_thread_a_core(monkeypatch, device, share, on_cpu, on_gpu):
    monkeypatch.setattr(ranks, "available_cpus", lambda: share)
    assert (default_workers("cpu"), default_workers(torch.device("cuda", 3))) == (on_cpu, on_gpu)
    assert make_renderer("cpu", device, None, []).workers == default_workers(device)


def pretend_gpus(patch, folder, core_lists):
    """GPU N is beside `core_lists[N]`, in the kernel's notation, or has no entry if that is None."""
    for index, cores in enumerate(core_lists):
        if cores is not None:
            (folder / f"0001:{0xA8 + index:x}:00.0").mkdir()
            (folder / f"0001:{0xA8 + index:x}:00.0/local_cpulist").write_text(cores + "\n")
    patch(numa, "PCI_DEVICES", folder)
    patch(
        torch.cuda,
        "get_device_properties",
        lambda index: SimpleNamespace(pci_domain_id=1, pci_bus_id=0xA8 + index, pci_device_id=0),
    )


FIRST, SECOND, MACHINE = "0-23,48-71", "24-47,72-95", set(range(96))
ON_FIRST = {*range(24), *range(48, 72)}
MACHINES = {
    "four GPUs a socket": ([FIRST] * 4 + [SECOND] * 4, MACHINE, math.inf, 5, MACHINE - ON_FIRST),
    "eight GPUs on one socket": ([FIRST] * 8, MACHINE, math.inf, 0, MACHINE),
    "one GPU and two sockets": ([FIRST], MACHINE, math.inf, 0, MACHINE),
    "one GPU and a quota that fits its socket": ([FIRST], MACHINE, 16, 0, ON_FIRST),
    "on the crowded socket": ([FIRST] * 3 + [SECOND], MACHINE, math.inf, 0, MACHINE),
    "on the roomy socket": ([FIRST] * 3 + [SECOND], MACHINE, math.inf, 3, MACHINE - ON_FIRST),
    "given some of each socket": ([FIRST, SECOND], set(range(16, 32)), math.inf, 1, set(range(24, 32))),
    "given little of its socket": ([FIRST, SECOND], set(range(10, 26)), math.inf, 1, set(range(10, 26))),
    "given none of its socket": ([SECOND], set(range(8)), math.inf, 0, set(range(8))),
    "single cores": (["0,2", "1,3"], set(range(4)), math.inf, 1, {1, 3}),
    "one node": (["0-95"] * 2, MACHINE, math.inf, 0, MACHINE),
    "no entry": ([None] * 2, MACHINE, math.inf, 0, MACHINE),
    "an empty entry": ([""] * 2, MACHINE, math.inf, 0, MACHINE),
}


@pytest.mark.parametrize(("gpus", "given", "quota", "rank", "expected"), MACHINES.values(), ids=MACHINES)
def test_a_rank_is_bound_only_where_it_keeps_its_share(monkeypatch, tmp_path, gpus, given, quota, rank, expected):
    affinity = [given]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: affinity[-1])
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cores: affinity.append(cores))
    monkeypatch.setattr(limits, "_given_before", {})
    monkeypatch.setattr(limits, "cpu_quota", lambda: quota)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(len(gpus)))
    pretend_gpus(monkeypatch.setattr, tmp_path, gpus)
    before = limits.available_cpus(), ranks.cpus_per_rank()
    for _ in range(2):
        numa.bind_to_gpu_node(torch.device("cuda", rank))
        assert affinity[-1] == expected
        assert (limits.job_affinity(), limits.available_cpus(), ranks.cpus_per_rank()) == (given, *before)


BIND_FOR_REAL = """
import os, pathlib, sys, threading, torch
from fastimagenet.utils import limits
from fastimagenet.distributed.gpus import bind_to_gpu_node
from distributed.test_cpus import pretend_gpus
pretend_gpus(setattr, pathlib.Path(sys.argv[1]), sys.argv[2:])
threading.Thread(target=threading.Event().wait, daemon=True).start()
bind_to_gpu_node(torch.device("cuda", 1))
threading.Thread(target=threading.Event().wait, daemon=True).start()
print(*{core for thread in os.listdir("/proc/self/task") for core in os.sched_getaffinity(int(thread))})
print(*sorted(limits.job_affinity()))
"""


@pytest.mark.lengthy
def test_every_thread_is_really_bound(tmp_path):
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        pytest.skip("needs two cores")
    options = {"env": os.environ | {"LOCAL_WORLD_SIZE": "2"}, "preexec_fn": lambda: os.sched_setaffinity(0, cores)}
    outcome = run(sys.executable, "-c", BIND_FOR_REAL, tmp_path, *cores, **options)
    assert outcome.ok().out == f"{cores[1]}\n{cores[0]} {cores[1]}\n"


def test_a_lone_rank_on_the_real_machine_keeps_its_share(device):
    given, share = os.sched_getaffinity(0), ranks.cpus_per_rank()
    try:
        numa.bind_to_gpu_node(torch.device(device, 0))
        assert len(os.sched_getaffinity(0)) >= ranks.cpus_per_rank() == share
    finally:
        limits.bind_threads(frozenset(given))
