"""`oc.topk` against a stable sort."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse as sp
from partial_runs import split_every_tile

import outcore as oc


def by_sorting(x, k, axis, largest):
    # Ranks stand for the values, since negating would overflow integers and leave NaN last.
    wide = x.astype("float32") if x.dtype.kind == "V" else x
    ranks = np.unique(wide, return_inverse=True)[1].reshape(x.shape)
    indices = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def check(x, k, axis, largest, given=None, **options):
    found = oc.compute(*oc.topk(x if given is None else given, k, axis, largest), **options)
    for ours, theirs in zip(found, by_sorting(x, k, axis, largest), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert ours.tobytes() == theirs.tobytes()


def draw_awkward(rng, shape):
    """Many ties, and lines of which nearly all is NaN or infinite."""
    odd = rng.choice([np.nan, np.inf, -np.inf, -0.0], shape)
    odd = odd if rng.random() < 0.5 else odd.flat[0]
    return np.where(rng.random(shape) < rng.choice([0, 0.1, 0.98]), odd, rng.integers(-9, 9, shape))


@pytest.mark.parametrize("seed", range(24))
@split_every_tile()
def test_any_axis_order_in_memory_and_tiling(seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([300, *rng.choice([1, 5, 33], seed % 3)])
    x = draw_awkward(rng, tuple(shape)).transpose(rng.permutation(len(shape)))
    axis = int(rng.integers(-x.ndim, x.ndim))
    k = min(x.shape[axis], int(rng.choice([1, 4, 150, 300])))
    check(x, k, axis, bool(seed % 2), max_tile=[None, 200, 24][rng.integers(3)])


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", ["bool", "int64", "uint64", "float16", ml_dtypes.bfloat16])
def test_extremes_of_each_dtype_stay_exact(dtype, largest):
    values = [0, 1, 1]
    if np.dtype(dtype).kind in "iu":
        values = [np.iinfo(dtype).min, np.iinfo(dtype).max - 1, np.iinfo(dtype).max]
    x = np.random.default_rng(0).choice(np.array(values, dtype), (3, 200))
    check(x, 150, 1, largest, max_tile=64)


@pytest.mark.parametrize("seed", range(12))
@split_every_tile()
def test_the_zeros_of_a_sparse_matrix_count(seed):
    rng = np.random.default_rng(seed)
    x = np.where(rng.random((70, 90)) < [0.003, 0.1, 0.9][seed % 3], draw_awkward(rng, (70, 90)), 0)
    x, axis, options = x + 0.0, int(rng.integers(2)), {"max_tile": [None, 16][rng.integers(2)]}
    given = oc.asarray(sp.csr_array(x.T)).T if rng.random() < 0.5 else oc.asarray(sp.csr_array(x))
    check(x, int(rng.choice([1, 6, 70])), axis, bool(seed % 2), given.persist(**options), **options)
    check(x, 5, axis, bool(seed % 2), given, **options)


def test_a_sparse_matrix_costs_its_entries():
    rows, size = np.arange(2000), 10**8
    x = sp.csr_array((rows - 1000.5, (rows, rows * 50_000 + 1)), (2000, size))
    indices = oc.topk(x, 2)[1].compute()
    assert indices[5].tolist() == [0, 1]
    assert indices[1500].tolist() == [75_000_001, 0]


@pytest.mark.parametrize(("shape", "k"), [((2_000_000,), 5000), ((12_000, 300), 3000)])
def test_a_long_axis_is_read_once_in_a_small_budget(tmp_path, shape, k):
    x = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape).astype("float64")
    np.save(tmp_path / "x.npy", x)
    values, indices = oc.topk(oc.open(tmp_path / "x.npy"), k, 0)
    options = {"memory": "16MiB", "threads": 1}
    plan = oc.plan(values, indices, **options)
    assert sum(stage.bytes_read for stage in plan.stages if "topk" in stage.name) <= 1.1 * x.nbytes
    found = oc.compute(values[-1], indices[-1], **options)
    np.testing.assert_array_equal(found[0], np.sort(x, 0)[-k])
    np.testing.assert_array_equal(np.take_along_axis(x, found[1][None], 0)[0], found[0])


@pytest.mark.parametrize(("convert", "axis"), [(np.asarray, 0), (np.asarray, 1), (sp.csr_array, 1)])
def test_the_gradient_reaches_the_chosen_elements(convert, axis):
    rng = np.random.default_rng(0)
    x, expected = rng.integers(-3, 4, (20, 30)).astype("float32"), np.zeros((20, 30), "float32")
    values, indices = oc.topk(tensor := oc.asarray(convert(x)), 4, axis)
    weights = rng.random(values.shape, "float32")
    (gradient,) = oc.grad((values * weights + indices).sum(), [tensor])
    np.put_along_axis(expected, by_sorting(x, 4, axis, True)[1], weights, axis)
    np.testing.assert_array_equal(gradient.compute(max_tile=7), expected, strict=True)


def test_empty_results():
    check(np.ones((3, 4)), 0, 1, True)
    assert oc.topk(np.ones((0, 4)), 2)[1].compute().shape == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((3, 4)), 4, 0), "k is 4, and axis 0 of shape"),
        ((np.ones(3), -1), "k is -1"),
        ((np.ones(3), 1.5), "k is 1.5"),
        ((np.ones(3), 1, None), "axis is None"),
        ((np.ones(3), 1, 1), "axis 1 is out of bounds"),
        ((2.0, 1), "out of bounds"),
        ((np.ones(3), 1, 0, "no"), "largest is 'no'"),
        ((np.ones(3, complex), 1), "complex128"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(oc.OutcoreError, match=f"topk: .*{message}"):
        oc.topk(*arguments)


def test_a_k_that_fits_no_task_is_refused():
    with pytest.raises(oc.BudgetError, match="topk"):
        oc.plan(oc.topk(oc.eye(10**8)[0], 10**7)[0], memory="64MiB")
