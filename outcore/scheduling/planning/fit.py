"""Finding task sizes with which a graph fits the budget, or saying which budget it needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from outcore.base.errors import BudgetError
from outcore.base.regions import ceil_div, round_up, whole
from outcore.base.traversal import ancestors
from outcore.base.units import MiB, format_bytes
from outcore.graph.core.lowering import SMALL_GRAPH_BYTES, TaskLimits, TaskTooLargeError
from outcore.graph.core.node import Fused, Leaf, Node, Stage
from outcore.scheduling.options import Options
from outcore.scheduling.planning.budget import Budget
from outcore.scheduling.planning.estimate import (
    Load,
    estimate_graph_bytes,
    estimate_loads,
    estimate_seconds,
)
from outcore.scheduling.planning.lower import stages_behind
from outcore.scheduling.planning.schedule import check_size

# With less than this for each, fewer tasks at once are faster than more.
_LEAST_TASK_BYTES = 8 * MiB
# Lowering the graph again is not worth a smaller gain than this.
_NEGLIGIBLE_SECONDS = 0.02
_MOST_ADVICE_TRIES = 16
# Every op has tiles that fit into this, unless its input has larger ones.
_AMPLE_BYTES = 64 * MiB


class ProbeTooLargeError(TaskTooLargeError):
    """A probe that does not fit the budget. If it is `compiled`, it would load Numba."""

    def __init__(self, what: str, task_bytes: int, compiled: bool) -> None:
        super().__init__(what, task_bytes)
        self.compiled = compiled


class DriverTooSmallError(TaskTooLargeError):
    """What the driver would hold for an op is more than all of this process's budget."""


class _NoRoomForNumbaError(TaskTooLargeError):
    """Numba alone would take all of the budget."""


