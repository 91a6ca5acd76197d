"""Telling whether something that was kept between calls still has the value that it stands for."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from outcore.graph.core.node import Node
from outcore.scheduling.identity.identify import (
    hash_function,
    inputs_of,
    list_functions,
    mark_input,
)
from outcore.storage.source import Data


class Snapshot:
    """The state of all that some nodes depend on, except the `ignored` inputs."""

    def __init__(self, nodes: Sequence[Node], ignored: Collection[Data] = ()) -> None:
        self._inputs = [data for data in inputs_of(nodes) if data not in ignored]
        self._functions = list_functions(nodes)
        self.renew()

    def renew(self) -> None:
        """Take the present state as the one to compare with."""
        self._state = self.marks, _, functions = self._observe()
        reasons = [*(data.untracked for data in self._inputs), *(why for *_, why in functions)]
        self.untracked: str | None = next(filter(None, reasons), None)

    def has_changed(self) -> bool:
        """Whether a change can be seen. One of an `untracked` dependency cannot."""
        return bool(self._inputs or self._functions) and self._observe() != self._state

    def _observe(self) -> tuple[dict[Data, list[str]], list[object], list[Any]]:
        marks = {data: mark_input(data) for data in self._inputs}
        signatures = [data.read_signature() for data in self._inputs]
        return marks, signatures, list(map(hash_function, self._functions))
