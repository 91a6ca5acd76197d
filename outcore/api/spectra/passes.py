"""Running the steps of an iteration within one budget, and keeping what they give."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from outcore.api.core.options import new_session
from outcore.api.running.calls import plan, save
from outcore.api.tensor import Tensor
from outcore.base.errors import BudgetError, InputChangedError, OutputExistsError
from outcore.base.traversal import ancestors
from outcore.base.units import format_bytes
from outcore.graph.core.leaves import Constant
from outcore.graph.core.materialize import is_light
from outcore.graph.core.node import Fused, Leaf
from outcore.graph.custom.ops import Pairwise
from outcore.scheduling import computing
from outcore.scheduling.planning.budget import for_this_process
from outcore.storage.files.locate import locate

Array = Any  # This is a NumPy array if it fits in memory, and otherwise a stored tensor.
_NEGLIGIBLE_BYTES = 2**20


class Passes:
    """Runs an iteration's steps, and counts the memory that this process holds between them.

    With a `checkpoint` folder, each step is saved there, so a later call skips it.
    """

    def __init__(self, op: str, options: Mapping[str, Any], checkpoint: Any) -> None:
        session = new_session(op, options)
        self.op, self._options, self._numbers = op, dict(options), itertools.count()
        self._folder = None if checkpoint is None else locate(checkpoint, op=op).path
        self._is_local, self._memory = not session.budget.workers, session.budget.memory
        # On a cluster, this process runs no kernel, and keeps to the same `memory` as a worker.
        own = session.budget if self._is_local else for_this_process(session.options)
        self._room = own.room(compiled=self._is_local)
        self._held = 0

    def fits(self, size: int) -> bool:
        """Whether this process can hold `size` more bytes, and leave enough for the tasks."""
        return self._held + size <= 0.6 * self._room

    def require(self, size: int) -> None:
        """Refuse to hold `size` more bytes in this process if they exceed the budget."""
        if self._held + size > max(self._room, _NEGLIGIBLE_BYTES):
            raise BudgetError(
                f"{self.op}: k is so near the size of the matrix that the calling process must "
                f"hold {format_bytes(size)}, which the budget has no room for; lower k, or raise "
                "memory"
            )

    def reserve(self, size: int) -> None:
        """Leave `size` more bytes of the budget, or fewer if it is negative, out of later runs."""
        self._held += size
        if self._is_local:
            self._options["memory"] = max(1, self._memory - self._held)

    def estimate_seconds(self, tensor: Tensor) -> float:
        """Return the planner's estimate for computing `tensor`."""
        return plan(tensor, **self._options).seconds

    def load(self, value: Array) -> np.ndarray:
        """Compute `value` into memory."""
        if not isinstance(value, Tensor):
            return value
        return (self.store(value) if self._folder else value).compute(**self._options)

    def store(self, tensor: Tensor) -> Tensor:
        """Compute `tensor` onto the disk. The result does not keep earlier steps alive."""
        if self._folder is None:
            session = new_session(self.op, self._options)
            return Tensor(Constant(computing.persist(session, [tensor._node])[0]))
        path = f"{self._folder}/step-{next(self._numbers)}.zarr"
        try:
            saved: Any = save(tensor, path, **self._options)
        except (OutputExistsError, InputChangedError, BudgetError):
            # The step is that of another matrix or call, or was begun in a larger budget.
            saved = save(tensor, path, overwrite=True, **self._options)
        return Tensor(Constant(saved._node.data))

    def prepare(self, tensor: Tensor) -> Tensor:
        """Return `tensor` in a form that is cheap to read in every step."""
        nodes = list(ancestors([tensor._node]))
        if any(isinstance(each, Pairwise) for each in nodes):
            return tensor  # Its matrix may be too large for any disk.
        is_view = all(isinstance(each, Fused | Leaf) for each in nodes) and is_light(tensor._node)
        uploaded = (x for x in nodes if isinstance(x, Leaf) and x.data.location is None)
        is_uploaded = any(
            2 * x.size > tensor.size and not (self._is_local and x.data.is_resident)
            for x in uploaded
        )
        is_decoded = any(isinstance(x, Leaf) and x.data.is_csr for x in nodes)
        return tensor if is_view and not is_uploaded and not is_decoded else self.store(tensor)
