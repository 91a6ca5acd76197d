import itertools
import math
import pickle
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest

from helpers import BFLOAT16
from outcore.base.dtypes import SUPPORTED
from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.kernels.reductions.declared import (
    ALL,
    ANY,
    MAX,
    MEAN,
    MIN,
    PROD,
    PROD_EXPONENT,
    PROD_MANTISSA,
    SUM,
    first_descent,
)

pytestmark = pytest.mark.filterwarnings("error")

REDUCTIONS = [SUM, PROD, MEAN, MIN, MAX, ANY, ALL]
# Every pair compiles its own loops, so these cover each kind of arithmetic rather than each dtype.
COMPILED = [
    (SUM, "float32 complex64 int8 bool"),
    (PROD, "float32 float64 complex64 complex128 bfloat16 uint16"),
    (MEAN, "float16 complex128 int8 int64 uint64"),
    (MIN, "float32 uint64"),
    (MAX, "float64 int16"),
    (ANY, "float32"),
    (ALL, "bool"),
]


def sample(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.9
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype) | 1
    values = np.exp(rng.normal(0, 0.05, shape)) * rng.choice([-1, 1], shape)
    return (values * np.exp(1j * rng.random(shape)) if dtype.kind == "c" else values).astype(dtype)


def result_dtype(reduction, dtype):
    if reduction in (ANY, ALL):
        return np.dtype(bool)
    return np.dtype("int64" if dtype.kind == "b" else dtype)


def reference(reduction, rows):
    """`rows` reduced over the first axis."""
    dtype = result_dtype(reduction, rows.dtype)
    if not len(rows):
        return np.full(rows.shape[1:], reduction in (PROD, ALL)).astype(dtype)
    if rows.dtype.kind not in "biu":
        rows = rows.astype(complex if rows.dtype.kind == "c" else float)
    elif reduction is MEAN:
        means = [int(Fraction(sum(column.tolist()), len(rows))) for column in rows.T]
        return np.array(means, dtype)
    return getattr(np, reduction.name)(rows, axis=0).astype(dtype)


def finished(reduction, state, dtype):
    out = np.empty((*state.shape[1:], 2), dtype)[..., 0]
    reduction.finish(state, out)
    return out


def assert_close(actual, expected):
    if expected.dtype.kind in "biu":
        return np.testing.assert_array_equal(actual, expected, strict=True)
    digits = {2: 1e-2, 4: 1e-6, 8: 1e-11}[expected.real.itemsize]
    return np.testing.assert_allclose(actual.astype(complex), expected.astype(complex), digits)


def in_chunks(reduction, data, ids, segments, cuts, first=0):
    state = reduction.start((segments, data.shape[1]), data.dtype)
    for start, stop in itertools.pairwise([0, *cuts, len(data)]):
        partial = reduction.start(state.shape[1:], data.dtype)
        reduction.absorb_rows(partial, data[start:stop], ids[start:stop], first)
        reduction.merge(state, partial)
    return state


def one_segment(reduction, values, dtype, columns=1, cuts=(), out=None):
    data = np.repeat(np.array(values, dtype)[:, None], columns, axis=1)
    state = in_chunks(reduction, data, np.zeros(len(data), np.int64), 1, cuts)
    return finished(reduction, state, out or dtype)[0, -1]


@pytest.mark.parametrize("columns", [1, 37])
@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [pytest.param(r, d, id=f"{r.name}-{d}") for r, names in COMPILED for d in names.split()],
)
def test_rows_match_numpy_in_any_chunks_and_layout(reduction, dtype, columns):
    rng = np.random.default_rng(0)
    ids = np.repeat(rng.integers(-2, 40, 60), rng.choice([1, 1, 2, 7, 8, 17, 33, 900], 60))
    wide = sample(rng, (len(ids), 2 * columns), dtype)
    wide.flags.writeable = False
    for data in (wide[:, :columns].copy(), wide[:, columns:], wide[::-1, ::2]):
        state = in_chunks(reduction, data, ids, 35, sorted(rng.integers(0, len(ids), 3)), first=3)
        expected = np.stack([reference(reduction, data[ids == 3 + s]) for s in range(35)])
        assert_close(finished(reduction, state, expected.dtype), expected)


