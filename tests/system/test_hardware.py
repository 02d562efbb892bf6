import os

import pytest

from gradmark.system.hardware import cpu_quota, memory_bytes, usable_cpus
from gradmark.workers.parent.discovery import describe_machine_and_devices
from gradmark.workers.parent.fork_server_pool import ForkServerPool


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_container_limits(project, files, expected):
    for name, text in files.items():
        project.write(name, text)
    assert cpu_quota(str(project.root)) == expected


@pytest.mark.parametrize(
    "files",
    [
        {
            "member": "0::/slurm/job_7/step_0",
            "slurm/job_7/cpu.max": "200000 100000",
            "slurm/job_7/memory.max": "1000000",
            "slurm/job_7/step_0/memory.max": "max",
            "slurm/memory.max": "9000000",
        },
        {
            "member": "5:memory:/slurm/job_7\n3:cpu,cpuacct:/slurm/job_7/step_0",
            "cpu/slurm/job_7/cpu.cfs_quota_us": "200000",
            "cpu/slurm/job_7/cpu.cfs_period_us": "100000",
            "memory/slurm/job_7/memory.limit_in_bytes": "1000000",
        },
    ],
    ids=["cgroups 2", "cgroups 1"],
)
def test_the_limits_of_a_nested_group(project, files):
    for name, text in files.items():
        project.write(name, text)
    where = str(project.root), str(project.root / "member")
    assert (cpu_quota(*where), memory_bytes(*where)) == (2, 10**6)


def test_openmps_binding_does_not_shrink_the_machine():
    def cpus(**variables):
        with ForkServerPool(1, environment=os.environ | variables) as servers:
            return describe_machine_and_devices(servers, ["cpu"])[0]["cpus"]

    assert cpus(OMP_PROC_BIND="true") == str(len(usable_cpus()))
