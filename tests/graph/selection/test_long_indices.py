"""Index vectors that are long beside the budget."""

import re
import tracemalloc

import numpy as np
import pytest

import outcore as oc
from helpers import keep_quick
from outcore.graph.selection import dense, op, vectors
from strict_runs import send_stages, shuffle_tasks

COUNT = 300_000
KEYS = {
    "permutation": lambda rng: rng.permutation(COUNT),
    "negative": lambda rng: rng.integers(-COUNT, COUNT, COUNT - 7),
    "ties": lambda rng: rng.integers(0, COUNT, COUNT) * (rng.random(COUNT) < 0.6),
    "mask": lambda rng: rng.random(COUNT) < 0.9,
}


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    for module in (op, vectors):
        monkeypatch.setattr(module, "CHUNK_LENGTH", 5000)


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    np.save(path := tmp_path_factory.mktemp("values") / "v.npy", np.arange(COUNT, dtype=float))
    return oc.open(path)


@pytest.mark.parametrize("name", keep_quick(KEYS, ["ties", "mask"]))
def test_indexing_and_saving_stay_within_the_budget(name, values, tmp_path):
    key, options = KEYS[name](np.random.default_rng(0)), {"memory": "5MiB", "threads": 2}
    oc.save(values[[2, 0]], tmp_path / "warm.zarr")
    tracemalloc.start()
    try:
        saved = oc.save(values[key], tmp_path / "out.zarr", **options)
        assert tracemalloc.get_traced_memory()[1] <= 5 * 2**20
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(saved.compute(), np.arange(COUNT)[key])
    plan = oc.plan(values[key], **options)
    assert ("reorder" in [stage.name for stage in plan.stages]) == (name != "mask")
    assert plan.driver_memory >= 4 * saved.size


@pytest.mark.integration
def test_workers_exchange_a_shuffle(values, client, monkeypatch):
    monkeypatch.setattr(op, "view_dense", lambda *_: None)
    key = KEYS["ties"](np.random.default_rng(1))
    assert "reorder" in repr(oc.plan(values[key], client=client, max_tile=20_000))
    np.testing.assert_array_equal(values[key].compute(client=client, max_tile=20_000), key)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("heavy", [0, 0.7])
def test_a_shuffle_along_any_axis_is_exchanged_in_strips(axis, heavy, monkeypatch):
    monkeypatch.setattr(op, "view_dense", lambda *_: None)
    monkeypatch.setattr(dense, "_READ_BYTES", 0)  # Pieces this small would not be worth it.
    rng = np.random.default_rng(axis)
    array = np.moveaxis(rng.random((700, 45, 2)), 0, axis).copy()
    key = np.where(rng.random(900) < heavy, 350, rng.integers(0, 700, 900))
    stored = oc.asarray(array).persist(max_tile=350)
    tensor, options = np.take(stored, key, axis), {"max_tile": 40, "threads": 2}
    assert "reorder" in [stage.name for stage in oc.plan(tensor, **options).stages]
    with shuffle_tasks(0), send_stages():
        np.testing.assert_array_equal(tensor.compute(**options), array.take(key, axis))


def test_a_shuffle_resumes_at_the_tile(values, tmp_path, on_task):
    key, made = KEYS["permutation"](np.random.default_rng(0)), []

    def crash_once(run, stage, coords):
        if stage.name == "reorder" and None not in made:
            made.append(None)
            raise KeyboardInterrupt
        made.extend((stage.name, coord) for coord in coords)
        return run()

    on_task(crash_once)
    with pytest.raises(KeyboardInterrupt):
        oc.save(values[key], tmp_path / "out", memory="5MiB", threads=1)
    saved = oc.save(values[key], tmp_path / "out", memory="5MiB", threads=1)
    assert len(made) == len(set(made))
    np.testing.assert_array_equal(saved.compute(), key)


@pytest.mark.parametrize("step", [1, 2, -1, 200_000])
def test_a_step_between_two_chunks_is_seen(step, values):
    key = np.arange(20_000)
    key[5000:] += step - 1
    np.testing.assert_array_equal(values[key].compute(), key)


def test_indices_that_do_not_fit_are_refused_with_a_budget_that_does(values):
    tensor = values[KEYS["mask"](np.random.default_rng(0))].sum()
    with pytest.raises(oc.BudgetError, match="take does not fit") as refusal:
        tensor.compute(memory="1MiB")
    assert tensor.compute(memory=re.search(r"at least (\d+MiB)", str(refusal.value))[1]) > 0
