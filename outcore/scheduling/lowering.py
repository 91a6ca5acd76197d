"""Lowering tensors within a session's budget, with the probes and imports that this needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from outcore.base.errors import BudgetError
from outcore.base.units import format_bytes
from outcore.graph.core.lowering import SMALL_GRAPH_BYTES, Planner, TaskLimits, TaskTooLargeError
from outcore.graph.core.node import Leaf, Node, Stage
from outcore.graph.core.retiling import count_moved_bytes, find_wasteful
from outcore.scheduling.identity.identify import inputs_of
from outcore.scheduling.planning.budget import Budget, count_unloaded_numba, free_memory
from outcore.scheduling.planning.fit import (
    DriverTooSmallError,
    Lowered,
    ProbeTooLargeError,
    fit_to_budget,
    refusal,
)
from outcore.scheduling.planning.lower import GraphPlanner, own_stage, result_stage
from outcore.scheduling.planning.placement import size_of
from outcore.scheduling.planning.schedule import check_size
from outcore.scheduling.run import Earlier, plan_run
from outcore.scheduling.session import Session
from outcore.scheduling.workspace import Workspace
from outcore.storage.source import Block
from outcore.storage.tiles.store import TileStore

# Given the lowered outputs, this chooses the stages that hold the run's results.
Ending = Callable[[GraphPlanner, list[Node]], Lowered]


def lower_graph(
    session: Session,
    outputs: Sequence[Node],
    ending: Ending,
    portable: bool,
    reserved: int = 0,
    pinned: TaskLimits | None = None,
    has_scratch: bool = True,
) -> Lowered:
    """Lower within the `pinned` limits, or else within the best ones for the budget."""

    def lower(limits: TaskLimits) -> Lowered:
        probe, fill = partial(_probe, session), partial(_fill, session)
        planner = GraphPlanner(limits, probe, fill, session.analyses)
        planner.check_driver = partial(_check_driver, session.budget)
        lowered = ending(planner, planner.lower(outputs))
        if has_scratch:
            lowered = _retile_if_cheaper(planner, ending, lowered)
        budget, held = session.budget, planner.loaded + planner.held_bytes
        lowered = replace(lowered, in_driver=lowered.in_driver + held)
        if budget.workers:
            return lowered
        # A probe or an analysis may have loaded Numba since the budget was taken.
        loads_numba = lowered.loads_numba or count_unloaded_numba() < budget.numba
        return replace(lowered, reserved=lowered.reserved + held, loads_numba=loads_numba)

    inputs = inputs_of(outputs)
    session.executor.load_libraries({name for data in inputs for name in data.libraries})
    budget = session.budget
    if pinned is None:
        lowered = fit_to_budget(outputs, lower, budget, session.options, portable, reserved)
    else:
        try:
            lowered = lower(pinned)
        except TaskTooLargeError as error:
            raise refusal(error.what, error.task_bytes, True, budget) from None
    if budget.workers:
        check_size(lowered.stages)
        _check_driver(budget, "the task graph", lowered.graph_bytes + lowered.in_driver)
    return lowered


def _retile_if_cheaper(planner: GraphPlanner, ending: Ending, lowered: Lowered) -> Lowered:
    if wasteful := find_wasteful(planner, lowered.stages):
        # Bytes tell neither what a server costs, nor what an import saves.
        is_due = any(isinstance(x, Leaf) and (x.sparse or x.source.is_on_server) for x in wasteful)
        with suppress(TaskTooLargeError):
            other = ending(planner, planner.lower_over_copies(wasteful))
            if is_due or count_moved_bytes(other.stages) < count_moved_bytes(lowered.stages):
                return other
    return lowered


def _check_driver(budget: Budget, what: str, size: int) -> None:
    """Raise unless this process can hold `size` bytes for `what`."""
    if not budget.workers and size > budget.room(compiled=False):
        raise DriverTooSmallError(what, size)
    if budget.workers and size > SMALL_GRAPH_BYTES and size > (free := free_memory()):
        raise BudgetError(
            f"{what} takes {format_bytes(size)} in the calling process, which has room for "
            f"{format_bytes(free)}; give that process more memory, or compute the result in parts"
        )


def end_in_stores(
    planner: Planner, roots: list[Node], stage_of: Callable[[Planner, Node], Stage] = own_stage
) -> Lowered:
    """The ending of a run whose results each become a store."""
    stages = {root: stage_of(planner, root) for root in roots}
    results = [stages[root] for root in roots]
    return Lowered(planner.limits, [*results], results, 0)


def lower_for_gathering(
    session: Session, outputs: Sequence[Node], held: int = 0, to_pydata: bool = True
) -> Lowered:
    """Lower a run whose results come to this process, which already holds `held` bytes.

    With `to_pydata`, sparse results will be handed to pydata/sparse, which loads Numba.
    """

    def ending(planner: Planner, roots: list[Node]) -> Lowered:
        lowered = _end_in_memory(session, planner, roots)
        _check_gatherable(session, gathered := _gathered_bytes(lowered))
        loads_numba = to_pydata and not on_cluster and any(root.sparse for root in roots)
        return replace(
            lowered,
            reserved=lowered.reserved + held,
            in_driver=gathered + held,
            loads_numba=loads_numba,
        )

    size = sum(each.size * each.dtype.itemsize for each in set(outputs) if not each.sparse)
    _check_gatherable(session, size)
    on_cluster = bool(session.budget.workers)
    # Workers on other hosts would not see this one's temporary folder.
    has_scratch = not on_cluster or session.options.scratch is not None
    reserved = 0 if on_cluster else size + held
    return lower_graph(session, outputs, ending, on_cluster, reserved, has_scratch=has_scratch)


def _end_in_memory(session: Session, planner: Planner, roots: list[Node]) -> Lowered:
    pairs = {root: result_stage(planner, root) for root in roots}
    lowered = Lowered(planner.limits, [pairs[r][0] for r in roots], [pairs[r][1] for r in roots], 0)
    return (
        lowered if session.budget.workers else replace(lowered, reserved=_gathered_bytes(lowered))
    )


def _gathered_bytes(lowered: Lowered) -> int:
    def copies(stage: Stage) -> int:  # Sparse tiles are copied when they are joined.
        return 1 if not stage.sparse else 2 if stage.layout.grid.counts[1] == 1 else 4

    return sum(size_of(stage) * copies(stage) for stage in set(lowered.results))


def _check_gatherable(session: Session, size: int) -> None:
    room = free_memory() if session.budget.workers else session.budget.room(compiled=False)
    if size > room:
        raise BudgetError(
            f"compute: the result takes {format_bytes(size)}, and this process has room for "
            f"{format_bytes(room)}; write it to a file with oc.save, or compute a part of it"
        )


@contextmanager
def _find_real_session(session: Session) -> Iterator[Session]:
    """If the cluster is only imagined, this process does the work that planning needs."""
    if not session.options.workers:
        yield session
        return
    here = Session(replace(session.options, workers=None, threads=None, memory=None))
    try:
        yield here
    finally:
        here.remove_scratch()


def _check_fits(session: Session, what: str, lowered: Lowered) -> None:
    if not lowered.concurrency(session.budget):
        size = lowered.task_bytes + lowered.count_beside(session.budget)
        raise ProbeTooLargeError(what, size, lowered.compiled)


def _probe(session: Session, planner: Planner, target: Node) -> Block:
    with _find_real_session(session) as real:
        lowered = _end_in_memory(real, planner, [target])
        _check_fits(real, f"planning {target.name}", lowered)
        run = plan_run(real, lowered)
        run.execute(is_probe=True)
        return run.gather()[0]


def _fill(
    session: Session, planner: Planner, home: Workspace, stage: Stage, store: TileStore
) -> None:
    with _find_real_session(session) as real:
        _check_fits(real, stage.name, lowered := Lowered(planner.limits, [stage], [stage], 0))
        earlier = Earlier({stage: real.executor.discard_unsound(store)})
        run = plan_run(real, lowered, [stage], lambda _: store, lambda _: earlier)
        run.execute([home], is_probe=True)
