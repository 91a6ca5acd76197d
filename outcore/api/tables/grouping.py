"""`group_ids`, and the runs that it makes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Unpack, cast

import numpy as np

from outcore.api.core.conversion import as_node
from outcore.api.core.lazy_inputs import is_dask_array
from outcore.api.core.options import RunOptions, new_session
from outcore.api.tables.files import as_source, check_choice, open_labels
from outcore.api.tables.label_arrays import choose_label_dtype, gather_labels, group_in_memory
from outcore.api.tables.segment_ids import SegmentIds
from outcore.api.tables.spellings import check_accents, check_spaces, check_whole_floats
from outcore.api.tensor import Tensor
from outcore.base import buffers
from outcore.base.dtypes import REAL, check_dtype
from outcore.base.errors import BudgetError, InvalidArgumentError
from outcore.base.pattern import balanced_starts
from outcore.base.process import process_memory
from outcore.base.regions import Grid, ceil_div, split
from outcore.base.units import format_bytes
from outcore.graph.core.leaves import Constant, Full, constant
from outcore.graph.core.records import RecordStage
from outcore.graph.exchange.pieces import Exchange, choose_splitters
from outcore.graph.segments.grouping.ids import GroupIds
from outcore.graph.segments.grouping.reading import NarrowKeysError, read_coded
from outcore.graph.segments.grouping.stages import BucketRanks, ChunkIds, ChunkKeys
from outcore.scheduling import computing
from outcore.scheduling.disks import name_io_errors
from outcore.scheduling.planning.budget import free_memory
from outcore.scheduling.session import Session
from outcore.storage.formats.tables.labels import Labels, TableLabels, VectorLabels
from outcore.storage.formats.tables.names import release_arrow_memory
from outcore.storage.formats.tables.text import Reading, TextTable
from outcore.storage.tiles.packed import RecordStore

_MOST_BUCKETS = 256
_MOST_CHUNK_ROWS = 2**20
_LEAST_CHUNK_ROWS = 2**12
_SAMPLED_ROWS = 2**12
_SAMPLES = 4
_LEAST_SHARING_CHUNKS = 8
_PIECE_WORDS = 2**18
_OBJECT_BYTES = 160
_HIGH_BITS = 0x8080808080808080


def group_ids(
    source: Any,
    key: Any = None,
    *,
    compare: str | None = None,
    blank_rows: str | None = None,
    **options: Unpack[RunOptions],
) -> tuple[Tensor, np.ndarray]:
    """Return `(ids, labels)`: a segment id for each row, and the sorted distinct labels.

    `source` is a table as `open` takes it, with a column or a list of columns as `key`, or else a
    vector of labels. Row `i` has the label `labels[ids[i]]`, or the id -1 if its label is missing.
    A list of columns gives a structured array, with a field for each.

    Labels that may be one or two, such as 1.1 and 1.10 in a CSV, are an error unless `compare` is
    "text" or "value". A CSV's rows of blank cells are left out, unless `blank_rows` is "keep".

    It reads the labels at once, with the options of `compute`. Only the distinct ones come into
    memory, and the ids stay in scratch for as long as they are used.

    >>> _ = open("a.csv", "w").write("ticker,growth\\nIBM,1.5\\nAAPL,2\\nIBM,3\\n")
    >>> ids, labels = oc.group_ids("a.csv", "ticker")
    >>> ids.compute().tolist(), labels.tolist()
    ([1, 0, 1], ['AAPL', 'IBM'])
    """
    session = new_session("group_ids", options)
    check_choice("group_ids", "compare", compare, ("text", "value"))
    check_choice("group_ids", "blank_rows", blank_rows, ("skip", "keep"))
    with name_io_errors():
        if key is not None or isinstance(source, str | bytes | os.PathLike):
            reading = Reading(are_labels=True, blank_rows=blank_rows, compare=compare)
            return _group_table(source, key, reading, session)
        if blank_rows is not None:
            raise InvalidArgumentError("group_ids: a vector is no table; leave out blank_rows")
        if isinstance(source, Tensor | np.memmap) or is_dask_array(source):
            return _Grouping(session, _open_vector(source, session)).run(is_structured=False)
    ids, distinct = group_in_memory(source, keeps_order=compare != "text")
    if distinct.dtype.kind == "T" and compare == "value":
        raise InvalidArgumentError("group_ids: a vector's text is not parsed; leave out compare")
    if distinct.dtype.kind == "T" and compare != "text":
        check_accents(distinct, "the vector")
    return SegmentIds(constant(ids)), distinct


def _group_table(
    path: Any, key: Any, reading: Reading, session: Session
) -> tuple[Tensor, np.ndarray]:
    before = process_memory()
    labels = open_labels(path, key, reading, session.options)
    if not session.budget.workers:  # Loading Arrow and importing text have used part of the budget.
        grown = max(0, process_memory() - before)
        session.executor.budget = replace(session.budget, baseline=session.budget.baseline + grown)
    grouping = _Grouping(session, labels)
    ids, distinct = grouping.run(is_structured=not isinstance(key, str | None))
    if labels.shape[0] and not len(distinct):
        raise InvalidArgumentError(
            f"group_ids: none of the {labels.shape[0]:,} rows of {labels.label} has a label in "
            f"{' and '.join(map(repr, labels.names))}; choose another column"
        )
    if reading.compare != "text":
        _check_spellings(labels, distinct, grouping.is_ascii)
    return ids, distinct


def _check_spellings(labels: TableLabels, distinct: np.ndarray, is_ascii: bool) -> None:
    for name in labels.names:
        column = distinct[name] if distinct.dtype.names else distinct
        where = f"column {name!r} of {labels.label}"
        if column.dtype.kind not in "TU":
            continue
        if not is_ascii:
            check_accents(column, where)
        if isinstance(labels.table, TextTable):
            check_whole_floats(column, where)
            if labels.table.has_padded_labels:
                check_spaces(column, where)


def _open_vector(source: Any, session: Session) -> Labels:
    vector = as_node(source, "group_ids")
    check_dtype("group_ids", "the labels' dtype", vector.dtype, (*REAL, np.dtype(bool)))
    if vector.ndim != 1:
        raise InvalidArgumentError(
            f"group_ids: the labels have shape {vector.shape}; give a vector"
        )
    return VectorLabels(as_source(vector, session, needs_file=True))


class _Grouping:
    """One call of `group_ids`. A pass is repeated with new sizes if the labels do not fit."""

    def __init__(self, session: Session, labels: Labels) -> None:
        self.session, self.labels, self.rows = session, labels, labels.shape[0]
        session.executor.load_libraries(labels.libraries)
        # The planner rounds a task's share down by up to a sixth.
        self.memory = max(2**20, session.budget.room(True) * 5 // 6 // session.budget.threads)
        self.widths, self.is_ascii = (1,) * len(labels.names), True
        self.buckets = min(_MOST_BUCKETS, 1 << (self.rows // 2**10).bit_length())

    def run(self, is_structured: bool) -> tuple[Tensor, np.ndarray]:
        """Make the three passes, and fetch the distinct labels."""
        if not self.rows:
            labels = gather_labels(self.labels, self.widths, 0, iter(()), is_structured)
            return SegmentIds(constant(np.zeros(0, np.int32))), labels
        keys, edges = self._read_chunks(self._sample_rows())
        if (ranked := self._rank(keys, edges)) is None:
            # The rows that were sampled were not typical, and now every chunk has given a sample.
            samples = [keys.read_field(at, "sample") for at in range(len(edges))]
            del keys
            keys, edges = self._read_chunks(np.concatenate(samples).reshape(-1, sum(self.widths)))
            ranked = self._rank(keys, edges, is_last_try=True)
        if ranked is None:
            raise BudgetError(
                f"group_ids: {self.labels.label} has too many labels for the memory budget of "
                f"{format_bytes(self.session.budget.memory)}; raise it"
            )
        ranks, way_back, counts = ranked
        self._check_room(sum(counts), choose_label_dtype(self.labels, self.widths, is_structured))
        if not sum(counts):
            labels = gather_labels(self.labels, self.widths, 0, iter(()), is_structured)
            return SegmentIds(Full((self.rows,), GroupIds.dtype, -1)), labels
        firsts = np.cumsum([0, *counts[:-1]]).tolist()
        ids = self._persist(ChunkIds(Constant(keys), Constant(ranks), way_back, firsts, self.grid))
        buffers.release()
        parts = self._read_keys(ranks, counts)
        labels = gather_labels(self.labels, self.widths, sum(counts), parts, is_structured)
        source = GroupIds(self.labels, self.grid, keys, ids, way_back.sizes, self.shares)
        return SegmentIds(Constant(source)), labels

    def _read_keys(self, ranks: RecordStore, counts: list[int]) -> Iterator[np.ndarray]:
        width = sum(self.widths)
        for at, count in enumerate(counts):
            for words in split(range(count * width), _PIECE_WORDS // width * width):
                keys = ranks.read_field(at, "keys", words)
                self.is_ascii &= not int(np.bitwise_or.reduce(keys)) & _HIGH_BITS
                yield keys

    def _persist(self, stage: RecordStage) -> RecordStore:
        store = cast(RecordStore, computing.persist(self.session, [stage])[0])
        release_arrow_memory()
        return store

    def _sample_rows(self) -> np.ndarray:
        """Return the keys of a few stretches of rows, and widen the keys to fit them."""
        starts = sorted({self.rows * at // _SAMPLES >> 20 << 20 for at in range(_SAMPLES)})
        spans = [range(self.rows)[start : start + _SAMPLED_ROWS] for start in starts]
        while True:
            try:
                coded = [read_coded(self.labels, s, self.widths, _SAMPLED_ROWS) for s in spans]
            except NarrowKeysError as error:
                self.widths = error.widths
            else:
                sample = np.concatenate([each.keys for each in coded])
                self.has_repeats = len(sample) < 0.99 * sum(map(len, spans))
                return sample

    def _read_chunks(self, sample: np.ndarray) -> tuple[RecordStore, np.ndarray]:
        """Make the first pass, and return it with the edges of each chunk's pieces."""
        while True:
            try:
                store = self._persist(self._fit_chunks(choose_splitters(sample, self.buckets)))
                wanted = dict.fromkeys(("widths", "shares", "edges"))
                records = (store.read_fields(at, wanted) for at in range(self.grid.counts[0]))
                widths, shares, edges = zip(*records, strict=True)
                needed = tuple(np.max(widths, axis=0).tolist())
            except NarrowKeysError as error:
                needed = error.widths
            if needed == self.widths:
                self.shares = np.concatenate(shares) > 0
                return store, np.stack(edges)
            ends = np.cumsum(self.widths).repeat(np.subtract(needed, self.widths))
            sample, self.widths = np.insert(sample, ends, 0, axis=1), needed

    def _fit_chunks(self, splitters: np.ndarray) -> ChunkKeys:
        cap = max(self.session.options.max_tile or self.rows, ceil_div(self.rows, 16))
        size = min(_MOST_CHUNK_ROWS, 1 << cap.bit_length())
        while True:
            self.grid = Grid.regular((self.rows,), (size,))
            fields = Constant(self.labels), self.grid, self.widths, splitters
            stage = ChunkKeys(*fields, splitters[:0])
            # Below this, it is quicker to run fewer tasks at once than to make chunks smaller.
            is_mostly_fixed = stage.peak < 1.25 * self.labels.overhead
            if stage.peak <= self.memory or size <= _LEAST_CHUNK_ROWS or is_mostly_fixed:
                break
            size //= 2
        if self.has_repeats and self.grid.counts[0] >= _LEAST_SHARING_CHUNKS:
            stage = ChunkKeys(*fields, stage.find_shared())
            release_arrow_memory()
        return stage

    def _rank(
        self, keys: RecordStore, edges: np.ndarray, is_last_try: bool = False
    ) -> tuple[RecordStore, Exchange, list[int]] | None:
        """Make the second pass. Return it, the way back and its counts, or None if it fails."""
        totals, width = np.diff(edges).sum(axis=0), sum(self.widths)
        capacity, most = (
            self.memory * 3 // 5 // BucketRanks.count_key_bytes(width),
            self.memory // 16,
        )
        if totals.max() > most and not is_last_try:
            return None
        most = min(most, max(2**16, ceil_div(int(totals.sum()), 2 * self.session.budget.slots)))
        while True:
            # Neighbouring buckets are joined, so that a task has up to `most` keys.
            groups = [*balanced_starts(edges.sum(axis=0), most, len(totals)), len(totals)]
            exchange = Exchange(np.diff(edges[:, groups]))
            store = self._persist(BucketRanks(Constant(keys), exchange, width, capacity))
            sizes = exchange.sizes.tolist()
            counts = [store.measure_field(at, "keys") // width for at in range(len(sizes))]
            full = [at for at, size in enumerate(sizes) if size and not counts[at]]
            if not full:
                return store, exchange.reverse(), counts
            if any(groups[at + 1] - groups[at] == 1 for at in full):
                return None
            most = min(sizes[at] for at in full) // 4

    def _check_room(self, count: int, dtype: np.dtype) -> None:
        budget, width = self.session.budget, sum(self.widths)
        # NumPy keeps short text inside the array, and longer text beside it.
        size = count * (dtype.itemsize + (10 * width if dtype.kind == "T" and width > 2 else 0))
        size += count * _OBJECT_BYTES * sum(x.dtype.kind == "O" for x in self.labels.types)
        room = free_memory() if budget.workers else budget.room(compiled=True)
        if count >= 2**31:
            raise InvalidArgumentError(f"group_ids: there are {count:,} labels; the limit is 2**31")
        if size > room:
            raise BudgetError(
                f"group_ids: the {count:,} distinct labels take {format_bytes(size)}, and this "
                f"process has room for {format_bytes(room)}; raise the memory budget"
            )
