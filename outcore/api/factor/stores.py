"""Saving a `Factor`, and opening one. A store's note "factor" says that it holds one."""

from __future__ import annotations

from dataclasses import replace

from outcore.api.factor.factor import Factor, LowRankFactor, SparseFactor
from outcore.base.errors import InvalidArgumentError
from outcore.graph.core.leaves import Constant
from outcore.graph.core.node import Node
from outcore.graph.linalg.cholesky.low_rank.op import LowRankCholesky
from outcore.graph.linalg.cholesky.low_rank.records import is_low_rank
from outcore.graph.linalg.cholesky.op import Cholesky
from outcore.graph.linalg.cholesky.sparse.op import SparseCholesky
from outcore.scheduling.jobs.outputs import Output, output_for
from outcore.scheduling.jobs.save import Notes
from outcore.storage.files.location import Location
from outcore.storage.formats.registry import ZARR, choose_output_format
from outcore.storage.tiles.packed import RecordStore


def describe_output(
    factor: Factor, root: Node, location: Location, format: str | None, key: str | None
) -> tuple[Output, Notes]:
    """Return the output and the notes for saving `factor`, whose node is `root`."""
    if (chosen := choose_output_format(location, format)) is not ZARR:
        raise InvalidArgumentError(
            f"save: {chosen.name} cannot hold a Factor; save to .zarr, or save its .lower and "
            "its .permutation"
        )
    output = replace(
        output_for(root, location, format, key, is_plain=False), sparse=factor._kind != "dense"
    )
    return output, Notes((), ("factor",), lambda: {"factor": {"size": factor.shape[0]}})


def open_factor(stored: Constant, origin: Node | None = None) -> Factor:
    """Return the factor that a store holds. If the op that made it is given, `error` works."""
    kind = Factor
    if isinstance(stored.data, RecordStore):
        kind = LowRankFactor if is_low_rank(stored.data.fields) else SparseFactor
    matrix = origin.a if isinstance(origin, Cholesky | SparseCholesky | LowRankCholesky) else None
    return kind(stored, stored.data.notes["factor"]["size"], matrix)
