"""A finished store's `zarr.json`. It is written last, so its presence marks the store finished."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
import xxhash

from outcore.base.dtypes import BFLOAT16, as_dtype
from outcore.base.errors import FormatError, IntegrityError, OutcoreError
from outcore.base.pattern import Pattern
from outcore.base.regions import Grid
from outcore.storage.files.location import Location
from outcore.storage.tiles.dense import DenseStore
from outcore.storage.tiles.layout import Fields, Layout
from outcore.storage.tiles.packed import RecordStore
from outcore.storage.tiles.sparse import SparseStore
from outcore.storage.tiles.store import METADATA, TileStore

FORMAT_VERSION = 3
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CHECKED = [_BYTES, {"name": "crc32c"}]


def new_store(location: Location, layout: Layout, job: str) -> TileStore:
    """A store for `job` to write tiles into. Nothing is made on disk yet."""
    kind = RecordStore if layout.fields else SparseStore if layout.sparse else DenseStore
    return kind(location, layout, job)


def finish(
    store: TileStore,
    notes: Mapping[str, Any] | None = None,
    dims: Sequence[str] | None = None,
    attributes: Mapping[str, Any] | None = None,
) -> TileStore:
    """Write the metadata of a store whose tiles are all committed, and open it anew.

    `dims` and `attributes` are for other programs, and are outside the record's checksum.
    """
    grid, fields = store.layout.grid, store.layout.fields
    record: dict[str, Any] = {
        "format": FORMAT_VERSION,
        "job": store.job,
        "shape": list(store.shape),
        "dtype": store.dtype.name,
        "sparse": store.sparse,
        "chunk": list(store.chunk_shape),
        "slab": list(store.slab_shape),
        "notes": dict(notes or {}),
    }
    if store.pattern is not None:
        occupied = store.pattern.occupied()
        record["occupied"] = _pack(
            np.diff([i * grid.counts[-1] + j for i, j in occupied], prepend=0)
        )
    if isinstance(store, SparseStore):
        record["starts"] = [_pack(np.diff(grid.edges(axis)[:-1], prepend=0)) for axis in (0, 1)]
        record["entries"] = _pack([store.entries_in(coord) for coord in occupied])
    if fields:
        record["fields"] = [[name, dtype.name] for name, dtype in fields.dtypes.items()]
        record["bounds"] = _pack(fields.bounds.ravel())
    if isinstance(store, RecordStore) and store.fields.estimates is not None:
        record["sizes"] = _pack(list(map(store.measure_record, range(store.shape[0]))))
    record["checksum"] = _hash_record(record)
    # xarray carries attributes along, and cannot write a nested one to NetCDF.
    written = record if dims is None else json.dumps(record)
    document = _describe_as_zarr(record) | {
        "attributes": {**(attributes or {}), "outcore": written}
    }
    if dims is not None:
        document["dimension_names"] = list(dims)
    store.location.put(METADATA, [json.dumps(document, indent=1).encode()])
    return _build_store(store.location, record)


def read_document(location: Location) -> dict[str, Any] | None:
    """The Zarr v3 metadata in a folder, if it has any."""
    try:
        data = (location / METADATA).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return parse_document(data, str(location / METADATA), IntegrityError)


def parse_document(data: bytes, where: str, damage: type[OutcoreError]) -> dict[str, Any]:
    """Parse a file of Zarr metadata. If it is not JSON, raise an error of the type `damage`."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damage(f"{where} is damaged ({error}); restore it") from None
    if not isinstance(document, dict) or not isinstance(document.get("attributes") or {}, dict):
        raise FormatError(f"{where} is not Zarr metadata; restore it")
    return document


def find_record(attributes: Mapping[str, Any]) -> dict[str, Any] | None:
    """outcore's record among an array's attributes, unchecked. It may be written as JSON text."""
    record = attributes.get("outcore")
    if isinstance(record, str) and record.startswith('{"format": '):
        record = parse_document(record.encode(), "A store's attribute outcore", IntegrityError)
    return record if isinstance(record, dict) else None


