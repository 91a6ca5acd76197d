"""Telling whether something that was kept between calls still has the value that it stands for."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from outcore.graph.core.node import Node
from outcore.scheduling.identity.identify import Identity, digest, fingerprints, identify
from outcore.storage.files.location import ZARR_METADATA_NAMES
from outcore.storage.source import Data
from outcore.storage.tiles.store import TileStore


class Snapshot:
    """The state of all that some nodes depend on. The `private` data cannot change."""

    def __init__(self, nodes: Sequence[Node], private: Collection[Data] = ()) -> None:
        self._nodes, self._private = nodes, private
        self._identity = self._identify() if nodes else None
        self.doubt = self._identity.doubt if self._identity else None

    def has_changed(self) -> bool:
        """Whether a change can be seen. With a `doubt`, there may be one that cannot."""
        return self._identity is not None and self._identify() != self._identity

    def _identify(self) -> Identity:
        return identify(self._nodes, (), self._mark)

    def _mark(self, inputs: Sequence[Data]) -> list[list[str]]:
        watched = [data for data in inputs if data not in self._private]
        # A store that was replaced shows that when it is read, and a copy of it is read instead.
        stores = [data.location for data in watched if isinstance(data, TileStore)]
        signatures = [store.signature(ZARR_METADATA_NAMES) for store in stores]
        return [*fingerprints(watched), [digest(signatures)]]
