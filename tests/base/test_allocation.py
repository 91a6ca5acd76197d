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
    ("variables", "mebibytes", "cores"),
    [
        ({"MEM_PER_CPU": "1000", "STEP_TASKS_PER_NODE": "8", "TASKS_PER_NODE": "8"}, 1000, 1),
        ({"MEM_PER_CPU": "1000", "NTASKS": "8"}, 1000, 8),
        ({"MEM_PER_NODE": "8000", "TASKS_PER_NODE": "8", "STEP_TASKS_PER_NODE": "1"}, 8000, 8),
        ({"MEM_PER_NODE": "8000", "STEP_TASKS_PER_NODE": "4(x2),2", "NODEID": "1"}, 2000, 2),
        ({"MEM_PER_NODE": "8000", "STEP_TASKS_PER_NODE": "4(x2),2", "NODEID": "2"}, 4000, 4),
    ],
)
def test_the_tasks_on_a_node_share_its_grant(variables, mebibytes, cores, monkeypatch):
    for name, value in {"CPUS_ON_NODE": "8", **variables}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr(allocation, "CPU_COUNT", 64)
    monkeypatch.setattr(allocation, "_find_cgroup_limit", lambda: 2**40)
    assert (allocation.find_memory_limit(), allocation.count_cores()) == (mebibytes * 2**20, cores)
    assert oc.plan(oc.eye(3) + 1).memory < mebibytes * 2**20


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
