"""The formats that outcore opens and writes. `open`, `save` and the command all use this table."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from outcore.base.errors import (
    FormatError,
    InvalidArgumentError,
    MissingFileError,
    UnsupportedError,
)
from outcore.storage.files.location import JOB_SUFFIX, Location
from outcore.storage.files.ranged_file import read_start
from outcore.storage.formats import writers
from outcore.storage.formats.hdf5.datasets import open_hdf5
from outcore.storage.formats.hdf5.matlab import open_matlab
from outcore.storage.formats.hdf5.netcdf import CLASSIC, open_netcdf
from outcore.storage.formats.labels import decode
from outcore.storage.formats.matrix_market.read import MatrixMarket
from outcore.storage.formats.numpy.npy import open_flat, open_npy
from outcore.storage.formats.numpy.npz import open_npz
from outcore.storage.formats.tables.names import PARQUET_SUFFIXES
from outcore.storage.formats.weights import safetensors
from outcore.storage.formats.zarr.array import ZarrGroups, open_zarr
from outcore.storage.formats.zarr.files import FolderFiles, ZippedFiles
from outcore.storage.source import Data
from outcore.storage.tiles import metadata

Opener = Callable[[Location, str | None], Data]


@dataclass(frozen=True)
class Format:
    """A kind of file. It lacks `open` or `write` if outcore cannot open it by name, or write it."""

    name: str
    suffixes: tuple[str, ...]  # These endings of a name choose this format.
    open: Opener | None
    write: writers.Writer | None
    tolerates: tuple[str, ...] = ()  # These other endings are true of it too.

    def reopen(self, saved: writers.Destination) -> Data:
        """Open an output that was saved in this format, whatever its name."""
        if self.open is None:
            return open_flat(saved.location, saved.dtype, saved.shape)
        return self.open(saved.location, saved.key)

    def find_false_suffix(self, location: Location) -> str | None:
        """Return the ending of a name that says it is in another format than this, if any."""
        name = location.name.lower()
        if name.endswith((*self.suffixes, *self.tolerates)):
            return None
        known = (*(s for each in FORMATS for s in each.suffixes), *_OTHER_PROGRAMS)
        return next((suffix for suffix in known if name.endswith(suffix)), None)


def _open_folder(location: Location, key: str | None) -> Data:
    store = metadata.open_store(location / key if key else location)
    if store is None and key is None and (chosen := ZarrGroups(FolderFiles(location)).choose_key()):
        store = metadata.open_store(location / chosen)
    return store or open_zarr(FolderFiles(location), key)


def _without_key(open_file: Callable[[Location], Data]) -> Opener:
    def open_one(location: Location, key: str | None) -> Data:
        if key is not None:
            raise InvalidArgumentError(f"{location} holds one array; leave out the key {key!r}")
        return open_file(location)

    return open_one


ZARR = Format("zarr", (".zarr",), _open_folder, writers.StoreWriter())
ANNDATA = Format("anndata", (), _open_folder, writers.AnnDataWriter(), (".zarr",))
# Nobody asks for this one by name. It is used inside a group that is in that version of Zarr.
ZARR_2 = Format("zarr-v2", (), _open_folder, writers.Version2Writer(), (".zarr",))
SAFETENSORS = Format("safetensors", safetensors.SUFFIXES, safetensors.open_safetensors, None)
# `open` takes these by another way, since text is imported and a key may be a list of columns.
TABLES = (
    Format("parquet", PARQUET_SUFFIXES, None, writers.TableWriter()),
    Format("csv", (".csv",), None, writers.TableWriter(","), (".txt",)),
    Format("tsv", (".tsv",), None, writers.TableWriter("\t"), (".txt", ".tab")),
)
FORMATS = (
    ZARR,
    Format("npy", (".npy",), _without_key(open_npy), writers.FlatWriter(True), (".bin",)),
    Format("bin", (".bin",), None, writers.FlatWriter(False)),
    Format(
        "mtx",
        (".mtx", ".mtx.gz", ".mm", ".mm.gz"),
        _without_key(MatrixMarket),
        writers.MatrixMarketWriter(),
        (".gz", ".txt"),
    ),
    ANNDATA,
    Format("zip", (".zip",), lambda location, key: open_zarr(ZippedFiles(location), key), None),
    Format("npz", (".npz",), open_npz, writers.NpzWriter()),
    Format("hdf5", (".h5ad", ".h5", ".hdf5", ".hdf"), open_hdf5, None),
    SAFETENSORS,
    *TABLES,
)
WRITABLE = {each.name: each for each in FORMATS if each.write}
_NETCDF = ".nc", ".nc4", ".cdf", ".netcdf"
_HDF5 = b"\x89HDF\r\n\x1a\n"
# Other programs would take a name with one of these endings for a format that is not written.
_OTHER_PROGRAMS = tuple(
    f".{name}"
    for name in """
    nc nc3 nc4 cdf netcdf grib grib2 grb grb2 fits fit fts nii mrc dcm n5 asdf
    he5 hdf4 h4 h5mu h5seurat loom mat jld jld2 rds rda rdata sav dta sas7bdat arff libsvm svm
    pkl pickle joblib hkl feather arrow ipc orc avro xls xlsx ods db sqlite sqlite3 duckdb
    txt tab json jsonl ndjson yaml yml toml xml html bed vcf bgen pgen
    tif tiff png jpg jpeg bmp gif webp exr svg pdf wav mp4 shp gpkg geojson vtk vti
    gguf pt pth ckpt keras onnx pb tflite tfrecord msgpack tar tgz gz bz2 xz zst lz4 7z
    """.split()  # noqa: SIM905
)


def format_named_by(location: Location) -> Format | None:
    """Return the format that the ending of a name chooses, if any does."""
    return next((each for each in FORMATS if location.name.lower().endswith(each.suffixes)), None)


def choose_output_format(location: Location, name: str | None) -> Format:
    """Return the format called `name`, or else the one that an output's name asks for."""
    if name and (not isinstance(name, str) or name not in WRITABLE):
        raise InvalidArgumentError(f"save: format is {name!r}; use one of {', '.join(WRITABLE)}")
    format = WRITABLE[name] if name else format_named_by(location) or ZARR
    suffix = format.find_false_suffix(location)
    if name and suffix:
        raise InvalidArgumentError(
            f"save: programs that read {suffix} files could not open {location.name} in the format "
            f"{name}; end the name in {(*format.suffixes, *format.tolerates)[0]}"
        )
    if format.write is None or suffix:
        suffixes = ", ".join(s for each in WRITABLE.values() for s in each.suffixes)
        remedy = ", or the tensor's .to_xarray().to_netcdf" if suffix in _NETCDF else ""
        raise UnsupportedError(
            f"save: outcore does not write {location.name}; use one of {suffixes}{remedy}"
        )
    return format