@pytest.mark.parametrize("columns", [1, 2, 8, 9, 32, 33, 100])
def test_rows_leave_the_rest_of_a_sliced_state_alone(columns):
    rng = np.random.default_rng(1)
    data, ids = sample(rng, (300, columns), "float32"), rng.integers(0, 9, 300, np.int32)
    for step in (1, 2):
        state = PROD.start((9, 2 * columns + 1), data.dtype)
        part = slice(1, 1 + step * columns, step)
        PROD.absorb_rows(state[:, :, part], data, ids, 0)
        expected = np.ones(state.shape[1:], np.float32)
        expected[:, part] = [reference(PROD, data[ids == s]) for s in range(9)]
        assert_close(finished(PROD, state, np.float32), expected)


@pytest.mark.parametrize("dtype", list(map(np.dtype, SUPPORTED)), ids=str)
@pytest.mark.parametrize("reduction", REDUCTIONS, ids=lambda r: r.name)
def test_axes_match_numpy(reduction, dtype):
    if reduction in (MIN, MAX) and dtype.kind == "c":
        with pytest.raises(UnsupportedError, match="complex"):
            reduction.start((), dtype)
        return
    data = sample(np.random.default_rng(2), (5, 4, 6), dtype)
    for axes in [(), (0,), (2,), (0, 2), (0, 1, 2)]:
        moved = np.moveaxis(data, axes, range(len(axes)))
        shape = moved.shape[len(axes) :]
        expected = reference(reduction, moved.reshape(-1, math.prod(shape))).reshape(shape)
        state = reduction.start(shape, dtype)
        assert (len(state), state.dtype) == reduction.state_type(dtype)
        for piece in np.split(data, [0, 2], axes[0]) if axes else [data]:
            reduction.absorb_axes(state, piece, axes)
        assert_close(finished(reduction, state, expected.dtype), expected)


@pytest.mark.parametrize("columns", [1, 37])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_products_survive_any_split(dtype, columns):
    huge, tiny = float(np.finfo(dtype).max), float(np.finfo(dtype).smallest_subnormal)
    for cuts in [(), (1,), (2,), (1, 2, 3)]:
        for values in itertools.permutations([0, 1, huge, huge]):
            assert one_segment(PROD, values, dtype, columns, cuts) == 0
        for poison in (np.inf, np.nan):
            assert np.isnan(one_segment(PROD, [0, 1, 1, poison], dtype, columns, cuts))
        product = one_segment(PROD, [tiny] * 5 + [huge] * 5, dtype, columns, cuts)
        np.testing.assert_allclose(product, (tiny * huge) ** 5, rtol=1e-6, atol=tiny)
        assert one_segment(PROD, [huge, huge, 1], dtype, columns, cuts) == np.inf
        assert one_segment(PROD, [tiny, 1, 1], dtype, columns, cuts) == tiny


