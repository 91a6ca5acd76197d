"""What the engine asks of any data that it reads."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from outcore.base.pattern import Pattern
from outcore.base.regions import Region, Shape, round_up
from outcore.storage.files.location import Location

Block = Any  # a NumPy array; for sparse data, a SciPy CSR or CSC array with sorted indices


class Data(ABC):
    """A read-only tensor somewhere. Holds no open file, and pickles to a few bytes if on disk."""

    shape: Shape
    dtype: np.dtype  # always in native byte order
    label: str  # for people: a path, or "memory"
    location: Location | None = None
    sparse = False
    notes: Mapping[str, Any] = {}  # what outcore recorded when it wrote the data
    rereads_to_fingerprint = False  # whether hashing the values again would compute them again
    doubt: str | None = None  # a sentence that says why the fingerprint may miss a change

    @abstractmethod
    def fingerprint(self) -> str:
        """A text that changes when the data does. Reads metadata only, if on disk."""


class Source(Data):
    """Data of which any region can be read."""

    pattern: Pattern | None = None

    @property
    def grain(self) -> Shape:
        """The smallest box that can be fetched alone."""
        return (1,) * len(self.shape)

    @property
    def overhead(self) -> int:
        """The bytes that a read holds besides its result."""
        return 0

    def working_bytes(self, region: Region) -> int:
        """`overhead`, for a source that needs less to read a small region."""
        return self.overhead

    def fetched_bytes(self, region: Region) -> int:
        """The bytes that reading `region` takes from storage, after decompression."""
        sizes = (
            min(round_up(span.stop, grain), size) - span.start // grain * grain if span else 0
            for span, grain, size in zip(region, self.grain, self.shape, strict=True)
        )
        return math.prod(sizes) * self.dtype.itemsize

    @abstractmethod
    def read(self, region: Region, out: np.ndarray | None = None) -> Block:
        """The elements of a non-empty `region`, which the caller must not modify.

        A source that has to copy them anyway puts them in `out`, if given, and returns it.
        """

    def prefetch(self, region: Region) -> None:
        """Say that `region` will be read soon."""


class Triplets(NamedTuple):
    rows: np.ndarray  # int64, from 0
    columns: np.ndarray  # int64, from 0
    values: np.ndarray


class Entries(Data):
    """A matrix in a file that can only be read from start to end, and so has to be imported.

    `sparse` says whether the imported matrix is.
    """

    count: int  # an upper bound on the number of triplets
    overhead = 0  # the bytes that `batches` holds besides its `memory`: whole compressed chunks

    @abstractmethod
    def batches(self, memory: int) -> Iterator[Triplets]:
        """Every entry, in any order and within `memory` bytes. Duplicates are to be summed."""
