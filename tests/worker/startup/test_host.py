import sys
from types import SimpleNamespace

import pytest

from steady_worker.startup.host import Host, read_host

GIB = 1 << 30
V2 = "0::/pods/ours\n"
V1 = "5:memory:/docker/ours\n3:cpu,cpuacct:/docker/ours\n1:name=systemd:/docker/ours\n"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's files")


@pytest.fixture
def host_with(tmp_path, monkeypatch):
    """A machine of 32 CPUs and 64 GiB, of which 48 are free."""
    memory = SimpleNamespace(total=64 * GIB, available=48 * GIB)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)

    def read(groups="", files=None, cpus=32, others=None):
        monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(cpus)))
        limits = {f"sys/fs/cgroup/{name}": text for name, text in (files or {}).items()}
        for name, text in {"proc/self/cgroup": groups, **limits, **(others or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n" if text and name in limits else text)
        return read_host(tmp_path)

    return read


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("", {}),
        (V2, {"pods/ours/cpu.max": "max 100000", "pods/ours/memory.max": "max"}),
        (
            V1,
            {
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 9223372036854771712,
            },
        ),
    ],
)
def test_with_no_limit_it_is_the_machine(host_with, groups, files):
    assert host_with(groups, files) == Host(32, 64 * GIB, 48 * GIB)


def test_version_2_limits_hold_at_any_level_and_cached_files_count_as_free(host_with):
    files = {
        "pods/cpu.max": "350000 100000",
        "pods/ours/cpu.max": "800000 100000",
        "pods/ours/memory.max": 8 * GIB,
        "pods/ours/memory.current": 5 * GIB,
        "pods/ours/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {3 * GIB}",
    }
    assert host_with(V2, files) == Host(3, 8 * GIB, 7 * GIB)


def test_version_1_in_a_container_that_sees_its_group_as_the_root(host_with):
    files = {
        "cpu/cpu.cfs_quota_us": 50000,
        "cpu/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 4 * GIB,
        "memory/memory.usage_in_bytes": 3 * GIB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}",
    }
    assert host_with(V1, files) == Host(1, 4 * GIB, 3 * GIB)


@pytest.mark.parametrize(("cpus", "cores"), [(2, 2), (4, 4), (32, 16)])
def test_second_threads_count_only_on_a_small_machine(host_with, cpus, cores):
    name = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    siblings = {name.format(cpu): f"{cpu & ~1}-{cpu | 1}" for cpu in range(cpus)}
    assert host_with(cpus=cpus, others=siblings).cores == cores
