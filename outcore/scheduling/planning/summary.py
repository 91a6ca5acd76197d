"""What a run will take, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from outcore.base.regions import Shape
from outcore.graph.core.node import Stage
from outcore.scheduling.planning.budget import Budget
from outcore.scheduling.planning.estimate import count_graph_bytes
from outcore.scheduling.planning.fit import Lowered
from outcore.scheduling.planning.lower import stages_read_by
from outcore.scheduling.planning.overlap import TaskMemory
from outcore.scheduling.planning.schedule import Schedule

# Python's own objects and what the allocator keeps back; the budget's margin has room for them.
_SUNDRY_BYTES = 2**24


@dataclass(frozen=True)
class StagePlan:
    """What one stage of a run will take."""

    name: str
    shape: Shape
    dtype: str
    tile: Shape
    tiles: int
    tasks: int
    task_memory: int
    flops: int
    bytes_read: int
    bytes_written: int
    seconds: float  # One core would take this long.
    stored: bool  # If false, the stage is kept in memory.
    is_result: bool
    is_bound: bool  # If true, the work depends on values that planning does not read.
    inputs: tuple[int, ...]  # These are the positions of the stages that it reads.
    requests: int = 0  # This estimates the requests to servers for reading and writing tiles.


@dataclass(frozen=True)
class PlanData:
    """What a whole run will take."""

    stages: tuple[StagePlan, ...]
    memory: int  # This is the budget.
    peak_memory: int  # This is each worker's size or, with no cluster, this process's growth.
    workers: int  # With no cluster it is 0.
    threads: int  # One process can run this many of the largest tasks at once.
    tasks: int
    edges: int
    flops: int
    bytes_read: int
    bytes_written: int
    scratch_bytes: int  # This is the most on the disk at once, results aside.
    seconds: float
    remarks: tuple[str, ...]
    requests: int = 0
    # The calling process holds this for the task graph, for indices, and for what it gathers. With
    # no cluster, it is a part of `peak_memory`.
    driver_memory: int = 0


NOTHING_TO_DO = PlanData(
    stages=(),
    memory=0,
    peak_memory=0,
    workers=0,
    threads=0,
    tasks=0,
    edges=0,
    flops=0,
    bytes_read=0,
    bytes_written=0,
    scratch_bytes=0,
    seconds=0.0,
    remarks=(),
)


def summarize(
    schedule: Schedule, lowered: Lowered, budget: Budget, held: int, memory: TaskMemory
) -> PlanData:
    """Add up the costs of a schedule. `held` is the bytes of the stages that stay in memory."""
    positions = {stage: position for position, stage in enumerate(schedule.places)}
    stages = tuple(_summarize_stage(schedule, stage, positions, memory) for stage in positions)
    threads = lowered.concurrency(budget)
    slots = budget.count_slots(threads)
    spread = sum(stage.seconds for stage in stages) / slots
    tiles = sum(len(step.coords) for step in schedule.steps)
    held += lowered.count_beside(budget) + min(_SUNDRY_BYTES, budget.memory // 16)
    remarks = (stage.remark(plan.bytes_read) for stage, plan in zip(positions, stages, strict=True))
    return PlanData(
        stages=stages,
        memory=budget.memory,
        peak_memory=budget.fixed(lowered.compiled) + held + memory.room + memory.client,
        workers=budget.workers,
        threads=threads,
        tasks=len(schedule.steps),
        edges=sum(len(step.after) for step in schedule.steps),
        flops=sum(stage.flops for stage in stages),
        bytes_read=sum(stage.bytes_read for stage in stages),
        bytes_written=sum(stage.bytes_written for stage in stages),
        scratch_bytes=_bound_scratch(stages),
        seconds=max([spread, *schedule.remaining_seconds]),
        remarks=tuple(filter(None, remarks)),
        requests=sum(stage.requests for stage in stages),
        driver_memory=lowered.in_driver + count_graph_bytes(len(schedule.steps), tiles),
    )


def _summarize_stage(
    schedule: Schedule, stage: Stage, positions: Mapping[Stage, int], memory: TaskMemory
) -> StagePlan:
    steps, place = schedule.by_stage[stage], schedule.places[stage]
    uploaded = sum(map(place.tile_bytes, stage.tiles())) if stage in schedule.supplied else 0
    return StagePlan(
        name=stage.name,
        shape=stage.shape,
        dtype=stage.dtype.name,
        tile=stage.layout.grid.tile,
        tiles=stage.tile_count,
        tasks=len(steps),
        task_memory=stage.peak + sum(memory.overlap_of(stage)),
        flops=round(sum(step.flops for step in steps)),
        bytes_read=round(sum(step.bytes_read for step in steps)),
        bytes_written=round(sum(step.bytes_written for step in steps)) + uploaded,
        seconds=sum(step.seconds for step in steps),
        stored=place.location is not None,
        is_result=stage in schedule.results,
        is_bound=stage.estimated or stage.sparse,
        inputs=tuple(positions[other] for other in stages_read_by(stage) if other is not stage),
        requests=round(sum(step.requests for step in steps)),
    )


def _bound_scratch(stages: tuple[StagePlan, ...]) -> int:
    """Stages overlap in time, so each is taken to outlive its last reader by one stage."""
    last_read = list(range(len(stages)))
    for position, stage in enumerate(stages):
        for other in stage.inputs:
            last_read[other] = max(last_read[other], position)
    changes = [0] * (len(stages) + 2)
    for position, stage in enumerate(stages):
        if not stage.is_result:
            changes[position] += stage.bytes_written
            changes[last_read[position] + 2] -= stage.bytes_written
    most = held = 0
    for change in changes:
        held += change
        most = max(most, held)
    return most
