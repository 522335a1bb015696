import pytest

from launcher.host import cpu
from launcher.host.cgroup import Cgroups

V2 = {
    "proc/self/cgroup": "0::/pod/box\n",
    "sys/fs/cgroup/pod/memory.max": "2000\n",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000\n",
    "sys/fs/cgroup/pod/box/memory.max": "max\n",
    "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/box/memory.current": "1500\n",
    "sys/fs/cgroup/pod/box/memory.stat": "anon 900\ninactive_file 400\n",
    "sys/fs/cgroup/pod/box/memory.peak": "1999\n",
    "sys/fs/cgroup/pod/box/memory.events": "low 0\noom 7\noom_kill 3\n",
}
V1_IN_A_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "2000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "1500\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 7\ntotal_inactive_file 400\n",
    "sys/fs/cgroup/memory/memory.max_usage_in_bytes": "1999\n",
    "sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "150000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


def cgroups(root, files):
    for name, content in {"proc/vmstat": "pgfault 1\noom_kill 99\n", **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    return Cgroups(root)


@pytest.mark.parametrize("files", [V2, V1_IN_A_CONTAINER])
def test_limits_and_counters(tmp_path, files):
    found = cgroups(tmp_path, files)
    assert (found.cpu_quota(), found.memory_limit(), found.memory_peak(), found.oom_kills()) == (1.5, 2000, 1999, 3)
    assert found.memory_used() == 1100
    assert cpu.usable_cores(found) == 1


def test_without_cgroups_the_kernels_counter_serves(tmp_path):
    found = cgroups(tmp_path, {})
    assert (found.cpu_quota(), found.memory_limit(), found.memory_peak(), found.oom_kills()) == (None, None, None, 99)
