import pytest

from torch_cutlass_tune.build import machine

GIB = 2**30
MEMINFO = {"proc/meminfo": f"MemTotal: 999999999 kB\nMemAvailable:   {100 * 2**20} kB\n"}


@pytest.mark.parametrize(
    ("files", "free_gib"),
    [
        ({}, 100),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n"}, 100),
        (
            {
                "proc/self/cgroup": "0::/job/step\n",
                "sys/fs/cgroup/job/step/memory.max": "max\n",
                "sys/fs/cgroup/job/memory.max": f"{16 * GIB}\n",
                "sys/fs/cgroup/job/memory.current": f"{10 * GIB}\n",
                "sys/fs/cgroup/job/memory.stat": f"anon 1\ninactive_file {3 * GIB}\n",
            },
            9,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/abc\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{8 * GIB}\n",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{GIB}\n",
            },
            7,
        ),
    ],
    ids=["no cgroup", "no limit", "a batch job's limit", "cgroups 1"],
)
def test_free_memory_is_within_every_limit(files, free_gib, tmp_path):
    for name, text in (MEMINFO | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.free_memory(tmp_path) == free_gib * GIB


@pytest.mark.parametrize(("free_gib", "jobs"), [(0, 1), (13, 3), (1000, 16)])
def test_jobs_fit_both_memory_and_cores(free_gib, jobs, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 16)
    monkeypatch.setattr(machine, "free_memory", lambda: free_gib * GIB)
    assert machine.parallel_jobs.__wrapped__(4 * GIB) == jobs
