"""A matrix as SciPy's iterative solvers use it: many products, each planned only once."""

from __future__ import annotations

from typing import Any

import numpy as np

from outcore.api.core.options import new_session
from outcore.base.dtypes import as_dtype
from outcore.base.errors import InvalidArgumentError
from outcore.graph.array.elementwise import adjoint
from outcore.graph.core.leaves import Parameter
from outcore.graph.core.node import Node
from outcore.graph.linalg.matmul.op import matmul
from outcore.scheduling.compiling import Operands, PlannedCall
from outcore.scheduling.options import Options
from outcore.storage.formats.in_memory.arrays import Argument

_MOST_PLANS = 8


class Operator:
    """Computes the matrix once, and keeps a planned product for each shape and dtype of vector."""

    def __init__(self, matrix: Node) -> None:
        self._matrix = matrix
        self._options: Options | None = None
        self._operands: Operands | None = None
        self._runs: dict[Any, PlannedCall] = {}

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

    def _find_run(self, op: str, columns: np.ndarray, is_adjoint: bool) -> PlannedCall:
        session, matrix = new_session(op, {"progress": False}), self._matrix
        if not self._operands or session.options != self._options or self._operands.are_stale():
            self._runs, self._operands = {}, None  # The old copy goes before a new one is made.
            self._operands, self._options = Operands(session, [matrix]), session.options
        key = columns.shape, columns.dtype, is_adjoint
        if key not in self._runs or self._runs[key].is_stale():
            vectors = Parameter(Argument(columns.shape, as_dtype(columns.dtype, op)))
            # Written this way, the matrix itself is the fixed operand in both directions.
            product = (
                adjoint(matmul(adjoint(vectors), matrix)) if is_adjoint else matmul(matrix, vectors)
            )
            while len(self._runs) >= _MOST_PLANS:
                del self._runs[next(iter(self._runs))]
            self._runs[key] = PlannedCall(session, [product], [vectors], self._operands)
        return self._runs[key]
