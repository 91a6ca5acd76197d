"""A graph that is planned once, and then run for many values of its parameters."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from outcore.base.errors import BudgetError
from outcore.base.traversal import ancestors
from outcore.base.warning import warn
from outcore.graph.core.leaves import Constant, Parameter, hold_in_memory
from outcore.graph.core.materialize import is_light
from outcore.graph.core.node import Fused, Leaf, Node
from outcore.graph.core.substitution import substitute
from outcore.graph.sparsity import rebuild
from outcore.scheduling.computing import compute, guard_call, persist
from outcore.scheduling.identity.identify import inputs_of
from outcore.scheduling.identity.snapshot import Snapshot
from outcore.scheduling.lowering import lower_for_gathering
from outcore.scheduling.run import plan_run
from outcore.scheduling.session import Session
from outcore.storage.formats.in_memory.arrays import Argument
from outcore.storage.source import Block

# Operands that stay in memory may take this share of the budget. The rest is for the tasks.
_RESIDENT_SHARE = 0.6


class Operands:
    """The operands that no argument affects. Those that are slow to evaluate are computed once.

    `settled` maps an operand to its copy in memory or in scratch, or to itself if it has none.
    """

    def __init__(self, session: Session, operands: Sequence[Node]) -> None:
        self.settled: dict[Node, Node] = {}
        self.held = 0  # This counts the bytes of the copies in memory.
        may_change = [each for each in operands if _may_be_copied(session, each)]
        self.snapshot = Snapshot(may_change)
        for operand in may_change:
            self.settled[operand] = self._settle(session, operand)
        if all(self.settled[each] is each for each in may_change):
            self.snapshot = Snapshot([])

    def _settle(self, session: Session, operand: Node) -> Node:
        rest = replace(session.options, memory=max(1, session.budget.memory - self.held))
        within = replace(session, options=rest) if self.held else session
        room = int(_RESIDENT_SHARE * session.budget.room(compiled=True)) - self.held
        if not session.budget.workers and (constant := _load(within, operand, room)):
            self.held += constant.source.nbytes
            return constant
        if _would_be_stored(session, operand):
            return Constant(persist(within, [operand])[0])
        return operand

    def are_stale(self) -> bool:
        """Whether `compute` might now give other values than the copies have."""
        return _is_stale(self.snapshot)


class PlannedCall:
    """One plan, to be called only while neither it nor its `operands` are stale."""

    def __init__(
        self,
        session: Session,
        outputs: Sequence[Node],
        parameters: Sequence[Parameter],
        operands: Operands,
    ) -> None:
        self._session, self._parameters, self._lock = session, parameters, threading.Lock()
        settled = substitute(outputs, operands.settled, rebuild)
        inputs = inputs_of(settled)
        with guard_call(session, inputs):
            self._run = plan_run(session, lower_for_gathering(session, settled, operands.held))
            copies = {*inputs} - {*inputs_of(outputs)}  # Nothing else can change these.
            watched = copies | operands.snapshot.marks.keys()
            self._snapshot = Snapshot(_list_examined(session, parameters), watched)
        self._files = [data for data in inputs if data.location]
        self._known = operands.snapshot.marks | self._snapshot.marks
        # For workers, the stages are pickled together with the arrays and functions that they use.
        unsent = {data for data in inputs if not data.is_resident or isinstance(data, Argument)}
        self._sent = Snapshot(settled if session.budget.workers else [], {*unsent, *self._known})

    def is_stale(self) -> bool:
        """Whether the data from which the plan was worked out may have changed."""
        return _is_stale(self._snapshot)

    def __call__(self, values: Sequence[np.ndarray]) -> list[Block]:
        with self._lock, guard_call(self._session, self._files, known=self._known):
            try:
                for parameter, value in zip(self._parameters, values, strict=True):
                    parameter.data.value = value
                if self._sent.untracked or self._sent.has_changed():
                    self._run.runner = None
                    self._sent.renew()
                return self._run.repeat()
            finally:
                for parameter in self._parameters:
                    parameter.data.value = None


class CompiledRun:
    """A graph with parameters. It is planned again only when what it rests on has changed."""

    def __init__(
        self, session: Session, outputs: Sequence[Node], parameters: Sequence[Parameter]
    ) -> None:
        self._session, self._outputs, self._parameters = session, outputs, parameters
        self._lock = threading.Lock()
        self._planned: tuple[Operands, PlannedCall] | None = self._plan()

    def _plan(self) -> tuple[Operands, PlannedCall]:
        session = replace(self._session)  # A session remembers its inputs' fingerprints.
        operands = Operands(session, _list_fixed_operands(self._outputs, self._parameters))
        return operands, PlannedCall(session, self._outputs, self._parameters, operands)

    def __call__(self, values: Sequence[np.ndarray]) -> list[Block]:
        with self._lock:
            if not self._planned or self._planned[0].are_stale() or self._planned[1].is_stale():
                self._planned = None  # The old copies go before new ones are made.
                self._planned = self._plan()
            return self._planned[1](values)


def _is_stale(snapshot: Snapshot) -> bool:
    if snapshot.untracked:
        warn(
            f"an operand is computed again at every call, because {snapshot.untracked}; call "
            ".persist() on it first to keep one value"
        )
    return bool(snapshot.untracked) or snapshot.has_changed()


def _find_varying(outputs: Iterable[Node], parameters: Sequence[Parameter]) -> dict[Node, None]:
    """Find the nodes that a parameter affects, inputs first."""
    varying: dict[Node, None] = dict.fromkeys(parameters)
    for each in ancestors(outputs):
        if any(operand in varying for operand in each.inputs):
            varying[each] = None
    return varying


def _list_fixed_operands(outputs: Sequence[Node], parameters: Sequence[Parameter]) -> list[Node]:
    """List the nodes that no parameter affects, and that an affected node reads."""
    varying = _find_varying(outputs, parameters)
    return list({x: None for each in varying for x in each.evaluated if x not in varying})


def _list_examined(session: Session, parameters: Sequence[Parameter]) -> list[Node]:
    """List the nodes whose values the plan may depend on, such as sorted ids."""
    ops = list(filter(None, session.analyses.examined))
    varying = _find_varying(ops, parameters)
    return [x for op in ops for x in (op.inputs if op in varying else [op]) if x not in varying]


def _may_be_copied(session: Session, operand: Node) -> bool:
    is_local = not session.budget.workers
    return _would_be_stored(session, operand) or (is_local and not _is_at_hand(operand))


def _is_at_hand(operand: Node) -> bool:
    """Whether a fused expression is as quick to evaluate as a copy of it would be to read."""
    return is_light(operand) and all(data.is_resident for data in inputs_of([operand]))


def _load(session: Session, operand: Node, room: int) -> Constant | None:
    """The operand in memory, unless it does not fit."""
    if not operand.sparse and operand.size * operand.dtype.itemsize > room:
        return None
    try:
        constant = hold_in_memory(compute(session, [operand])[0])
    except BudgetError:
        return None
    return constant if constant.source.nbytes <= room else None


def _would_be_stored(session: Session, operand: Node) -> bool:
    """Whether every call would otherwise compute, decode or upload the operand again."""
    if not all(isinstance(each, Fused | Leaf) for each in ancestors([operand])):
        return True
    if any(data.is_csr for data in inputs_of([operand])):
        return True
    is_uploaded = isinstance(operand, Constant) and operand.data.location is None
    return is_uploaded and (bool(session.budget.workers) or not operand.data.is_resident)  # type: ignore[attr-defined]
