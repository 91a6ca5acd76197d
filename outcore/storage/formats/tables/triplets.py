"""A sparse matrix whose entries are listed in three vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from outcore.base.dtypes import widen
from outcore.base.errors import InvalidArgumentError
from outcore.base.regions import Shape, split
from outcore.storage.source import Entries, Source, Triplets, check_matrix_shape


class TripletVectors(Entries):
    """Without `values`, each entry is 1.0."""

    sparse = True

    def __init__(self, rows: Source, columns: Source, values: Source | None, shape: Shape) -> None:
        self.vectors = [rows, columns, *([values] if values else [])]
        check_matrix_shape(shape, "from_triplets")
        self.shape, self.count, self.label = shape, rows.shape[0], rows.label
        self.dtype = widen(values.dtype) if values else np.dtype("float64")
        self.location = rows.location if all(each.location for each in self.vectors) else None
        self.searched = tuple(place for each in self.vectors for place in each.searched)
        self.untracked = next((each.untracked for each in self.vectors if each.untracked), None)
        self.libraries = tuple({name for each in self.vectors for name in each.libraries})
        self.overhead = sum(each.overhead for each in self.vectors)

    def fingerprint(self) -> str:
        return repr((self.shape, [(v.label, v.dtype.name, v.fingerprint()) for v in self.vectors]))

    def split(self, most: int) -> Sequence[range]:
        is_cheap = all(each.grain[0] <= most for each in self.vectors)
        return split(range(self.count), most) if is_cheap else ()

    def batches(self, memory: int, part: range | None = None) -> Iterator[Triplets]:
        step = max(1, memory // (48 + 2 * self.dtype.itemsize))
        for span in split(part or range(self.count), step):
            rows, columns, *values = (each.read((span,)) for each in self.vectors)
            yield Triplets(
                self._check(rows, 0, span),
                self._check(columns, 1, span),
                values[0].astype(self.dtype) if values else np.ones(len(span)),
            )

    def _check(self, positions: np.ndarray, axis: int, span: range) -> np.ndarray:
        if positions.dtype.kind == "f" and (is_broken := positions != np.floor(positions)).any():
            at = int(is_broken.argmax())
            raise InvalidArgumentError(
                f"from_triplets: entry {span[at]} has {('row', 'column')[axis]} {positions[at]}; "
                "give whole numbers, or number the labels with oc.group_ids"
            )
        is_outside = (positions < 0) | (positions >= self.shape[axis])
        if is_outside.any():
            at = int(is_outside.argmax())
            raise InvalidArgumentError(
                f"from_triplets: entry {span[at]} has {('row', 'column')[axis]} {positions[at]}, "
                f"which is outside the shape {self.shape}; count from 0, and give every entry both"
            )
        return positions.astype(np.int64)
