"""The number of cores, under the quotas of control groups."""

import pytest

from ruda.kernel.cpu.cores import usable_cores

# The process's groups, the files under their mount, and how many of 64 cores it may use.
QUOTAS = {
    "none": ("0::/", {"cpu.max": "max 100000"}, 64),
    "container": ("0::/", {"cpu.max": "250000 100000"}, 3),
    "nested": ("0::/a/b/c", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "500000 100000"}, 2),
    "another's": ("0::/a", {"b/cpu.max": "200000 100000"}, 64),
    "version 1": (
        "5:cpuset:/x\n4:cpu,cpuacct:/job\n0::/",
        {
            "cpu,cpuacct/job/cpu.cfs_quota_us": "50000",
            "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
        },
        1,
    ),
    "version 1 in a container": (
        "4:cpuacct,cpu:/docker/abc",
        {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"},
        4,
    ),
    "version 1 without": (
        "4:cpu:/",
        {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
        64,
    ),
    "unreadable": ("nonsense", {"cpu.max": ""}, 64),
}


@pytest.mark.parametrize("name", QUOTAS)
def test_cpu_quotas_are_seen(monkeypatch, tmp_path, name):
    groups, files, expected = QUOTAS[name]
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    files = {f"sys/fs/cgroup/{path}": text for path, text in files.items()}
    for path, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert usable_cores(tmp_path) == expected
