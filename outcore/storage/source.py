"""What the engine asks of any data that it reads."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from outcore.base.errors import FormatError
from outcore.base.pattern import Pattern
from outcore.base.regions import Region, Shape, ceil_div, round_up
from outcore.storage.files.location import Location
from outcore.storage.files.remote_reader import JOINED_BYTES

Block = Any  # A NumPy array or, for sparse data, a SciPy CSR or CSC array with sorted indices.

# No deflate stream expands further, so a file's size bounds what it can hold.
DEFLATE_RATIO = 1032
_MOST_ROWS = 2**36
_MOST_COLUMNS = 2**40
_MOST_AXES = 64


class Data(ABC):
    """A read-only tensor. It holds no open file, and pickles to a few bytes if it is on disk."""

    shape: Shape
    dtype: np.dtype  # It is always in native byte order.
    label: str  # Messages show it. It is a path, or "memory".
    location: Location | None = None
    # These are the paths and patterns that the user gave. New files there may join the data.
    searched: tuple[Location, ...] = ()
    sparse = False
    notes: Mapping[str, Any] = {}  # outcore recorded these when it wrote the data.
    is_column_major = False  # If true, the first axis varies fastest in storage.
    is_resident = False  # If true, the values are in this process's memory.
    nbytes = 0  # This is the memory that resident data takes.
    # If true, it is another program's CSR, which each pass may decode, check and sort again.
    is_csr = False
    rereads_to_fingerprint = False  # If true, each fingerprint computes all the values again.
    untracked: str | None = None  # This sentence says why the fingerprint may miss a change.
    libraries: tuple[str, ...] = ()  # A process that reads the data imports these large modules.

    @property
    def is_on_server(self) -> bool:
        """Whether reading the data takes requests over a network."""
        return self.location is not None and not self.location.is_local

    @abstractmethod
    def fingerprint(self) -> str:
        """A text that changes when the data does. Data on disk is not read in full for it."""

    def read_signature(self) -> object:
        """What changes when the data is replaced, if otherwise only reading it would show that."""
        return None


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

    @property
    def is_read_ahead(self) -> bool:
        """Whether other threads may fetch its blocks before a task needs them."""
        return self.location is not None

    def working_bytes(self, region: Region) -> int:
        """The overhead of reading `region`, which may be less than that of a large one."""
        return self.overhead

    def fetched_bytes(self, region: Region) -> int:
        """The bytes that reading `region` takes from storage, after decompression."""
        sizes = (
            min(round_up(span.stop, grain), size) - span.start // grain * grain if span else 0
            for span, grain, size in zip(region, self.grain, self.shape, strict=True)
        )
        return math.prod(sizes) * self.dtype.itemsize

    def count_requests(self, region: Region) -> int:
        """Estimate the requests that reading `region` takes, if the data is on a server."""
        return ceil_div(self.fetched_bytes(region), JOINED_BYTES)

    @abstractmethod
    def read(self, region: Region, out: np.ndarray | None = None) -> Block:
        """The elements of a non-empty `region`, which the caller must not modify.

        A source that has to copy them anyway puts them in `out`, if given, and returns it.
        """

    def copy_into(self, place: Any, client: Any) -> None:
        """Write all the tiles of `place`. Only data that is in no file and not resident does."""
        raise NotImplementedError


class Triplets(NamedTuple):
    """Entries of a matrix. Readers give the rows and columns as int64, counted from 0."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


class Entries(Data):
    """A matrix in a file that cannot be read by region, and so has to be imported.

    `sparse` says whether it is imported as a sparse matrix.
    """

    count: int  # There are at most this many triplets.
    overhead = 0  # `batches` holds this many bytes of whole chunks besides its `memory`.
    listed = 0  # In a sound file, `count_listed` adds up to this over all the parts.

    @abstractmethod
    def batches(self, memory: int, part: Any = None) -> Iterator[Triplets]:
        """Every entry of the file or of one `part`, in any order and within `memory` bytes.

        Duplicates are to be summed.
        """

    def split(self, most: int) -> Sequence[Any]:
        """Cut the file into parts that tasks can read, or into none if it cannot be cut.

        A part should have at most `most` triplets, but that may be a guess.
        """
        return ()

    def count_listed(self, batch: Triplets) -> int:
        """Count the entries of `batch`, if no single part can tell whether any are missing."""
        return 0


def check_shape(shape: Shape, dtype: np.dtype, where: str) -> None:
    """Refuse a shape that a file claims, and that no NumPy array could have."""
    if len(shape) > _MOST_AXES:
        raise FormatError(f"{where}: the shape has {len(shape)} axes; give at most {_MOST_AXES}")
    is_natural = all(type(size) is int and size >= 0 for size in shape)
    if not is_natural or math.prod(filter(None, shape)) * max(1, dtype.itemsize) >= 2**63:
        raise FormatError(
            f"{where}: no array can have the shape {shape}; give sizes from 0 up that come to "
            "less than 2**63 bytes"
        )


def check_matrix_shape(shape: Shape, where: str) -> None:
    """Refuse a shape that a file claims, and that is not that of an importable matrix."""
    if len(shape) != 2:
        raise FormatError(
            f"{where}: the shape is {shape}, and sparse data must be a matrix; reshape it to two "
            "dimensions and write it again"
        )
    if not (0 <= shape[0] <= _MOST_ROWS and 0 <= shape[1] <= _MOST_COLUMNS):
        raise FormatError(
            f"{where}: the shape is {shape[0]} x {shape[1]}, and outcore reads from 0 to 2**36 "
            "rows and 2**40 columns; check the header"
        )
