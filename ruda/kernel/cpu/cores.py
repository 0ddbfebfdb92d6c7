"""How many cores this process may use. A container or a batch job may get fewer than it sees."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([count or 1, *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    """The CPU quota, in whole cores, of each control group around this process that has one."""
    for folder in _control_groups(root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
            with contextlib.suppress(OSError, ValueError):  # no such file, or the word "max"
                quota, period = map(int, " ".join((folder / x).read_text() for x in files).split())
                if quota > 0 and period > 0:
                    yield -(-quota // period)


def _control_groups(root: Path) -> Iterator[Path]:
    """Their folders. In a container some are missing, since the mount begins at its own group."""
    mount = root / "sys/fs/cgroup"
    yield mount
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
                for name in {controllers, "cpu"} if controllers else {""}:
                    yield from (mount / name / group for group in (own, *own.parents))
