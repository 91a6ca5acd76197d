"""Gradients through stored tensors, and past functions that capture tensors."""

import collections
import copy
import functools
import gc
import pickle
import sys
import types
import weakref

import dask.array as da
import numpy as np
import pytest

import outcore as oc
from outcore.scheduling.identity.identify import identify

pytestmark = pytest.mark.filterwarnings("error::outcore.OutcoreWarning")


def slope(y, x):
    return oc.grad(y, [x])[0].compute()


@pytest.mark.parametrize("name", [None, "a.zarr", "a.npy"])
def test_a_gradient_flows_through_a_stored_tensor(name, tmp_path):
    t = oc.asarray(3.0)
    square = t * t
    stored = oc.save(square, tmp_path / name) if name else square.persist()
    y = stored * stored + t
    assert oc.compute(*oc.grad(y, [t, square, stored])) == (109, 18, 18)
    assert slope(oc.grad(y, [t])[0], t) == 108


def test_the_backward_pass_reads_the_stored_factor():
    t, a = oc.asarray(2.0), np.eye(600) + 1
    factor = oc.cholesky(t * a).persist()
    (stored,), (cheap,) = (oc.grad(oc.logdet(f), [t]) for f in (factor, oc.cholesky(t * a)))
    plan = oc.plan(stored)
    assert "cholesky" not in [stage.name for stage in plan.stages]
    assert plan.flops < oc.plan(cheap).flops
    assert stored.item() == pytest.approx(300)


def test_a_stored_tensor_is_to_a_job_what_an_opened_one_is(tmp_path):
    saved = oc.save(oc.eye(2) + 1, tmp_path / "a.zarr")
    opened = oc.open(tmp_path / "a.zarr")
    assert identify([(2 * saved)._node], None) == identify([(2 * opened)._node], None)


def test_a_loop_keeps_one_step_in_scratch_and_says_so_when_asked_for_more(tmp_path):
    a, x = oc.asarray(np.eye(2)), np.ones(2)
    for _ in range(4):
        x = (a @ x).persist(scratch=tmp_path)
    assert len(list(tmp_path.glob("outcore-scratch-*"))) == 1
    with pytest.raises(oc.OutcoreError, match="no longer in use"):
        oc.grad(x.sum() + a.sum(), [a])


def test_a_loop_whose_steps_are_kept_has_its_whole_gradient():
    t = oc.asarray(2.0)
    steps = [t]
    for _ in range(3):
        steps.append((steps[-1] * t).persist())
    assert slope(steps[-1], t) == 32


def test_descent_needs_no_earlier_step():
    w = oc.asarray(8.0)
    for _ in range(3):
        w = (w - oc.grad(w * w / 4, [w])[0]).persist()
    assert w.item() == 1


def test_a_dropped_operand_matters_only_if_its_value_has_gone_and_is_needed(tmp_path):
    t, three = oc.asarray(2.0), oc.asarray(1.0) + 2
    assert slope((t + three.persist()).persist(), t) == 1
    saved = (t * oc.save(three, tmp_path / "a.zarr")).persist()
    assert slope(saved, t) == 3
    persisted = (t * three.persist()).persist()
    with pytest.raises(oc.OutcoreError, match="no longer in use"):
        oc.grad(persisted, [t])


def test_an_origin_that_nobody_can_name_holds_no_array():
    array = np.ones(3)
    stored, alive = (oc.asarray(array) + 1).persist(), weakref.ref(array)
    del array
    gc.collect()
    assert alive() is None
    assert stored.sum().item() == 6


@pytest.mark.parametrize("name", ["a.zarr", "a.npy"])
def test_saving_over_the_input_is_an_error(name, tmp_path):
    oc.save(np.arange(3.0), tmp_path / name)
    x = oc.open(tmp_path / name)
    y = oc.save(x * x, tmp_path / name, overwrite=True)
    with pytest.raises(oc.InputChangedError, match="saved over"):
        oc.grad(y, [x])


def test_a_gradient_reaches_the_tensors_in_a_list():
    t = oc.asarray(np.float32(3))
    listed = oc.asarray([[t, 1.0], (2, t * t)])
    assert slope((listed @ [t, 1]).sum(), t) == 14
    np.testing.assert_array_equal(listed.compute(), [[3.0, 1], [2, 9]], strict=True)
    with pytest.raises(oc.OutcoreError, match="make them alike"):
        oc.asarray([t, [t]])


def test_a_list_of_large_tensors_stays_lazy():
    eye = oc.eye(10**5)
    assert oc.asarray([eye, 2 * eye])[:, 7, 7].compute().tolist() == [1, 2]


class Model:
    def __init__(self, scale, other):
        self.scale, self.other = scale, other

    @property
    def doubled(self):
        return 2 * self.scale

    def __call__(self, v):
        return v * float(self.doubled)


