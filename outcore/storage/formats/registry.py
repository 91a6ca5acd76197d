"""Opening whatever a path holds. Only headers and metadata are read."""

from __future__ import annotations

from outcore.base.errors import FormatError, InvalidArgumentError, MissingFileError
from outcore.storage.files.location import JOB_SUFFIX, Location
from outcore.storage.formats.hdf5 import open_hdf5
from outcore.storage.formats.matrix_market.read import MatrixMarket
from outcore.storage.formats.npy import open_npy
from outcore.storage.formats.npz import open_npz
from outcore.storage.formats.zarr.array import open_zarr
from outcore.storage.formats.zarr.files import FolderFiles, ZippedFiles
from outcore.storage.source import Data
from outcore.storage.tiles import metadata

_MATRIX_MARKET = (".mtx", ".mtx.gz", ".mm", ".mm.gz")
_HDF5 = (".h5ad", ".h5", ".hdf5", ".hdf")


def open_data(location: Location, key: str | None = None) -> Data:
    """The tensor at `location`; `key` names one among several."""
    key = _normalized(key)
    if not location.resolve().exists():
        raise _missing(location)
    name = location.name.lower()
    if location.is_folder():
        store = metadata.open_store(location / key if key else location)
        return store or open_zarr(FolderFiles(location), key)
    if name.endswith(".zip"):
        return open_zarr(ZippedFiles(location), key)
    if name.endswith(".npz"):
        return open_npz(location, key)
    if name.endswith(_HDF5):
        return open_hdf5(location, key)
    if not name.endswith((".npy", *_MATRIX_MARKET)):
        raise FormatError(
            f"{location} is not named as a format that outcore opens: a Zarr folder, .zarr.zip, "
            ".npy, .npz, .mtx, .mtx.gz, .h5ad, .h5 or .hdf5. For a headerless file of "
            "elements, use oc.immutable_const"
        )
    if key is not None:
        raise InvalidArgumentError(f"{location} holds one array; leave out the key {key!r}")
    return open_npy(location) if name.endswith(".npy") else MatrixMarket(location)


def _normalized(key: str | None) -> str | None:
    if key is None:
        return None
    if not isinstance(key, str) or {".", ".."} & set(key.split("/")):
        raise InvalidArgumentError(
            f"key must be a path inside the file, such as 'layers/counts'; got {key!r}"
        )
    return "/".join(filter(None, key.split("/"))) or None


def _missing(location: Location) -> MissingFileError:
    if location.with_suffix(JOB_SUFFIX).exists():
        return MissingFileError(
            f"{location} does not exist yet: the job that writes it is unfinished. Rerun the "
            "same save to resume it; if it had only its last move left, `outcore clean` does that"
        )
    return MissingFileError(f"{location} does not exist; check the path")
