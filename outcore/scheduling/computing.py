"""Runs whose results live in memory or in scratch: compute, persist and plan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from outcore.base.errors import BudgetError
from outcore.base.regions import whole
from outcore.base.units import format_bytes
from outcore.graph.core.lowering import Planner, TaskLimits, TaskTooLargeError
from outcore.graph.core.node import Node, Stage
from outcore.graph.core.reader import Reader
from outcore.scheduling.disks import name_io_errors
from outcore.scheduling.jobs.identity import check_unchanged, digest, fingerprints, inputs_of
from outcore.scheduling.leases import Lease
from outcore.scheduling.planning.budget import free_memory
from outcore.scheduling.planning.fit import Lowered, fit_to_budget
from outcore.scheduling.planning.lower import GraphPlanner, own_stage, result_stage
from outcore.scheduling.planning.placement import size_of
from outcore.scheduling.planning.summary import PlanData
from outcore.scheduling.session import Session
from outcore.scheduling.workspace import Workspace
from outcore.storage.importing.run import import_entries
from outcore.storage.source import Block, Entries, Source
from outcore.storage.tiles import metadata
from outcore.storage.tiles.store import TileStore


def title_of(plan: PlanData) -> str:
    """A run goes by the name of its costliest op."""
    return max(plan.stages, key=lambda stage: stage.seconds).name.removesuffix("_partial")


def new_planner(
    session: Session, limits: TaskLimits, imports: Workspace | None = None
) -> GraphPlanner:
    store = partial(_imported, imports or session.scratch)
    return GraphPlanner(limits, partial(_probe, session), store)


def _imported(workspace: Workspace, planner: Planner, entries: Entries) -> Source:
    job = digest(entries.label, entries.fingerprint(), planner.max_tile)
    folder = workspace.folder / f"import-{job}"
    workspace.claim()
    store = metadata.open_store(folder)
    if store is not None and all(map(store.is_sound, store.layout.tiles())):
        return store
    folder.remove()
    sizes = planner.memory, planner.sparse_entries, planner.max_tile
    return import_entries(entries, folder, job, *sizes)


def _probe(session: Session, planner: Planner, target: Node) -> Block:
    session = session if not session.options.workers else _without_cluster(session)
    lowered = _for_gathering(session, planner, [target], 0)
    if not lowered.concurrency(session.budget):
        raise TaskTooLargeError(f"planning {target.name}", lowered.task_bytes + lowered.reserved)
    return _gathered(session, lowered, is_probe=True)[0]


def _without_cluster(session: Session) -> Session:
    here = Session(replace(session.options, workers=None, threads=None, memory=None))
    here.scratch = session.scratch
    return here


def _for_gathering(session: Session, planner: Planner, roots: list[Node], loaded: int) -> Lowered:
    pairs = {root: result_stage(planner, root) for root in roots}
    views, stages = ([pairs[root][which] for root in roots] for which in (0, 1))
    size = sum(map(_gathered_bytes, set(stages)))  # type: ignore[arg-type]
    reserved = 0 if session.budget.workers else size + loaded
    if session.budget.workers:
        _check_gatherable(session, size)
    return Lowered(planner.limits, views, stages, reserved)  # type: ignore[arg-type]


def _gathered_bytes(stage: Stage) -> int:
    if not stage.sparse:
        return size_of(stage)
    return size_of(stage) * (2 if stage.layout.grid.counts[1] == 1 else 4)  # joining copies


def _check_gatherable(session: Session, size: int) -> None:
    room = free_memory() if session.budget.workers else session.budget.room(compiled=False)
    if size > room:
        raise BudgetError(
            f"compute: the result takes {format_bytes(size)}, and this process has room for "
            f"{format_bytes(room)}; write it to a file with oc.save, or compute a part of it"
        )


def _gathered(session: Session, lowered: Lowered, is_probe: bool = False) -> list[Block]:
    prepared = replace(session.prepare(lowered), is_probe=is_probe)
    session.execute(title_of(prepared.plan), prepared, [session.scratch])
    reader = Reader(prepared.schedule.places.__getitem__)

    def value(root: Node, stage: Stage) -> Block:
        if root.sparse and not root.size:
            return sp.csr_array(root.shape, dtype=root.dtype)
        block = reader.read(root, whole(root.shape))
        # A sparse tile may share its buffers with the matrix that it was cut from.
        return block.copy() if root.sparse and stage.tile_count == 1 else block

    return list(map(value, lowered.roots, lowered.results))


@contextmanager
def guarded(session: Session, outputs: Sequence[Node]) -> Iterator[None]:
    """Removes the scratch at the end, and raises if an input file changed meanwhile."""
    try:
        with name_io_errors():
            files = [data for data in inputs_of(outputs) if data.location is not None]
            before = fingerprints(files)
            yield
            check_unchanged(files, before)
    finally:
        if "scratch" in vars(session):
            session.scratch.remove()


def compute(session: Session, outputs: Sequence[Node]) -> list[np.ndarray | sp.csr_array]:
    def lower(limits: TaskLimits) -> Lowered:
        planner = new_planner(session, limits)
        lowered = _for_gathering(session, planner, planner.lower(outputs), planner.loaded)
        if not session.budget.workers:
            _check_gatherable(session, lowered.reserved - planner.loaded)
        return lowered

    if not outputs:
        return []
    budget = session.budget
    size = sum(each.size * each.dtype.itemsize for each in set(outputs) if not each.sparse)
    _check_gatherable(session, size)
    with guarded(session, outputs):
        portable, reserved = bool(budget.workers), 0 if budget.workers else size
        return _gathered(
            session, fit_to_budget(outputs, lower, budget, session.options, portable, reserved)
        )


def lower_for_storing(
    session: Session,
    outputs: Sequence[Node],
    imports: Workspace | None,
    stage_of: Callable[[Planner, Node], Stage],
    limits: TaskLimits,
) -> Lowered:
    planner = new_planner(session, limits, imports)
    roots = planner.lower(outputs)
    stages = {root: stage_of(planner, root) for root in roots}
    results = [stages[root] for root in roots]
    return Lowered(limits, [*results], results, 0 if session.budget.workers else planner.loaded)


def fitted_for_storing(session: Session, outputs: Sequence[Node], portable: bool) -> Lowered:
    lower = partial(lower_for_storing, session, outputs, None, own_stage)
    return fit_to_budget(outputs, lower, session.budget, session.options, portable)


def plan(session: Session, outputs: Sequence[Node]) -> PlanData:
    """The plan for saving `outputs`."""
    with guarded(session, outputs):
        lowered = fitted_for_storing(session, outputs, portable=True)
        return session.prepare(lowered, stored=lowered.stages).plan


def persist(session: Session, outputs: Sequence[Node]) -> list[TileStore]:
    """Stores in scratch that last as long as they are referred to."""
    with guarded(session, outputs):
        lowered = fitted_for_storing(session, outputs, portable=bool(session.budget.workers))
        prepared = session.prepare(lowered, stored=lowered.results)
        session.execute(title_of(prepared.plan), prepared, [session.scratch])
        places = [prepared.schedule.places[stage] for stage in lowered.results]
        stores = [metadata.finish(place) for place in places]  # type: ignore[arg-type]
        scratch = vars(session).pop("scratch")
        for name in scratch.folder.children():
            if name.startswith("import-"):
                (scratch.folder / name).remove()
        lease = Lease(scratch)
        for store in stores:
            store.lease = lease
        return stores