Pair = collections.namedtuple("Pair", "first second")
CAPTURES = {
    "closure": lambda t, other: lambda v: v * t,
    "derived": lambda t, other: lambda v, u=np.exp(t): v * u.item(),  # noqa: B008
    "global": lambda t, other: types.FunctionType((lambda v: v * Model).__code__, {"Model": t}),
    "partial": lambda t, other: functools.partial(lambda v, k: v * float(k), k=t),
    "dict": lambda t, other: lambda v, p={"t": t, "u": other}: v * float(p["t"]),
    "named tuple": lambda t, other: lambda v, p=Pair(t, other): v * float(p.first),  # noqa: B008
    "object": Model,
    "vectorized": lambda t, other: np.vectorize(lambda v: v * float(t)),
    "static": lambda t, other: type("A", (), {"__call__": staticmethod(lambda v: v * float(t))})(),
}


@pytest.mark.parametrize("name", CAPTURES)
def test_a_captured_tensor_is_an_error_and_its_neighbours_are_not(name):
    t, other = oc.asarray(3.0), oc.asarray(5.0)
    mapped = oc.map_blocks(CAPTURES[name](t, other), np.ones(1), dtype=float)
    with pytest.raises(oc.OutcoreError, match="map_blocks uses a tensor"):
        oc.grad(mapped + t, [t])
    assert slope(mapped * other, other) == mapped.item()


def test_a_tensor_is_found_in_a_module_that_the_function_imports(monkeypatch):
    module = types.ModuleType("settings")
    module.scale = oc.asarray(3.0)
    monkeypatch.setitem(sys.modules, "settings", module)

    def scaled(v):
        from settings import scale

        return v * float(scale)

    with pytest.raises(oc.OutcoreError, match="map_blocks uses a tensor"):
        oc.grad(oc.map_blocks(scaled, [1.0], dtype=float) + module.scale, [module.scale])


def test_only_the_members_of_a_library_that_a_function_names_are_searched(monkeypatch):
    t = oc.asarray(3.0)
    monkeypatch.setattr(np, "planted", t, raising=False)
    assert slope(oc.map_blocks(lambda v: np.abs(v), [2.0], dtype=float) * t, t) == 2
    with pytest.raises(oc.OutcoreError, match="map_blocks uses a tensor"):
        oc.grad(oc.map_blocks(lambda v: v * float(np.planted), [2.0], dtype=float) * t, [t])


def test_a_function_that_goes_through_a_dict_uses_all_of_it():
    t, p = oc.asarray(3.0), {"a": 1.0}
    p["b"] = t
    mapped = oc.map_blocks(lambda v: v * p["a"] * float(sum(p.values())), [2.0], dtype=float)
    with pytest.raises(oc.OutcoreError, match="map_blocks uses a tensor"):
        oc.grad(mapped * t, [t])


def test_a_captured_tensor_is_found_behind_a_stored_one():
    t = oc.asarray(3.0)
    stored = oc.pairwise(lambda a, b: t * (a[:, None] * b), np.ones(1)).persist()
    with pytest.raises(oc.OutcoreError, match="pairwise uses a tensor"):
        oc.grad(stored + t, [t])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies(duplicate):
    t = total = oc.asarray(0.0)
    for _ in range(1000):
        total = total + 1
    new_total, new_t = duplicate([total, t])
    assert (new_total.item(), slope(new_total, new_t)) == (1000, 1)

    other, stored = oc.asarray(2.0), (t + 3).persist()
    y, new_t, new_other = duplicate([stored * other + t, t, other])
    assert slope(y, new_other) == 3
    with pytest.raises(oc.OutcoreError, match="only a copy"):
        oc.grad(y, [new_t])


@pytest.mark.parametrize("export", [oc.Tensor.to_dask, da.from_array])
@pytest.mark.filterwarnings("ignore:Passing an object to dask")
def test_a_gradient_through_dask_is_refused(export):
    x, other = oc.asarray([1.0, 2.0]), oc.asarray([3.0, 4.0])
    square = x * x
    y = oc.asarray(export(square) + 1) * x * other
    with pytest.raises(oc.OutcoreError, match="through a Dask array"):
        oc.grad(y, [x])
    assert oc.grad(y, [other])[0].compute().tolist() == [2, 10]
    assert oc.grad((square + 1) * x, [x])[0].compute().tolist() == [4, 13]
    assert oc.grad(oc.asarray(square.compute()) * x, [x])[0].compute().tolist() == [1, 4]


def test_an_array_that_changed_after_persist_is_refused():
    array = np.array([1.0, 2.0])
    x = oc.asarray(array)
    square = (x * x).persist()
    (earlier,) = oc.grad(square * square, [x])
    assert earlier.compute().tolist() == [4, 32]
    assert oc.grad(earlier, [x])[0].compute().tolist() == [12, 48]
    array += 1
    for gradient in (earlier, *oc.grad(square * square, [x])):
        with pytest.raises(oc.InputChangedError, match="has changed since persist"):
            gradient.compute()


@pytest.mark.parametrize("kind", [np.array, float])
def test_a_value_that_a_function_uses_must_not_change_either(kind):
    scale, x = kind(2.0), oc.asarray([1.0, 2.0])
    k = oc.pairwise(lambda a, b: scale * a[:, None] * b, x).persist()
    (gradient,) = oc.grad(k.sum(), [x])
    assert gradient.compute().tolist() == [12, 12]
    scale += 1
    with pytest.raises(oc.InputChangedError, match="the function given to pairwise uses"):
        gradient.compute()
