import itertools

import ml_dtypes
import numpy as np
import pytest

from outcore.kernels.reductions.axes import reduce_axes
from outcore.kernels.reductions.moments import Moments
from outcore.kernels.reductions.positions import ARGMAX, ARGMIN, NANARGMAX

# Between them, these take every route, and leave rows over when rows are joined.
SHAPES = [
    (3001, 3),
    (700, 20),
    (70, 100),
    (33, 1500),
    (2, 9001),
    (40, 5, 11),
    (3, 1100, 9),
    (9001,),
]


def list_cases(dtype, draw):
    for shape, order in itertools.product(SHAPES, "CF"):
        data = draw(np.random.default_rng(0), shape).astype(dtype, order=order)
        for count in range(1, len(shape) + 1):
            yield from ((data, axes) for axes in itertools.combinations(range(len(shape)), count))


def finish(reducer, data, axes, dtype):
    shape = [size for axis, size in enumerate(data.shape) if axis not in axes]
    state, out = reducer.start(shape, data.dtype), np.empty(shape, dtype)
    reducer.absorb_axes(state, data, axes)
    reducer.finish(state, out)
    return out


@pytest.mark.parametrize(
    ("ufunc", "source", "dtype"),
    [
        (np.add, "f4", "f8"),
        (np.add, ml_dtypes.bfloat16, "f8"),
        (np.add, "c8", "c16"),
        (np.add, "i1", "i8"),
        (np.add, "u2", "u8"),
        (np.add, "?", "i8"),
        (np.multiply, "i2", "i8"),
        (np.maximum, "f4", "f4"),
        (np.minimum, "f2", "f8"),
        (np.logical_and, "f8", "?"),
    ],
)
def test_every_route_agrees_with_numpy(ufunc, source, dtype):
    for data, axes in list_cases(source, lambda rng, shape: rng.integers(-128, 128, shape)):
        found = reduce_axes(ufunc, data, axes, np.dtype(dtype))
        np.testing.assert_array_equal(found, ufunc.reduce(data, axes, dtype), strict=True)


@pytest.mark.parametrize("value", [np.int8(-128), np.uint8(255), np.uint16(65535), np.True_])
def test_narrow_sums_never_wrap(value):
    for depth in (127, 128, 129, 255, 256, 257, 32767, 32768, 32769):
        for shape, axis in (((depth, 300), 0), ((33, depth), 1)):
            sums = reduce_axes(np.add, np.full(shape, value), [axis], np.dtype("i8"))
            assert (sums == depth * int(value)).all()


def test_bits_depend_neither_on_gaps_nor_on_the_line():
    for shape in [each for each in SHAPES if len(each) == 2] + [(5000, 1)]:
        data = np.random.default_rng(0).standard_normal(shape)
        spaced = np.pad(data, 1)[1:-1, 1:-1]
        for axes in ([0], [1], [0, 1]):
            found, expected = (reduce_axes(np.add, x, axes, data.dtype) for x in (spaced, data))
            np.testing.assert_array_equal(found, expected)
        for axis, line in enumerate((data[:, :1], data[:1])):
            alike = np.broadcast_to(line, shape).copy()
            assert np.ptp(reduce_axes(np.add, alike, [axis], data.dtype)) == 0


@pytest.mark.parametrize(("dtype", "mean"), [("f4", 0), ("f4", 30), ("f4", 1e6), ("f8", 1e9)])
def test_variances_far_from_zero(dtype, mean):
    for data, axes in list_cases(dtype, lambda rng, shape: rng.normal(mean, 1, shape)):
        count = np.prod([data.shape[axis] for axis in axes])
        found = finish(Moments("var", count, False), data, axes, float)
        np.testing.assert_allclose(found, (data.astype(float) - mean).var(axes), rtol=1e-11)


def test_the_first_of_equal_extremes_and_of_nans_is_found():
    def draw(rng, shape):
        return np.where(rng.random(shape) < 0.001, np.nan, rng.integers(50, size=shape))

    for data, axes in list_cases("f4", draw):
        for position in (ARGMAX, ARGMIN, NANARGMAX) if len(axes) == 1 else ():
            expected = getattr(np, position.name)(data, *axes)
            np.testing.assert_array_equal(finish(position, data, axes, int), expected)
