"""Drawing the operands of everyday expressions, and writing them in a drawn format."""

import math
from functools import cache

import numpy as np
import scipy.sparse as sp

import outcore as oc

# These are the least and the most bytes of a row's operands together.
SIZES = {"small": (8 * 2**20, 32 * 2**20), "large": (192 * 2**20, 384 * 2**20)}
# These are the least and the most elements along a matrix's short side.
SHORT_SIDES = {"tall": (32, 1000), "wide": (32, 1000), "thin": (2, 16)}
DENSE_FORMATS = ["npy", "npy", "fortran.npy", "outcore.zarr", "zarr", "h5"]
SPARSE_FORMATS = ["outcore.zarr", "npz"]


@cache
def _make_noise():
    """Drawing each operand anew would take longer than all the timings."""
    return np.random.default_rng(0).random(2**22 + 15)


class Draw:
    """The operands of one row, which take about `size` bytes together."""

    def __init__(self, rng, size):
        self.rng, self.size = rng, size

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, least, most):
        """An integer whose logarithm is uniform."""
        return round(math.exp(self.rng.uniform(math.log(least), math.log(most))))

    def values(self, shape, dtype):
        """Floats from 0.5 to 1.5, or integers from 0 to 99."""
        noise = np.roll(_make_noise(), self.rng.integers(2**22))[: math.prod(shape)]
        noise = noise + 0.5 if np.dtype(dtype).kind == "f" else noise * 100
        return np.resize(noise.astype(dtype), shape)

    def floats(self):
        return np.dtype(self.pick(["float32", "float64"]))

    def matrices(self, count=1, kinds=("tall", "wide", "thin", "square"), dtype=None, most=None):
        dtype, kind = dtype or self.floats(), self.pick(kinds)
        # NumPy would turn narrower integers into temporaries of several gigabytes.
        elements = self.size // count // max(2, dtype.itemsize)
        short = math.isqrt(elements) if kind == "square" else self.between(*SHORT_SIDES[kind])
        short = min(short, most or short, math.isqrt(elements))
        long = short if kind == "square" else elements // short
        shape = (short, long) if kind == "wide" else (long, short)
        return [self.values(shape, dtype) for _ in range(count)]

    def integers(self):
        return self.matrices(dtype=np.dtype(self.pick(["int8", "int8", "uint8", "int16", "int32"])))

    def stacks(self, count):
        dtype, edge = self.floats(), self.between(3, 32)
        shape = (self.size // count // dtype.itemsize // edge**2, edge, edge)
        return [self.values(shape, dtype) for _ in range(count)]

    def positive_definite_stack(self):
        (stack,) = self.stacks(1)
        return [stack + stack.mT + 3 * stack.shape[-1] * np.eye(stack.shape[-1], dtype=stack.dtype)]

    def triangle(self):
        (square,) = self.matrices(kinds=["square"])
        np.fill_diagonal(square, 2 * len(square))
        return [np.tril(square)]

    def sparse(self):
        """A matrix with about as many entries in each row, such as counts of words or genes."""
        dtype, each_row, stride = self.floats(), self.between(8, 200), self.between(20, 500)
        rows = self.size // (dtype.itemsize + 4) // each_row
        offsets = (stride * (self.values((rows, each_row), "float32") - 0.5)).astype(np.int32)
        columns = np.minimum(offsets, stride - 1) + stride * np.arange(each_row, dtype=np.int32)
        starts = each_row * np.arange(rows + 1, dtype=np.int32)
        parts = self.values((columns.size,), dtype), columns.ravel(), starts
        return [sp.csr_array(parts, shape=(rows, stride * each_row))]

    def field(self):
        """Days by latitudes by longitudes."""
        dtype, edge = self.floats(), self.between(16, 128)
        days = max(62, self.size // dtype.itemsize // (2 * edge**2))
        return [self.values((days, edge, 2 * edge), dtype)]


def label_field(field):
    import xarray as xr

    days, latitudes, _ = field.shape
    times = np.datetime64("1700-01-01") + np.arange(days).astype("timedelta64[D]")
    coords = {"time": times.astype("datetime64[s]"), "lat": np.linspace(-80, 80, latitudes)}
    return xr.DataArray(field, coords, ("time", "lat", "lon"), "field")


def write(array, path, kind):
    """Write `array` as the program that owns the format would. No format is compressed."""
    if kind == "outcore.zarr":
        oc.save(oc.asarray(array), path)
    elif kind == "npz":
        sp.save_npz(path, array, compressed=False)
    elif kind == "zarr":
        import zarr

        zarr.create_array(path, data=array, compressors=None)
    elif kind == "h5":
        import h5py

        with h5py.File(path, "w") as file:
            file["values"] = array
    elif kind == "nc":
        array.to_netcdf(path)
    else:
        np.save(path, np.asfortranarray(array) if kind == "fortran.npy" else array)
