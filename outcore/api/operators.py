"""A matrix as SciPy's iterative solvers use it: many products, each planned only once."""

from __future__ import annotations

from typing import Any

import numpy as np

from outcore.api.conversion import new_session
from outcore.base.dtypes import as_dtype
from outcore.base.errors import InvalidArgumentError
from outcore.graph.array.elementwise import adjoint
from outcore.graph.core.leaves import Parameter
from outcore.graph.core.node import Node
from outcore.graph.linalg.matmul.op import matmul
from outcore.scheduling.compiling import CompiledRun, settle_operand
from outcore.scheduling.options import Options
from outcore.storage.formats.arrays import Argument

_MOST_PLANS = 8


class Operator:
    """Holds one settled copy of the matrix, and a plan for each kind of argument."""

    def __init__(self, matrix: Node) -> None:
        self._matrix, self._settled, self._held = matrix, matrix, 0
        self._options: Options | None = None
        self._runs: dict[Any, CompiledRun] = {}

    def multiply(self, op: str, vectors: Any, is_adjoint: bool) -> np.ndarray:
        """Return the product of the matrix, or of its adjoint, with a vector or with columns."""
        array, shape = np.asarray(vectors), self._matrix.shape
        if len(shape) != 2 or array.ndim not in (1, 2) or len(array) != shape[not is_adjoint]:
            raise InvalidArgumentError(
                f"{op}: a tensor of shape {shape} cannot take an array of shape {array.shape}; "
                "give a matrix one element for each of its columns, or its adjoint for each row"
            )
        columns = array if array.ndim == 2 else array[:, np.newaxis]
        (product,) = self._find_run(op, columns, is_adjoint)([columns])
        return product if array.ndim == 2 else product[:, 0]

    def _find_run(self, op: str, columns: np.ndarray, is_adjoint: bool) -> CompiledRun:
        session = new_session(op, {"progress": False})
        if session.options != self._options:
            self._runs, self._options, self._settled = {}, None, self._matrix  # This frees memory.
            self._settled, self._held = settle_operand(session, self._matrix)
            self._options = session.options
        if (key := (columns.shape, columns.dtype, is_adjoint)) not in self._runs:
            vectors = Parameter(Argument(columns.shape, as_dtype(columns.dtype, op)))
            # Written this way, the matrix itself is the fixed operand in both directions.
            left, right = (
                (adjoint(vectors), self._settled) if is_adjoint else (self._settled, vectors)
            )
            product = adjoint(matmul(left, right)) if is_adjoint else matmul(left, right)
            while len(self._runs) >= _MOST_PLANS:
                del self._runs[next(iter(self._runs))]
            self._runs[key] = CompiledRun(session, [product], [vectors], self._held)
        return self._runs[key]
