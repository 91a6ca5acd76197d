"""Runs whose results live in memory or in scratch: compute, persist and plan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from outcore.graph.core.node import Node
from outcore.scheduling.disks import name_io_errors
from outcore.scheduling.identity.identify import Marks, check_unchanged, inputs_of, mark_input
from outcore.scheduling.lowering import end_in_stores, lower_for_gathering, lower_graph
from outcore.scheduling.planning.summary import PlanData
from outcore.scheduling.run import PlannedRun, plan_run
from outcore.scheduling.session import Session
from outcore.storage.source import Block, Data
from outcore.storage.tiles import metadata
from outcore.storage.tiles.store import TileStore


@contextmanager
def guard_call(
    session: Session,
    inputs: Sequence[Data] = (),
    output: str | None = None,
    known: Marks | None = None,
) -> Iterator[None]:
    """Remove the scratch at the end, and raise if an input file changed meanwhile.

    The `known` inputs have just been looked at.
    """
    try:
        with session.tell_failure(output), name_io_errors():
            known = known or {}
            before = {data: known.get(data) or mark_input(data) for data in inputs if data.location}
            yield
            check_unchanged(before)
    finally:
        session.remove_scratch()


def compute(session: Session, outputs: Sequence[Node], to_pydata: bool = True) -> list[Block]:
    """The values of `outputs`. With `to_pydata`, room is left for importing pydata/sparse."""
    if not outputs:
        return []
    with guard_call(session, inputs_of(outputs)):
        run = plan_run(session, lower_for_gathering(session, outputs, to_pydata=to_pydata))
        run.execute()
        return run.gather()


def plan_saving(session: Session, outputs: Sequence[Node]) -> PlannedRun:
    """Plan a run that stores every stage, as a save does."""
    lowered = lower_graph(session, outputs, end_in_stores, portable=True)
    return plan_run(session, lowered, stored=lowered.stages)


def plan(session: Session, outputs: Sequence[Node]) -> PlanData:
    """What saving `outputs` would take."""
    with guard_call(session, inputs_of(outputs)):
        return plan_saving(session, outputs).plan


def persist(session: Session, outputs: Sequence[Node]) -> list[TileStore]:
    """Compute `outputs` into stores in scratch, which last as long as they are referred to."""
    with guard_call(session, inputs_of(outputs)):
        lowered = lower_graph(session, outputs, end_in_stores, bool(session.budget.workers))
        run = plan_run(session, lowered, stored=lowered.results)
        run.execute()
        stores = [metadata.finish(run.schedule.places[stage]) for stage in lowered.results]  # type: ignore[arg-type]
        lease = session.hand_over_scratch()
        for store in stores:
            store.lease = lease
        return stores
