"""Writing a matrix in other programs' formats, within a memory budget."""

from __future__ import annotations

import gzip
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np

from outcore.base.dtypes import widen
from outcore.base.errors import InvalidArgumentError
from outcore.base.regions import Region, band, boxes, ceil_div, whole
from outcore.base.version import __version__
from outcore.storage.files.local import LocalLocation
from outcore.storage.importing.sort import capacity_of, sort_on_disk
from outcore.storage.importing.spill import Spill, steps
from outcore.storage.source import Source, Triplets
from outcore.storage.tiles.sparse import index_dtype

_FIELDS = {"f": "real", "c": "complex"}
_LINES_AT_ONCE = 8192
_CHUNK = 2**18


def write_matrix_market(source: Source, path: LocalLocation, memory: int, compress: bool) -> None:
    """Write a sparse source in the coordinate format, and a dense one in the array format."""
    capacity = _capacity(source, memory, "Matrix Market")
    dtype = widen(source.dtype)
    field = "unsigned-integer" if dtype == np.uint64 else _FIELDS.get(dtype.kind, "integer")
    layout = "coordinate" if source.sparse else "array"
    entries = _sparse_entries(source, capacity) if source.sparse else _transposed(source, capacity)
    shape = source.shape if source.sparse else source.shape[::-1]
    with (
        sort_on_disk(entries, shape, dtype, path.parent.path, capacity, source.label) as spill,
        open(path.path, "wb") as raw,
        # With no name or time in the header, the same matrix gives the same bytes.
        gzip.GzipFile("", "wb", 4, raw, mtime=0) if compress else nullcontext(raw) as file,
    ):
        sizes = (*source.shape, spill.size) if source.sparse else source.shape
        file.write(
            f"%%MatrixMarket matrix {layout} {field} general\n"
            f"% Written by outcore {__version__}\n{' '.join(map(str, sizes))}\n".encode()
        )
        for span in steps(range(spill.size), min(capacity // 4, _LINES_AT_ONCE)):
            file.write(_lines(spill.read(span), source.sparse))


def _lines(triplets: Triplets, with_indices: bool) -> bytes:
    rows, columns, values = triplets
    fields = [rows + 1, columns + 1] if with_indices else []
    if values.dtype.kind == "c":
        fields += [values.real, values.imag]
    else:
        fields.append(values.view(np.uint8) if values.dtype == bool else values)
    # A Python float prints as the shortest text that reads back as the same float64.
    line = " ".join(["%r"] * len(fields)) + "\n"
    numbers = zip(*(field.tolist() for field in fields), strict=True)
    return "".join(map(line.__mod__, numbers)).encode()


def write_anndata_csr(source: Source, folder: LocalLocation, memory: int) -> None:
    """Write AnnData's CSR group, in Zarr v3. A dense source's zeros are left out."""
    import zarr

    capacity = _capacity(source, memory, "AnnData's CSR group")
    chunk = min(capacity, _CHUNK)
    entries = (_sparse_entries if source.sparse else _non_zeros)(source, capacity)
    folder.make_folder()
    with sort_on_disk(
        entries, source.shape, widen(source.dtype), folder.path, capacity, source.label
    ) as spill:
        group = zarr.create_group(folder.path, zarr_format=3, overwrite=True)
        # SciPy copies both index arrays unless they have one type.
        width = index_dtype(max(*source.shape, spill.size))
        data = _new_vector(group, "data", spill.size, spill.dtype, chunk)
        indices = _new_vector(group, "indices", spill.size, width, chunk)
        for span in steps(range(spill.size), chunk):
            data[span.start : span.stop] = spill.values.read(span)
            indices[span.start : span.stop] = spill.columns.read(span)
        indptr = _new_vector(group, "indptr", source.shape[0] + 1, width, chunk)
        for rows in steps(range(source.shape[0] + 1), chunk):
            indptr[rows.start : rows.stop] = _offsets(spill, rows, capacity)
    group.attrs.update(
        {
            "encoding-type": "csr_matrix",
            "encoding-version": "0.1.0",
            "shape": [int(size) for size in source.shape],
        }
    )


def _new_vector(group: Any, name: str, size: int, dtype: np.dtype, chunk: int) -> Any:
    from zarr.codecs import Crc32cCodec, ZstdCodec

    return group.create_array(
        name,
        shape=(size,),
        dtype=dtype,
        chunks=(max(1, min(size, chunk)),),
        compressors=[ZstdCodec(level=1), Crc32cCodec()],
        config={"write_empty_chunks": True},
    )


def _offsets(spill: Spill, rows: range, capacity: int) -> np.ndarray:
    """How many entries come before each of `rows`."""
    entries = spill.row_span(rows)
    counts = np.zeros(len(rows), np.int64)
    for span in steps(entries, capacity):
        counts += np.bincount(spill.rows.read(span) - rows.start, minlength=len(rows))
    return entries.start + counts.cumsum() - counts


def _capacity(source: Source, memory: int, target: str) -> int:
    if len(source.shape) != 2:
        raise InvalidArgumentError(
            f"{target} holds a matrix, and this tensor has shape {source.shape}; reshape it to "
            "two dimensions, or save it as .zarr"
        )
    return capacity_of(max(memory - source.overhead, memory // 4) // 3, widen(source.dtype))


def _sparse_entries(source: Source, capacity: int) -> Iterator[Triplets]:
    pattern = source.pattern
    assert pattern is not None, "a sparse source has a pattern"
    for coord in pattern.occupied():
        tile_rows, columns = pattern.grid.region(coord)
        parts = ceil_div(pattern.count(coord), capacity)
        for rows in steps(tile_rows, ceil_div(len(tile_rows), parts)):
            block = source.read((rows, columns)).tocoo(copy=False)
            for span in steps(range(block.nnz), capacity):
                part = slice(span.start, span.stop)
                yield _placed((rows, columns), block.row[part], block.col[part], block.data[part])


def _dense_blocks(source: Source, capacity: int) -> Iterator[tuple[Region, np.ndarray]]:
    """Blocks of at most `capacity` elements, for which no chunk is fetched twice."""
    for region in boxes(whole(source.shape), band(source.shape, capacity, source.grain)):
        block = source.read(region)
        for rows, columns in boxes(whole(block.shape), band(block.shape, capacity)):
            part = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
            place = region[0][part[0]], region[1][part[1]]
            yield place, block[part].astype(widen(source.dtype), copy=False)


def _non_zeros(source: Source, capacity: int) -> Iterator[Triplets]:
    for region, block in _dense_blocks(source, capacity):
        rows, columns = np.nonzero(block)
        yield _placed(region, rows, columns, block[rows, columns])


def _transposed(source: Source, capacity: int) -> Iterator[Triplets]:
    """Every element of the transpose: its row-major order is the array format's order."""
    for region, block in _dense_blocks(source, capacity):
        rows, columns = np.indices(block.shape[::-1]).reshape(2, -1)
        yield _placed(region[::-1], rows, columns, block.ravel(order="F"))


def _placed(region: Region, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> Triplets:
    return Triplets(rows + np.int64(region[0].start), columns + np.int64(region[1].start), values)