@pytest.mark.parametrize("columns", [1, 32])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_mantissa_and_exponent_of_a_long_product(dtype, columns):
    for factor, power in [(1, 0), (0.125, -3), (-(2.0**100), 100)]:
        values = [factor] * 5000 + [3]
        assert one_segment(PROD_MANTISSA, values, dtype, columns, (77,)) == 0.75
        assert one_segment(PROD_EXPONENT, values, dtype, columns, (77,), "i8") == 5000 * power + 2
    assert one_segment(PROD_EXPONENT, [8, 0], dtype, columns, out="i8") == 0


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 2)])
def test_a_product_over_axes_may_leave_the_float_range(axes):
    powers = np.random.default_rng(3).integers(-1070, 1020, (6, 5, 7))
    state = PROD_EXPONENT.start(powers.sum(axes).shape, np.dtype("float64"))
    PROD_EXPONENT.absorb_axes(state, np.ldexp(1.0, powers), axes)
    np.testing.assert_array_equal(finished(PROD_EXPONENT, state, "i8"), powers.sum(axes) + 1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex64"])
def test_an_early_overflow_over_axes_is_not_forgotten(dtype):
    # Longer than NumPy's casting buffer, across which the overflow flag has to survive.
    for first, last, expected in [(2.0**100, 0, 0), (2.0**-100, 2.0**100, 1)]:
        data = np.array([first] * 20 + [1] * 50000 + [last] * 20).astype(dtype)
        state = PROD.start((), data.dtype)
        PROD.absorb_axes(state, data, (0,))
        assert finished(PROD, state, dtype) == expected


@pytest.mark.parametrize("columns", [1, 37])
def test_products_of_every_magnitude_keep_their_precision(columns):
    rng = np.random.default_rng(5)
    for spread in (240, 260, 1070):
        powers = rng.integers(-spread, min(spread, 1020), (3000, columns))
        data = np.ldexp(rng.uniform(0.5, 1, powers.shape), powers)
        ids = np.sort(rng.integers(0, 50, len(data)))
        mantissas, exponents = np.frexp(data)
        starts = np.searchsorted(ids, range(50))
        expected, extra = np.frexp(np.multiply.reduceat(mantissas, starts))
        state = in_chunks(PROD, data, ids, 50, (63, 128, 193))
        assert_close(finished(PROD_MANTISSA, state, "f8"), expected)
        assert_close(
            finished(PROD_EXPONENT, state, "i8"),
            np.add.reduceat(exponents, starts, 0, "i8") + extra,
        )


@pytest.mark.parametrize("columns", [1, 37])
@pytest.mark.parametrize(("reduction", "dtype"), [(MIN, "float32"), (MAX, "float64")])
def test_extremes_keep_nan_and_inf(reduction, dtype, columns):
    for position in range(45):
        values = np.where(np.arange(45) == position, np.nan, 1)
        assert np.isnan(one_segment(reduction, values, dtype, columns, (40,)))
    for value in (np.inf, -np.inf):
        assert one_segment(reduction, [value], dtype, columns) == value


def test_halves_round_once():
    assert one_segment(SUM, [1, 2.0**-8, 2.0**-40], BFLOAT16) == 1 + 2.0**-7
    assert one_segment(SUM, [1, 2.0**-8, -(2.0**-40)], BFLOAT16) == 1
    assert one_segment(SUM, [1] * 600, BFLOAT16) == 600


@pytest.mark.parametrize("columns", [1, 37])
@pytest.mark.parametrize(("reduction", "dtype"), [(SUM, "int8"), (PROD, "f4"), (PROD, "c16")])
def test_scans_continue_from_a_carry(reduction, dtype, columns):
    rng = np.random.default_rng(4)
    ids = np.repeat([0, 1, 4, 5, 9], [30, 1, 1000, 2, 20])
    data = sample(rng, (len(ids), columns), dtype)
    before = sample(rng, (1, columns), dtype)
    accumulate = np.cumsum if reduction is SUM else np.cumprod
    wide = reduction.state_type(data.dtype)[1]
    for reverse, exclusive, carried in itertools.product([False, True], repeat=3):
        carry = reduction.start((columns,), data.dtype)
        reduction.absorb_axes(carry, before, (0,))
        step, pieces = -1 if reverse else 1, []
        for segment in np.unique(ids)[::step]:
            head = before if carried and not pieces else np.full_like(before, reduction is PROD)
            running = accumulate(np.concatenate([head, data[ids == segment][::step]]), 0, wide)
            pieces.append(running[:-1] if exclusive else running[1:])
        options = {"reverse": reverse, "exclusive": exclusive}
        states = reduction.scan(data, ids, carry if carried else None, **options)
        expected = np.concatenate(pieces)[::step].astype(dtype)
        assert_close(finished(reduction, states, dtype), expected)


def test_first_descent():
    ids = np.arange(2**18 + 9) // 3
    assert [first_descent(ids[:n]) for n in (0, 1, len(ids))] == [-1] * 3
    for position in (1, 2**18, 2**18 + 1, 2**18 + 2, len(ids) - 1):
        assert first_descent(np.where(np.arange(len(ids)) >= position, -1, ids)) == position


def test_mismatched_shapes_are_refused():
    data, ids = np.ones((4, 3)), np.zeros(4, np.int64)
    with pytest.raises(InvalidArgumentError, match="state of shape"):
        SUM.absorb_rows(SUM.start((1, 2), data.dtype), data, ids, 0)
    with pytest.raises(InvalidArgumentError, match="one id a row"):
        SUM.absorb_rows(SUM.start((1, 3), data.dtype), data, ids[:3], 0)


def test_reductions_pickle():
    assert pickle.loads(pickle.dumps(REDUCTIONS)) == REDUCTIONS


def test_axes_need_no_numba():
    code = """
import sys, numpy as np
from outcore.kernels.reductions.declared import PROD
state = PROD.start((), np.dtype(float))
PROD.absorb_axes(state, np.ones(3), (0,))
PROD.finish(state, np.empty(()))
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
