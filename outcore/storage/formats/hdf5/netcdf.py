"""NetCDF files. xarray reads their metadata, and the values are read in place."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import gt
from typing import Any

import numpy as np

from outcore.base.errors import FormatError, OutcoreError, UnsupportedError
from outcore.base.extras import require
from outcore.storage.files.location import Location
from outcore.storage.files.ranged_file import open_ranged, read_start
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.flat import FlatFile
from outcore.storage.formats.groups import label_of, make_key_error
from outcore.storage.formats.hdf5.datasets import Hdf5Dataset, open_file
from outcore.storage.formats.packing import DEFAULT_FILLS
from outcore.storage.source import Source

CLASSIC = b"CDF"  # A file in one of the formats from before NetCDF-4 starts with this.
_CONVERT = "convert it with `nccopy -k nc4`"


class ClassicVariable(FlatFile):
    """A variable of a classic file. Along the unlimited dimension, variables are interleaved."""

    key: str
    is_netcdf = True


class Hdf5Variable(Hdf5Dataset):
    """A variable of NetCDF-4. Its dataset may end before an unlimited dimension does."""

    def __init__(self, file: OpenedFile, key: str, opened: Any) -> None:
        super().__init__(file, key, opened)
        self.is_netcdf = True  # Files from before version 4.4 do not say so.

    def _select(self, array: Any, cuts: tuple[Any, ...]) -> Any:
        found, wanted = np.asarray(array[cuts]), tuple(cut.stop - cut.start for cut in cuts)
        if found.shape == wanted:
            return found
        fill = array.attrs.get("_FillValue", DEFAULT_FILLS.get(self.dtype.name, array.fillvalue))
        padded = np.full(wanted, fill, self.dtype)
        padded[tuple(map(slice, found.shape))] = found
        return padded


@contextmanager
def open_dataset(location: Location, group: str = "", **decoding: Any) -> Iterator[Any]:
    """Open a group of a file as a lazy `xarray.Dataset`."""
    xarray = require("xarray", "netcdf", f"Opening {location}")
    with ExitStack() as stack:
        options = {"engine": "scipy"}
        handle: Any = location.path
        if not _is_classic(location):
            require("h5netcdf", "netcdf", f"Opening {location}")
            options = {"engine": "h5netcdf", "phony_dims": "access", "group": f"/{group}"}
            if not location.is_local:
                handle = stack.enter_context(open_ranged(location, location.stat().size))
        try:
            dataset = xarray.open_dataset(handle, decode_timedelta=False, **options, **decoding)
        except (OutcoreError, PermissionError, ConnectionError):
            raise
        except (OSError, ValueError, TypeError, LookupError) as error:
            raise FormatError(
                f"{location} cannot be read as NetCDF ({error}); check the key, and that the file "
                "is complete"
            ) from None
        yield stack.enter_context(dataset)


def _is_classic(location: Location) -> bool:
    start = read_start(location, 4)
    if start == CLASSIC + b"\x05":
        raise UnsupportedError(f"{location} is in NetCDF's CDF-5 format; {_CONVERT}")
    if start.startswith(CLASSIC) and not location.is_local:
        raise UnsupportedError(
            f"{location} is classic NetCDF, which outcore reads only from a disk; copy it to one, "
            f"or {_CONVERT}"
        )
    return start.startswith(CLASSIC)


def open_netcdf(location: Location, key: str | None) -> Source:
    """Open a variable's stored numbers. With no key, open the only one that is no coordinate."""
    file, (group, _, name) = OpenedFile.record(location), (key or "").rpartition("/")
    with open_dataset(location, group, decode_times=False, mask_and_scale=False) as dataset:
        names, variables = list(dataset.variables), dataset.variables.values()
        helpers = {
            each.attrs.get(role) for each in variables for role in ("bounds", "grid_mapping")
        }
        choices = [each for each in dataset.data_vars if each not in helpers]
        if key is None and len(choices) == 1:
            key = name = choices[0]
        if key is None or name not in names:
            raise make_key_error(location, key, choices if key is None and choices else names)
        shape = dataset.variables[name].shape
    variable = _open_classic(file, key) if _is_classic(location) else _open_hdf5(file, key)
    if len(shape) != len(variable.shape) or any(map(gt, variable.shape, shape)):
        raise FormatError(
            f"{variable.label} has the shape {variable.shape}, and its dimensions give {shape}; "
            "write the file again"
        )
    variable.shape = shape
    return variable


def _open_hdf5(file: OpenedFile, key: str) -> Hdf5Dataset:
    group, slash, name = key.rpartition("/")
    # A variable that shares its name with a dimension, and is not its coordinate, is renamed.
    renamed = f"{group}{slash}_nc4_non_coord_{name}"
    with open_file(file.location, file.stat.size) as opened:
        return Hdf5Variable(file, renamed if renamed in opened else key, opened)


def _open_classic(file: OpenedFile, key: str) -> ClassicVariable:
    from scipy.io import netcdf_file

    with netcdf_file(file.location.path, mmap=True) as opened:
        layout = _describe_view(opened.variables[key].data)
    variable = ClassicVariable(file, *layout)
    variable.key, variable.label = key, label_of(file.location, key)
    return variable


def _describe_view(view: np.ndarray) -> tuple[tuple[int, ...], np.dtype, int, tuple[int, ...]]:
    """Give the shape, dtype, offset and strides of a view of a whole mapped file."""
    mapped = view
    while isinstance(mapped.base, np.ndarray):
        mapped = mapped.base
    return view.shape, view.dtype, view.ctypes.data - mapped.ctypes.data, view.strides
