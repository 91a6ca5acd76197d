"""Telling whether something that was kept between calls still has the value that it stands for."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from outcore.graph.core.node import Node
from outcore.scheduling.identity.identify import hash_function, inputs_of, list_functions
from outcore.storage.files.location import ZARR_METADATA_NAMES
from outcore.storage.source import Data
from outcore.storage.tiles.store import TileStore


class Snapshot:
    """The state of all that some nodes depend on. The `private` data cannot change."""

    def __init__(self, nodes: Sequence[Node], private: Collection[Data] = ()) -> None:
        self._inputs = [data for data in inputs_of(nodes) if data not in private]
        self._functions = list_functions(nodes)
        self._state, self.untracked = self._observe()

    def has_changed(self) -> bool:
        """Whether a change can be seen. One of an `untracked` dependency cannot."""
        return bool(self._state) and self._observe()[0] != self._state

    def _observe(self) -> tuple[list[object], str | None]:
        functions = list(map(hash_function, self._functions))
        state: list[object] = [*functions, *(data.fingerprint() for data in self._inputs)]
        # A store that was replaced shows that when it is read, and a copy of it is read instead.
        stored = (getattr(data, "stored", data) for data in self._inputs)  # Some are decoded.
        stores = (data.location for data in stored if isinstance(data, TileStore))
        state += [store.signature(ZARR_METADATA_NAMES) for store in stores]
        reasons = [
            *(data.untracked for data in self._inputs),
            *(untracked for *_, untracked in functions),
        ]
        return state, next(filter(None, reasons), None)
