"""The index and value arrays of a sparse matrix in a file, each read from start to end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from outcore.base.errors import FormatError
from outcore.base.regions import round_up
from outcore.storage.source import Source

Take = Callable[[int], np.ndarray]


class Vector(ABC):
    label: str
    size: int
    dtype: np.dtype
    overhead = 0  # the bytes that reading holds besides the elements asked for

    @abstractmethod
    def fingerprint(self) -> str: ...

    @abstractmethod
    def reading(self) -> AbstractContextManager[Take]:
        """A function that gives the next so many elements."""


class SourceVector(Vector):
    """Decodes each chunk of a one-dimensional source once."""

    def __init__(self, source: Source) -> None:
        if len(source.shape) != 1:
            raise FormatError(f"{source.label} has shape {source.shape}, and must be a vector")
        self.source, self.label = source, source.label
        self.size, self.dtype = source.shape[0], source.dtype
        self.overhead = 2 * min(source.grain[0], self.size) * self.dtype.itemsize

    def fingerprint(self) -> str:
        return self.source.fingerprint()

    @contextmanager
    def reading(self) -> Iterator[Take]:
        held, position = np.empty(0, self.dtype), 0

        def take(count: int) -> np.ndarray:
            nonlocal held, position
            out, filled = np.empty(count, self.dtype), min(count, len(held))
            out[:filled], held = held[:filled], held[filled:]
            if missing := count - filled:
                stop = min(round_up(position + missing, self.source.grain[0]), self.size)
                held, position = self.source.read((range(position, stop),)), stop
                out[filled:], held = held[:missing], held[missing:]
            return out

        yield take
