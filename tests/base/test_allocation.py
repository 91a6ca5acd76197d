import pytest

import outcore as oc
from outcore.base import allocation


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_MEM_PER_NODE": "9000", "SLURM_CPUS_PER_TASK": "1"},
        {"SLURM_MEM_PER_NODE": "0", "SLURM_MEM_PER_CPU": "4500", "SLURM_CPUS_ON_NODE": "2"},
    ],
)
def test_slurms_grant_limits_the_default_budget(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(allocation, "CPU_COUNT", 64)
    plan = oc.plan(oc.eye(30_000) + 1)
    assert plan.memory < 0.8 * 9000 * 2**20
    assert plan.threads == int([*variables.values()][-1])


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("4:memory:/a/b", "memory/a/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_an_enclosing_control_group_is_found(line, file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("12345\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "memberships").write_text(f"3:cpu:/other\n{line}\n")
    monkeypatch.setattr(allocation, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(allocation, "_CGROUPS", tmp_path)
    assert allocation._find_cgroup_limit.__wrapped__() == 12345
