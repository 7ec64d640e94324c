"""The cores and memory that this process may really use, in a container too."""

import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path("/")
# With this few, a core's second thread is worth having.
FEW_CPUS = 4


@dataclass(frozen=True)
class Host:
    cores: int
    total_memory: int
    free_memory: int


def read_host(root: Path = ROOT) -> Host:
    memory = psutil.virtual_memory()
    cores, total, free = _usable_cores(root), memory.total, memory.available
    for folder in _cgroups(root, "cpu"):
        quota = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:
            cores = min(cores, max(1, quota[0] // quota[1]))
    for folder in _cgroups(root, "memory"):
        if limit := _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes"):
            total = min(total, limit[0])
            free = min(free, max(0, limit[0] - _memory_held(folder)))
    return Host(cores, total, free)


def _usable_cores(root: Path) -> int:
    """Threads meet at barriers, so a slow core or a shared one would hold all the others up."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        fast = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
        return int(fast) if fast.isdecimal() else psutil.cpu_count(logical=False) or 1
    cpus = os.sched_getaffinity(0)
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    physical = {_read(root / siblings.format(cpu)) or cpu for cpu in cpus}
    return max(len(physical), min(len(cpus), FEW_CPUS))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Our group and those above it, of either version: a limit at any level holds."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


def _memory_held(folder: Path) -> int:
    """Without cached files, which the kernel drops when memory is wanted."""
    used = _numbers(folder / "memory.current") or _numbers(folder / "memory.usage_in_bytes")
    words = _read(folder / "memory.stat").split()
    stat = dict(zip(words[::2], words[1::2], strict=False))
    kinds = ("active_file", "inactive_file")
    cached = [stat.get(f"total_{kind}", stat.get(kind, "0")) for kind in kinds]
    return max(0, sum(used) - sum(map(int, cached)))


def _numbers(path: Path) -> list[int]:
    """Empty if the file is absent, or says "max" or -1 for no limit."""
    words = _read(path).split()
    return [int(word) for word in words] if all(map(str.isdecimal, words)) else []


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