def open_data(location: Location, key: str | None = None, decodes: bool | None = None) -> Data:
    """Open the tensor at `location`, reading only its metadata. `key` names one among several.

    Its values are decoded by the CF conventions, unless `decodes` is False.
    """
    key = _normalize_key(key)
    if not location.resolve().exists():
        raise _missing_error(location)
    opener = _open_folder if location.is_folder() else _choose_opener(location)
    data = opener(location, key)
    return decode(data, as_floats=bool(decodes)) if decodes in (None, True) else data


def _choose_opener(location: Location) -> Opener:
    """Go by a file's name or, if that names no format, by its first bytes."""
    format = format_named_by(location)
    if format and format.open and format is not ZARR:
        return format.open
    start = b"" if location.is_special() else read_start(location, 4096 + len(_HDF5))
    # HDF5 may come after a block that another program uses, whose size is a power of two.
    is_hdf5 = any(start.startswith(_HDF5, at) for at in (0, 512, 1024, 2048, 4096))
    if start.startswith(b"MATLAB") and not is_hdf5:
        raise UnsupportedError(
            f"{location} is a MATLAB file from before version 7.3; save it with -v7.3, or pass "
            "what scipy.io.loadmat reads to oc.asarray"
        )
    if location.name.lower().endswith(_NETCDF) or start[:4] in [
        CLASSIC + bytes([n]) for n in (1, 2, 5)
    ]:
        return open_netcdf
    if is_hdf5:
        return open_matlab if start.startswith(b"MATLAB") else open_hdf5
    files = (each for each in FORMATS if each.open and each is not ZARR)
    raise FormatError(
        f"{location} is not named as a format that outcore opens: a Zarr folder, or a file "
        f"that ends in {', '.join(s for each in files for s in each.suffixes)}, .nc, .mat, "
        ".parquet, .csv or .tsv. For a headerless file of elements, use oc.immutable_const"
    )


def _normalize_key(key: str | None) -> str | None:
    if key is None:
        return None
    if not isinstance(key, str) or {".", ".."} & set(key.split("/")):
        raise InvalidArgumentError(
            f"key must be a path inside the file, such as 'layers/counts'; got {key!r}"
        )
    return "/".join(filter(None, key.split("/"))) or None


def _missing_error(location: Location) -> MissingFileError:
    if location.with_suffix(JOB_SUFFIX).exists():
        return MissingFileError(
            f"{location} does not exist yet: the job that writes it is unfinished. Rerun the "
            "same save to resume it; if it had only its last move left, `outcore clean` does that"
        )
    return MissingFileError(f"{location} does not exist; check the path")
