"""A tensor as a Dask array. Its ops run, within their budget, when that array is computed."""

from __future__ import annotations

import pickle
import uuid
import weakref
from typing import Any

import numpy as np
import scipy.sparse as sp

from outcore.base.regions import Grid
from outcore.base.sparse_arrays import to_pydata
from outcore.graph.core.lowering import Planner
from outcore.graph.core.materialize import fused_behind, materialize
from outcore.graph.core.node import Node, Stage
from outcore.graph.core.reader import Reader
from outcore.graph.gradients.origins import Lineage
from outcore.scheduling.identity.identify import inputs_of
from outcore.scheduling.leases import GraphLease
from outcore.scheduling.lowering import lower_graph
from outcore.scheduling.planning.fit import Lowered
from outcore.scheduling.run import plan_run
from outcore.scheduling.running.dask_graph import DaskGraph
from outcore.scheduling.running.programs import pickle_stage
from outcore.scheduling.session import Session


class _Blocks:
    """Reads the array's blocks, and keeps what they rest on while a Dask graph refers to it."""

    def __init__(self, code: bytes, grid: Grid, keeper: GraphLease) -> None:
        self.code, self.grid, self.keeper = code, grid, keeper

    def __call__(self, finished: None, block_id: tuple[int, ...] = ()) -> Any:
        root, places = pickle.loads(self.code)
        with np.errstate(all="ignore"):
            block = Reader(places.__getitem__).read(root, self.grid.region(block_id or ()))
        return to_pydata(block) if root.sparse else np.array(block)


# Each array that a Dask graph still holds has its name here, and what it was computed from.
_EXPORTS: weakref.WeakKeyDictionary[_Blocks, tuple[str, Lineage]] = weakref.WeakKeyDictionary()


def find_exported(array: Any) -> list[Lineage]:
    """List the lineages of the tensors that a Dask array is computed from."""
    layers = array.dask.layers
    lineages = [lineage for name, lineage in list(_EXPORTS.values()) if name in layers]
    # `dask.array.from_array` keeps its argument in a layer of its own.
    given = (layers[name].get(name) for name in layers if str(name).startswith("original-"))
    return lineages + [Lineage([each._node]) for each in given if hasattr(each, "_as_operand")]


def to_dask(session: Session, output: Node) -> Any:
    """A Dask array whose graph holds the tasks that make `output`."""
    import dask.array as da
    from dask.delayed import Delayed

    grids: list[Grid] = []

    def end_in_blocks(planner: Planner, roots: list[Node]) -> Lowered:
        """Dask's own tasks evaluate what is fused into the result, so only stages are run."""
        grids.append(materialize(planner, roots[0]).layout.grid)
        read = [each for each in fused_behind(roots[0]) if isinstance(each, Stage)]
        return Lowered(planner.limits, roots, read, 0)

    if not output.size:
        return da.zeros(output.shape, dtype=output.dtype)
    try:
        lowered = lower_graph(session, [output], end_in_blocks, portable=True)
        planned = plan_run(session, lowered, stored=lowered.stages, is_exported=True)
        planned.set_up(planned.schedule.places)
    finally:
        lease = session.hand_over_scratch()
    schedule = planned.schedule
    (root,), grid, run = lowered.roots, grids[-1], uuid.uuid4().hex[:12]
    tasks, keys = DaskGraph(schedule, planned.memory).make_tasks(run, schedule.places)
    finished = Delayed(keys[-1], tasks)
    read = {stage: schedule.places[stage] for stage in lowered.results}
    code = pickle_stage((root, read), None, schedule.places)
    blocks = _Blocks(
        code, grid, GraphLease([lease, *inputs_of(lowered.roots)], session.options.client)
    )
    empty = np.empty((0,) * root.ndim, root.dtype)
    name = f"{root.name}-{len(schedule.places)}x{run}"
    _EXPORTS[blocks] = name, Lineage([output])
    return da.map_blocks(
        blocks,
        finished,
        name=name,
        chunks=tuple(tuple(np.diff(grid.edges(axis)).tolist()) for axis in range(root.ndim)),
        dtype=root.dtype,
        meta=to_pydata(sp.csr_array(empty)) if root.sparse else empty,
    )
