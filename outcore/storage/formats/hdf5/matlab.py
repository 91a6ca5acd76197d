"""MATLAB's .mat files of version 7.3, which are HDF5 with each array's axes reversed."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.errors import UnsupportedError
from outcore.storage.files.location import Location
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.compressed import Compressed, SourceVector
from outcore.storage.formats.derived import Transposed
from outcore.storage.formats.groups import Item, label_of
from outcore.storage.formats.hdf5.datasets import Hdf5Dataset, Hdf5Groups, open_file
from outcore.storage.formats.in_memory.arrays import MemorySparse
from outcore.storage.source import Data, Source

_INTEGERS = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_NUMERIC = {"double", "single", "logical", *_INTEGERS}


def _read_class(found: Any) -> str:
    name = found.attrs.get("MATLAB_class", b"")
    return name.decode("latin-1") if isinstance(name, bytes) else str(name)


class _MatlabDataset(Hdf5Dataset):
    """Complex numbers are stored as records, and logical values as bytes."""

    def _choose_dtype(self, dataset: Any) -> Any:
        if dataset.dtype.names == ("real", "imag"):
            return np.result_type(dataset.dtype["real"], np.complex64)
        is_logical = (_read_class(dataset) or _read_class(dataset.parent)) == "logical"
        return bool if is_logical else dataset.dtype

    def _decode(self, stored: np.ndarray) -> np.ndarray:
        if stored.dtype.names is None:
            return stored
        values = np.empty(stored.shape, self.dtype)
        values.real, values.imag = stored["real"], stored["imag"]
        return values


class _MatlabVariables(Hdf5Groups):
    """The variables of a file. A struct is a group, so its fields have keys such as "s/x"."""

    def find(self, key: str) -> Item | None:
        if (item := super().find(key)) is None or key not in self.opened:
            return item
        return Item(_read_class(self.opened[key]) in _NUMERIC, {})

    def children(self, key: str) -> list[str]:
        is_struct = not key or _read_class(self.opened[key]) == "struct"
        names = super().children(key) if is_struct else []
        return [name for name in names if not name.startswith("#")]

    def explain_absence(self, key: str) -> None:
        if key in self.opened and (kind := _read_class(self.opened[key])) not in ("", "struct"):
            raise UnsupportedError(
                f"{label_of(self.location, key)} has the MATLAB class {kind}; save it as a "
                "numeric or logical array"
            )

    def open_tensor(self, key: str, item: Item) -> Data:
        found = self.opened[key]
        if "MATLAB_sparse" in found.attrs:
            return self._open_columns(key, found)
        if found.attrs.get("MATLAB_empty"):
            raise UnsupportedError(f"{label_of(self.location, key)} is empty; choose another key")
        return Transposed(_MatlabDataset(self.file, key, self.opened))

    def _open_columns(self, key: str, group: Any) -> Data:
        shape = int(group.attrs["MATLAB_sparse"]), group["jc"].size - 1
        if "data" not in group:  # MATLAB leaves out the vectors of a matrix that has no entries.
            dtype = bool if _read_class(group) == "logical" else float
            return MemorySparse(sp.csr_array(shape, dtype=dtype))
        parts: list[Source] = [
            _MatlabDataset(self.file, f"{key}/data", self.opened),
            *(Hdf5Dataset(self.file, f"{key}/{name}", self.opened) for name in ("ir", "jc")),
        ]
        values, indices, offsets = map(SourceVector, parts)
        label = label_of(self.location, key)
        matrix = Compressed(self.location, label, shape, values, indices, offsets, 1)
        matrix.overhead += max(part.overhead for part in parts)
        return matrix


def open_matlab(location: Location, key: str | None) -> Data:
    """Open the variable that `key` names, with the shape that it has in MATLAB."""
    file = OpenedFile.record(location)
    with open_file(location, file.stat.size) as opened:
        return _MatlabVariables(file, opened).open(key)
