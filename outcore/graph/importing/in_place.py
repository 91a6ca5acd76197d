"""Deciding whether a file of entries can do without an import."""

from __future__ import annotations

from functools import partial

from outcore.graph.core.footprint import heaviest_region
from outcore.graph.core.leaves import Constant
from outcore.graph.core.lowering import SPARSE_ENTRY_BYTES, Planner
from outcore.storage.formats.compressed import Compressed
from outcore.storage.formats.csr_rows import CsrRows, cut_bands
from outcore.storage.source import Entries

# Neighbouring bands both decode the chunk on their border, so a band should have many.
_CHUNKS_IN_A_BAND = 8


def open_in_place(planner: Planner, entries: Entries) -> CsrRows | None:
    """Return a CSR matrix as it lies in its file, if its bands of rows suit a task."""
    if not (isinstance(entries, Compressed) and entries.is_csr and entries.count):
        return None
    chunk, room = max(entries.values.grain, entries.indices[0].grain), planner.memory // 2
    most = max(planner.sparse_entries, _CHUNKS_IN_A_BAND * chunk)
    most = min(most, planner.memory // SPARSE_ENTRY_BYTES)
    if chunk > most or entries.overhead > room:
        return None
    source = CsrRows(entries, planner.analysis(("bands", most), partial(cut_bands, entries, most)))
    fits = source.working_bytes(heaviest_region(Constant(source))) <= room
    return source if fits and source.pattern.most <= most else None
