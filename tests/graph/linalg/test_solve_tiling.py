"""The plans of triangular solves."""

import outcore as oc


def test_a_modest_budget_still_solves_many_small_systems_in_each_task():
    matrices = oc.eye(100) * oc.eye(4000, 1)[..., None] + 1
    solution = oc.solve_triangular(matrices, matrices[..., :50])
    assert oc.plan(solution, memory="32MiB", threads=2).tasks < 1000