def open_store(location: Location) -> TileStore | None:
    """Open the finished outcore store at `location`. Return None if it is anything else."""
    document = read_document(location) or {}
    if (record := find_record(document.get("attributes") or {})) is None:
        return None
    # zarr-python adds this key when xarray copies or extends an array, whose chunks are then plain.
    if isinstance(document["attributes"]["outcore"], str) and "storage_transformers" in document:
        return None
    if isinstance(record.get("format"), int) and record["format"] > FORMAT_VERSION:
        raise FormatError(
            f"{location} has store format {record['format']}, and this outcore reads formats up "
            f"to {FORMAT_VERSION}; upgrade outcore"
        )
    if record.get("checksum") != _hash_record(record):
        raise IntegrityError(f"{location / METADATA} fails its checksum; restore it or save again")
    # Tools that copy an array into other chunks or codecs carry its attributes along.
    expected = _describe_as_zarr(record)
    same = all(document.get(key) == expected[key] for key in ("shape", "chunk_grid", "codecs"))
    if not same and _has_own_tiles(_build_bare_store(location, record)):
        raise IntegrityError(
            f"{location / METADATA} no longer describes its chunks; restore it or save again"
        )
    return _build_store(location, record) if same else None


def _has_own_tiles(store: TileStore) -> bool:
    first = next(store.layout.tiles(), None)
    return first is not None and first != () and store.is_sound(first)


def _build_store(location: Location, record: Mapping[str, Any]) -> TileStore:
    store = _build_bare_store(location, record)
    store.notes, store.is_finished = record["notes"], True
    return store


def _build_bare_store(location: Location, record: Mapping[str, Any]) -> TileStore:
    shape, dtype = tuple(record["shape"]), as_dtype(record["dtype"], str(location))
    if "fields" in record:
        dtypes = {name: as_dtype(each, str(location)) for name, each in record["fields"]}
        sizes = _unpack(record["sizes"]) if "sizes" in record else None
        fields = Fields(dtypes, _unpack(record["bounds"]).reshape(*shape, len(dtypes)), sizes)
        layout = Layout(Grid.regular(shape, (1,)), dtype, fields=fields)
        return RecordStore(location, layout, record["job"], (record["chunk"][1], record["slab"][1]))
    if record["sparse"]:
        starts = tuple(tuple(_unpack(axis).cumsum().tolist()) for axis in record["starts"])
        grid = Grid(shape, starts)
        pattern = Pattern.of(grid, _tabulate_tiles(grid, record, _unpack(record["entries"])))
        packing = record["chunk"][2], record["slab"][2]
        return SparseStore(location, Layout(grid, dtype, True, pattern), record["job"], packing)
    grid, zeros = Grid.regular(shape, record["chunk"]), None
    if "occupied" in record:
        matrix = grid.select((-2, -1))
        zeros = Pattern.filled(matrix, _tabulate_tiles(matrix, record, 1))
    slab = tuple(record["slab"])
    return DenseStore(location, Layout(grid, dtype, False, zeros), record["job"], slab)


def _tabulate_tiles(grid: Grid, record: Mapping[str, Any], values: Any) -> sp.coo_array:
    rows, columns = np.divmod(_unpack(record["occupied"]).cumsum(), max(1, grid.counts[1]))
    return sp.coo_array((np.broadcast_to(values, rows.shape), (rows, columns)), shape=grid.counts)


def _describe_as_zarr(record: Mapping[str, Any]) -> dict[str, Any]:
    shape, dtype = record["shape"], as_dtype(record["dtype"], "open")
    names = [f"dim_{axis}" for axis in range(len(shape))]
    if record["sparse"]:
        shape = [*(len(_unpack(axis)) for axis in record["starts"]), record["chunk"][2]]
        dtype, names = np.dtype("uint8"), ["tile_row", "tile_column", "byte"]
    if "fields" in record:
        shape, dtype, names = [*shape, record["chunk"][1]], np.dtype("uint8"), ["record", "byte"]
    sharding = {
        "chunk_shape": record["slab"],
        "codecs": _CHECKED,
        "index_codecs": _CHECKED,
        "index_location": "end",
    }
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": "uint16" if dtype == BFLOAT16 else dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": record["chunk"]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": {"b": False, "c": [0.0, 0.0], "f": 0.0}.get(dtype.kind, 0),
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}] if shape else _CHECKED,
        "dimension_names": names,
    }


def _hash_record(record: Mapping[str, Any]) -> str:
    fields = {key: value for key, value in record.items() if key != "checksum"}
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())


def _pack(numbers: Sequence[int] | np.ndarray) -> str:
    return base64.b64encode(zlib.compress(np.asarray(numbers, "<i8").tobytes())).decode()


def _unpack(text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8")
