"""Finding task sizes with which a graph fits the budget, or saying which budget it needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from outcore.base.errors import BudgetError
from outcore.base.units import format_bytes
from outcore.graph.core.lowering import TaskLimits, TaskTooLargeError
from outcore.graph.core.node import Node, Stage, ancestors
from outcore.scheduling.options import Options
from outcore.scheduling.planning.budget import Budget
from outcore.scheduling.planning.lower import stages_behind

# With less than this for each, fewer tasks at once are faster than more.
_LEAST_TASK_BYTES = 2**23


@dataclass
class Lowered:
    limits: TaskLimits
    roots: list[Node]
    results: list[Stage]  # the stage behind each root
    reserved: int  # the bytes that the process running the tasks holds besides them

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_behind(self.roots)

    @cached_property
    def compiled(self) -> bool:
        return any(each.compiled for each in ancestors(self.roots))

    @property
    def task_bytes(self) -> int:
        return max((stage.peak for stage in self.stages), default=1)

    def room(self, budget: Budget) -> int:
        return budget.room(self.compiled) - self.reserved

    def concurrency(self, budget: Budget) -> int:
        """How many tasks one process can run at once."""
        return max(0, min(budget.threads, self.room(budget) // self.task_bytes))


def fit_to_budget(
    outputs: Sequence[Node],
    lower: Callable[[TaskLimits], Lowered],
    budget: Budget,
    options: Options,
    portable: bool,
    reserved: int = 0,
) -> Lowered:
    """Lower for all threads at once if possible, and otherwise for fewer."""
    compiled = any(each.compiled or each.sparse for each in ancestors(outputs))
    threads = max(1, min(budget.threads, (budget.room(compiled) - reserved) // _LEAST_TASK_BYTES))
    tried = set()
    while True:
        memory = _rounded_down((budget.room(compiled) - reserved) // threads)
        slots = max(1, budget.slots * threads // budget.threads)
        limits = TaskLimits(memory, slots, options.max_tile, portable, options.sparse_kernel)
        tried.add((threads, compiled, reserved))
        try:
            lowered = lower(limits)
        except TaskTooLargeError as error:
            what, task_bytes = error.what, error.task_bytes
        else:
            if lowered.concurrency(budget) >= threads:
                return lowered
            compiled, reserved = lowered.compiled, max(reserved, lowered.reserved)
            what = max(lowered.stages, key=lambda stage: stage.peak).name
            task_bytes = lowered.task_bytes
            if threads == 1 and lowered.concurrency(budget):
                return lowered
        if (threads, compiled, reserved) in tried:
            if threads == 1:
                raise refusal(what, task_bytes + reserved, compiled, budget)
            threads = max(1, min(threads - 1, (budget.room(compiled) - reserved) // task_bytes))


def _rounded_down(size: int) -> int:
    """To one of a few sizes, so that a slightly different baseline seldom changes the tiles."""
    return int(2 ** (math.floor(4 * math.log2(max(size, 1024))) / 4))


def refusal(what: str, data: int, compiled: bool, budget: Budget) -> BudgetError:
    fixed, where = budget.fixed(compiled), "each worker" if budget.workers else "this process"
    beside = f" beside {format_bytes(fixed)} for the interpreter and its libraries" if fixed else ""
    return BudgetError(
        f"{what} does not fit the memory budget of {format_bytes(budget.memory)}: it needs "
        f"{format_bytes(data)}{beside}. Give {where} at least "
        f"{budget.needed(data, compiled) // 2**20}MiB"
    )
