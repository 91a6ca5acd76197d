"""A graph that is planned once, and then run for many values of its parameters."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from outcore.base.errors import BudgetError
from outcore.graph.core.leaves import Constant, Parameter, hold_in_memory
from outcore.graph.core.materialize import is_light
from outcore.graph.core.node import Fused, Leaf, Node, ancestors
from outcore.graph.sparsity import rebuild
from outcore.scheduling.computing import compute, guard_call, persist
from outcore.scheduling.identity.identify import inputs_of
from outcore.scheduling.lowering import lower_for_gathering
from outcore.scheduling.run import plan_run
from outcore.scheduling.session import Session
from outcore.storage.source import Block

# Operands that stay in memory may take this share of the budget. The rest is for the tasks.
_RESIDENT_SHARE = 0.6


class CompiledRun:
    """Holds the session, so the cluster is surveyed and files are imported only once."""

    def __init__(
        self,
        session: Session,
        outputs: Sequence[Node],
        parameters: Sequence[Parameter],
        held: int | None = None,
    ) -> None:
        """With `held`, the fixed operands are settled already, and take that many bytes."""
        self._session, self._parameters, self._lock = session, parameters, threading.Lock()
        self._inputs = inputs_of(outputs)
        with guard_call(session, self._inputs):
            if held is None:
                outputs, held = _settle_fixed_operands(session, outputs, parameters)
            self._run = plan_run(session, lower_for_gathering(session, outputs, held))
        self.plan = self._run.plan

    def __call__(self, values: Sequence[np.ndarray]) -> list[Block]:
        with self._lock, guard_call(self._session, self._inputs):
            try:
                for parameter, value in zip(self._parameters, values, strict=True):
                    parameter.data.value = value
                run = self._run.again()
                run.execute()
                return run.gather()
            finally:
                for parameter in self._parameters:
                    parameter.data.value = None


def _settle_fixed_operands(
    session: Session, outputs: Sequence[Node], parameters: Sequence[Parameter]
) -> tuple[list[Node], int]:
    """Compute now the operands that no parameter affects, and count the bytes that this holds."""
    order, varying = list(ancestors(outputs)), set[Node](parameters)
    fixed: dict[Node, None] = {}
    for each in order:
        if varying.intersection(each.inputs):
            varying.add(each)
            fixed.update({operand: None for operand in each.evaluated if operand not in varying})
    # The user may change an array later. If one operand keeps its old values, then all must, or a
    # result would mix old values with new ones.
    from_arrays = [operand for operand in fixed if _reads_an_array(operand)]
    is_any_kept = any(not _is_at_hand(op) or _would_be_stored(session, op) for op in from_arrays)
    held, replaced = 0, dict[Node, Node]()
    for operand in fixed:
        settled, held = settle_operand(
            session, operand, held, is_any_kept and operand in from_arrays
        )
        if settled is not operand:
            replaced[operand] = settled
    for each in order:
        replaced.setdefault(each, rebuild(each, replaced.__getitem__) if each in varying else each)
    return [replaced[each] for each in outputs], held


def settle_operand(
    session: Session, operand: Node, held: int = 0, must_keep: bool = False
) -> tuple[Node, int]:
    """Return `operand` in the form that is quickest to read often, and the bytes held by then."""
    rest = replace(session.options, memory=max(1, session.budget.memory - held))
    within = replace(session, options=rest) if held else session
    room = int(_RESIDENT_SHARE * session.budget.room(compiled=True)) - held
    may_load = not session.budget.workers and (must_keep or not _is_at_hand(operand))
    if may_load and (constant := _load(within, operand, room)):
        return constant, held + constant.source.nbytes
    if must_keep or _would_be_stored(session, operand):
        return Constant(persist(within, [operand])[0]), held
    return operand, held


def _reads_an_array(operand: Node) -> bool:
    return any(data.is_resident and data.shape for data in inputs_of([operand]))


def _is_at_hand(operand: Node) -> bool:
    """Whether the operand is as quick to evaluate as a copy of it would be to read."""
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
    """Whether every call would otherwise compute or upload the operand again."""
    if not all(isinstance(each, Fused | Leaf) for each in ancestors([operand])):
        return True
    is_uploaded = isinstance(operand, Constant) and operand.data.location is None
    return is_uploaded and (bool(session.budget.workers) or not operand.data.is_resident)  # type: ignore[attr-defined]
