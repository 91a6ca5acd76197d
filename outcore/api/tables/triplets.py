"""Sparse matrices from lists of their entries."""

from __future__ import annotations

from typing import Any, Unpack

import numpy as np

from outcore.api.core.conversion import TensorLike, as_nodes, as_shape
from outcore.api.core.options import RunOptions, new_session
from outcore.api.tables.files import as_source
from outcore.api.tensor import Tensor
from outcore.base.dtypes import REAL, check_dtype
from outcore.base.errors import InvalidArgumentError
from outcore.graph.core.leaves import Constant
from outcore.graph.reductions.op import reduce
from outcore.kernels.reductions.declared import MAX
from outcore.scheduling import computing
from outcore.storage.formats.tables.triplets import TripletVectors


def from_triplets(
    rows: TensorLike,
    columns: TensorLike,
    values: TensorLike = None,
    shape: Any = None,
    **options: Unpack[RunOptions],
) -> Tensor:
    """The sparse matrix that has `values[i]`, or else 1.0, at `(rows[i], columns[i])`.

    Positions are whole numbers from 0, and repeated ones are summed. The entries are sorted on disk
    when the matrix is first used. Without `shape` the positions are read at once, and a vector that
    is an expression is computed at once, with the options of `compute`.

    >>> oc.from_triplets([0, 1, 1], [2, 0, 0], [5, 3, 4]).todense().compute()
    array([[0, 0, 5],
           [7, 0, 0]])
    """
    op = "from_triplets"
    session = new_session(op, options)
    vectors = as_nodes(op, rows, columns, *([] if values is None else [values]))
    if vectors[0].ndim != 1 or len({each.shape for each in vectors}) > 1:
        shapes = ", ".join(str(each.shape) for each in vectors)
        raise InvalidArgumentError(f"{op}: the shapes are {shapes}; give vectors of one length")
    for name, each in zip(("rows", "columns"), vectors, strict=False):
        check_dtype(op, f"the dtype of the {name}", each.dtype, REAL)
    first, second, *rest = (as_source(each, session) for each in vectors)
    if shape is None and vectors[0].size:
        largest = computing.compute(session, [reduce(Constant(x), MAX) for x in (first, second)])
        # A NaN is refused, with its place, when the entries are read.
        shape = [max(0, int(each) + 1) if np.isfinite(each) else 1 for each in largest]
    sizes = (0, 0) if shape is None else as_shape(shape, op)
    return Tensor(Constant(TripletVectors(first, second, rest[0] if rest else None, sizes)))