@dataclass
class Lowered:
    """A graph of fused nodes and stages, with the limits for which its tiles were chosen."""

    limits: TaskLimits
    roots: list[Node]
    results: list[Stage]  # Each is the stage behind one root.
    reserved: int  # The process that runs the tasks holds these bytes besides them.
    in_driver: int = 0  # The driver holds these. With no cluster, they are a part of `reserved`.
    loads_numba: bool = False  # If true, the call loads Numba even if no task does.

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_behind(self.roots)

    @cached_property
    def compiled(self) -> bool:
        return self.loads_numba or any(each.compiled for each in ancestors(self.roots))

    @cached_property
    def graph_bytes(self) -> int:
        """An estimate of the driver's memory for the task graph."""
        return estimate_graph_bytes(self.stages, self.results)

    @property
    def task_bytes(self) -> int:
        return max((stage.peak for stage in self.stages), default=1)

    def count_beside(self, budget: Budget) -> int:
        """Return what a process holds besides its tasks and its libraries."""
        return self.reserved + (
            0 if budget.workers else max(0, self.graph_bytes - SMALL_GRAPH_BYTES)
        )

    def room(self, budget: Budget) -> int:
        """Return the bytes that the tasks of one process may share."""
        return budget.room(self.compiled) - self.count_beside(budget)

    def concurrency(self, budget: Budget) -> int:
        """Return how many tasks one process can run at once."""
        return max(0, min(budget.threads, self.room(budget) // self.task_bytes))


def fit_to_budget(
    outputs: Sequence[Node],
    lower: Callable[[TaskLimits], Lowered],
    budget: Budget,
    options: Options,
    portable: bool,
    reserved: int = 0,
) -> Lowered:
    """Lower a graph for the number of threads that finishes it soonest within `budget`.

    `reserved` is what the process is known to hold besides its tasks. If nothing fits, the
    BudgetError names a budget with which the same call does.
    """
    # Most sparse ops load Numba. Assuming so saves a lowering, where the budget has room to spare.
    has_room = bool(budget.workers) or budget.memory >= 2 * budget.numba
    compiled = any(each.compiled or (each.sparse and has_room) for each in ancestors(outputs))
    fitter = _Fitter(lower, options, portable, compiled, reserved, _name_call(outputs))
    try:
        best = fitter.fit(budget, budget.threads)
    except TaskTooLargeError as error:
        raise fitter.refuse(error, budget) from None
    if best.concurrency(budget) == 1 or _is_small(best):
        return best
    return _try_fewer_threads(fitter, best, budget)


def _name_call(outputs: Sequence[Node]) -> str:
    """Return the name of the last op that is more than a view or a cast."""
    ops = [each for each in ancestors(outputs) if not isinstance(each, Fused | Leaf)]
    return (ops or outputs)[-1].name


def _try_fewer_threads(fitter: _Fitter, best: Lowered, budget: Budget) -> Lowered:
    """Fewer threads have more memory each, which may save more time than the others would."""

    def estimate(loads: Sequence[Load], threads: int) -> float:
        return estimate_seconds(loads, budget.count_slots(threads), threads)

    threads, (planned, least) = best.concurrency(budget), estimate_loads(best.stages, best.results)
    seconds = estimate(planned, threads)
    while threads > 1:
        threads, to_beat = ceil_div(threads, 2), 0.85 * seconds - _NEGLIGIBLE_SECONDS
        if estimate(least, threads) > to_beat:
            break
        try:
            other = fitter.fit(budget, threads)
        except TaskTooLargeError:
            break
        time = estimate(estimate_loads(other.stages, other.results)[0], other.concurrency(budget))
        if time < to_beat:
            best, seconds = other, time
    return best


def _is_small(lowered: Lowered) -> bool:
    """Whether one task has room for all the data, so that more memory would change nothing."""
    stored = (each for each in ancestors(lowered.roots) if not isinstance(each, Fused))
    return 4 * sum(each.block_bytes(whole(each.shape)) for each in stored) < lowered.limits.memory


@dataclass
class _Fitter:
    """Lowers one graph with ever tighter limits, until its tasks fit the budget.

    A try may show that Numba is needed (`compiled`), or more memory beside the tasks (`reserved`).
    """

    lower: Callable[[TaskLimits], Lowered]
    options: Options
    portable: bool
    compiled: bool
    reserved: int
    name: str
    is_blind: bool = False  # The last try could not run a probe, so its needs are unknown.
    last: Lowered | None = None  # This is the last lowering, if it succeeded and did not fit.

    def fit(self, budget: Budget, threads: int) -> Lowered:
        """Lower for at most `threads` tasks at once. Raise TaskTooLargeError if none fits."""
        threads = max(1, min(threads, self._room(budget) // _LEAST_TASK_BYTES))
        failure, tried, slots = TaskTooLargeError("", 0), set(), budget.count_slots(threads)
        graph = 0
        while True:
            if not budget.workers and budget.room(self.compiled) < 0:
                raise _NoRoomForNumbaError(self.name, _AMPLE_BYTES)
            # The task graph may take at most half of the room, since smaller tiles enlarge it.
            share = max(self._room(budget) - graph, self._room(budget) // 2) // threads
            memory = (
                _round_down(share) if _round_down(share) >= failure.task_bytes else max(1, share)
            )
            if (attempt := (threads, slots, memory, self.compiled, self.reserved)) in tried:
                if slots == 1:
                    raise failure
                # Ops propose their smallest tiles only when `slots == 1`. Try that before refusing.
                fewer = max(1, min(threads - 1, self._room(budget) // failure.task_bytes))
                threads, slots = fewer, budget.count_slots(fewer) if threads > 1 else 1
                graph = 0
                continue
            tried.add(attempt)
            options = self.options
            limits = TaskLimits(
                memory, slots, options.max_tile, self.portable, options.sparse_kernel
            )
            try:
                lowered = self.lower(limits)
            except TaskTooLargeError as error:
                failure, self.is_blind, self.last = error, error.task_bytes <= memory, None
                self.compiled |= isinstance(error, ProbeTooLargeError) and error.compiled
            else:
                if lowered.concurrency(budget) >= threads:
                    return lowered
                self.compiled, self.reserved = (
                    lowered.compiled,
                    max(self.reserved, lowered.reserved),
                )
                graph = max(graph, lowered.count_beside(budget) - lowered.reserved)
                largest = max(lowered.stages, key=lambda stage: stage.peak)
                failure = TaskTooLargeError(largest.name, largest.peak)
                self.is_blind, self.last = False, lowered

    def _room(self, budget: Budget) -> int:
        return budget.room(self.compiled) - self.reserved

    def refuse(self, error: TaskTooLargeError, budget: Budget) -> BudgetError:
        """Turn `error` into a BudgetError that advises a budget with which lowering succeeds."""
        what, larger = error.what, budget
        if isinstance(error, _NoRoomForNumbaError):
            return _refuse_numba(what, self.reserved + error.task_bytes, budget)
        if isinstance(error, DriverTooSmallError):
            # Lowering stopped there, so what the tasks need is unknown, and the advice is ample.
            data = self.reserved + error.task_bytes
            advice = budget.needed(data + _AMPLE_BYTES, self.compiled)
            return refusal(what, data, self.compiled, budget, advice)
        if self.last:
            check_size(self.last.stages)
            if self.last.count_beside(budget) - self.last.reserved > error.task_bytes:
                tasks = sum(stage.tile_count // stage.tiles_per_task for stage in self.last.stages)
                what = f"{what} in a run of {tasks:,} tasks"
        # Tiles grow with the budget, so what is enough for these tiles may not be for its own.
        for _ in range(_MOST_ADVICE_TRIES):
            beside = self.last.count_beside(budget) if self.last else 0
            data = error.task_bytes + max(self.reserved, beside)
            if self.is_blind:
                data = max(2 * data, _AMPLE_BYTES)
            at_least = larger.memory + larger.memory // 8
            memory = max(larger.needed(data, self.compiled), round_up(at_least, MiB))
            larger = replace(budget, memory=memory)
            if self.is_blind:
                break
            try:
                self.fit(larger, larger.threads)
                break
            except TaskTooLargeError as again:
                error = again
        return refusal(what, data, self.compiled, budget, larger.memory)


def _refuse_numba(what: str, data: int, budget: Budget) -> BudgetError:
    return BudgetError(
        f"{what} does not fit the memory budget of {format_bytes(budget.memory)}: it loads Numba, "
        f"which takes {format_bytes(budget.numba)}. Give this process at least "
        f"{budget.needed(data, True) // MiB}MiB"
    )


def _round_down(size: int) -> int:
    """Round to one of a few sizes, so that a slightly different baseline seldom changes tiles."""
    return int(2 ** (math.floor(4 * math.log2(max(size, 1024))) / 4))


def refusal(what: str, data: int, compiled: bool, budget: Budget, advice: int = 0) -> BudgetError:
    """Return the error for work that needs `data` bytes. By default it advises just enough."""
    fixed, where = budget.fixed(compiled), "each worker" if budget.workers else "this process"
    libraries = "the interpreter and its libraries" if budget.workers else "Numba"
    beside = f" beside {format_bytes(fixed)} for {libraries}" if fixed else ""
    advice = advice or budget.needed(data, compiled)
    return BudgetError(
        f"{what} does not fit the memory budget of {format_bytes(budget.memory)}: it needs "
        f"{format_bytes(data)}{beside}. Give {where} at least {advice // MiB}MiB"
    )
