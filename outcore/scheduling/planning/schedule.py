"""The task graph: which tiles to make, what each waits for, and when scratch can be freed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from outcore.base.regions import Coord, Shape, extent, volume
from outcore.base.traversal import ancestors
from outcore.graph.core import cost
from outcore.graph.core.lowering import check_tile_count
from outcore.graph.core.needs import BAND_ELEMENTS, expand
from outcore.graph.core.node import Fused, Leaf, Node, Read, Stage
from outcore.graph.core.streamed import count_streamed_flops
from outcore.graph.core.traffic import count_banded, count_fetched, plan_reads
from outcore.scheduling.planning.lower import stages_read_by
from outcore.storage.source import Source
from outcore.storage.tiles.layout import Tiles

# A read of more tiles goes through one gate, which every task that reads the same tiles shares.
_WIDEST_READ = 8
# A tile on a server is looked for and put. Then it is copied to the output or, if it is scratch,
# its task has asked whether it is still needed.
_REQUESTS_PER_TILE = 3


@dataclass(eq=False, slots=True)
class Step:
    """A task. A gate does nothing but wait, and a release frees its stage."""

    kind: Literal["tiles", "gate", "release"]
    stage: Stage | None = None
    coords: Sequence[Coord] = ()
    after: list[Step] = field(default_factory=list)
    flops: float = 0
    bytes_read: float = 0
    bytes_written: float = 0
    requests: float = 0
    seconds: float = 0
    memory: int = 0
    position: int = 0  # This is its index among the schedule's steps.


class Schedule:
    """`done` holds the tiles that an earlier run committed, and `retired` the stages it freed."""

    def __init__(
        self,
        places: Mapping[Stage, Tiles],
        results: Collection[Stage],
        done: Mapping[Stage, Collection[Coord]] | None = None,
        retired: Collection[Stage] = (),
    ) -> None:
        check_size(places)
        self.places, self.results, self.done = places, results, done or {}
        self._steps: dict[Stage, dict[Coord, Step]] = defaultdict(dict)
        self._gates: dict[Hashable, list[Step]] = {}
        self._refetches: dict[tuple[Node, Shape], float] = {}
        self.supplied = {stage for stage in results if stage.supplied is not None}
        wanted = [s for s in places if s in results or (s.exhaustive and s not in retired)]
        roots = [step for stage in wanted for step in self._steps_for(stage, stage.tiles())]
        self.steps = _drop_idle_gates(ancestors(roots, self._connect))
        self.by_stage: dict[Stage, list[Step]] = {stage: [] for stage in places}
        for step in self.steps:
            if step.stage is not None:
                self.by_stage[step.stage].append(step)
        self._add_releases()
        for position, step in enumerate(self.steps):
            step.position = position
        del self._steps, self._gates, self._refetches

    def _steps_for(self, stage: Stage, coords: Iterable[Coord]) -> list[Step]:
        if stage.supplied is not None:
            self.supplied.add(stage)
            return []
        steps, done = self._steps[stage], self.done.get(stage, ())
        if stage.tiles_per_task > 1 and not steps:
            missing = [coord for coord in stage.tiles() if coord not in done]
            for first in range(0, len(missing), stage.tiles_per_task):
                run = missing[first : first + stage.tiles_per_task]
                steps.update(dict.fromkeys(run, Step("tiles", stage, run)))
        found = []
        for coord in coords:
            if coord not in steps:
                steps[coord] = Step("gate" if coord in done else "tiles", stage, (coord,))
            found.append(steps[coord])
        return found

    def _connect(self, step: Step) -> list[Step]:
        """Cost `step`, and find the steps that it waits for."""
        stage = step.stage
        if stage is None:
            return step.after
        after: list[Step] = []
        for coord in step.coords:
            chained, tiles, others = stage.waits_for(coord) or (None, (), None)
            if step.kind == "gate":
                # A finished tile keeps its edges, because readers wait only on it, and an
                # earlier tile may need computing again.
                after += self._steps_for(stage, tiles if chained is stage else ())
                continue
            reads = self._add_cost(step, stage, coord)
            after += self._steps_for(chained, tiles) if chained else []
            for read in reads if others is None else expand(others)[1]:
                after += self._behind(read) if read.node is not chained else []
        if step.kind == "gate":
            step.stage, step.coords = None, ()
        step.after = [each for each in dict.fromkeys(after) if each is not step]
        return step.after

    def _add_cost(self, step: Step, stage: Stage, coord: Coord) -> list[Read]:
        work = stage.work(coord)
        fused, fetched, reads = 0.0, 0.0, []
        for read in plan_reads(stage, coord):
            flops, stored = expand([read])
            size = sum(
                self._source(node).fetched_bytes(part) * times for node, part, times in stored
            )
            fused, fetched = fused + flops, fetched + (size and size * self._count_refetches(read))
            reads += stored
            step.flops += count_streamed_flops(read)
            if size and self._is_remote:
                step.requests += sum(map(self._count_requests, stored)) * self._count_refetches(
                    read
                )
        written = self.places[stage].tile_bytes(coord)
        elements = volume(stage.layout.grid.region(coord))
        step.flops += work.flops or (elements if fused and not stage.sparse else 0)
        step.memory = max(step.memory, work.bytes or stage.peak)
        step.bytes_read += fetched
        step.bytes_written += written
        step.requests += _REQUESTS_PER_TILE * self.places[stage].is_on_server
        tasks = 1 / len(step.coords)
        step.seconds += cost.seconds(work.flops * work.slowness + fused, fetched, written, tasks)
        return reads

    @cached_property
    def _is_remote(self) -> bool:
        leaves = (each.source for each in ancestors(self.places) if isinstance(each, Leaf))
        return any(each.is_on_server for each in (*self.places.values(), *leaves))

    def _count_requests(self, read: Read) -> float:
        source = self._source(read.node)
        if not source.is_on_server or not volume(read.region):
            return 0
        return source.count_requests(read.region) * read.times

    def _source(self, node: Node) -> Source:
        return node.source if isinstance(node, Leaf) else self.places[node]  # type: ignore[index]

    def _count_refetches(self, read: Read) -> float:
        """Return the factor by which evaluating an expression in bands raises what it fetches."""
        node, region = read.node, read.region
        if not isinstance(node, Fused) or volume(region) <= BAND_ELEMENTS:
            return 1
        if (key := (node, extent(region))) not in self._refetches:
            self._refetches[key] = count_banded(node, region) / count_fetched(node, region)
        return self._refetches[key]

    def _behind(self, read: Read) -> list[Step]:
        stage = read.node
        if not isinstance(stage, Stage):
            return []
        key = stage, stage.layout.grid.touching(read.region)
        if key not in self._gates:
            steps = self._steps_for(stage, stage.layout.tiles(read.region))
            # Tiles that workers hold travel along the edges, so theirs must be direct.
            if len(steps) > _WIDEST_READ and self.places[stage].location is not None:
                steps = [Step("gate", after=list(dict.fromkeys(steps)))]
            self._gates[key] = steps
        return self._gates[key]

    def _add_releases(self) -> None:
        readers: dict[Stage, list[Stage]] = {stage: [stage] for stage in self.places}
        for stage in self.places:
            for other in stages_read_by(stage):
                readers[other].append(stage)
        finished: dict[Stage, Step] = {}
        for stage, users in readers.items():
            users = [user for user in dict.fromkeys(users) if self.by_stage[user]]
            if stage in self.results or not users or not self._is_worth_freeing(stage):
                continue
            for user in users:
                if user not in finished:
                    finished[user] = Step("gate", after=self.by_stage[user])
                    self.steps.append(finished[user])
            self.steps.append(Step("release", stage, after=[finished[user] for user in users]))

    def _is_worth_freeing(self, stage: Stage) -> bool:
        return self.places[stage].location is not None or stage.size > 2**17

    @cached_property
    def remaining_seconds(self) -> list[float]:
        """For each step, the longest chain of work from its start to the end of the run."""
        longest = [0.0] * len(self.steps)
        for step in reversed(self.steps):
            total = longest[step.position] = longest[step.position] + step.seconds
            for other in step.after:
                longest[other.position] = max(longest[other.position], total)
        return longest

    @cached_property
    def priorities(self) -> list[int]:
        """Higher runs first: what takes no time, and then the critical path."""
        remaining = self.remaining_seconds

        def urgency(step: Step) -> tuple[Any, ...]:
            return step.kind != "tiles", remaining[step.position], -step.position

        ranks = [0] * len(self.steps)
        for rank, step in enumerate(sorted(self.steps, key=urgency)):
            ranks[step.position] = rank
        return ranks

    @property
    def last_steps(self) -> list[Step]:
        """The steps that nothing waits for."""
        awaited = {other for step in self.steps for other in step.after}
        return [step for step in self.steps if step not in awaited]


def _drop_idle_gates(steps: Iterable[Step]) -> list[Step]:
    needed: dict[Step, None] = {}
    for step in steps:
        step.after = [other for other in step.after if other in needed]
        if step.after or step.kind != "gate":
            needed[step] = None
    return list(needed)


def check_size(stages: Collection[Stage]) -> None:
    """Refuse stages that have too many tiles for one run."""
    if largest := max(stages, key=lambda stage: stage.tile_count, default=None):
        check_tile_count(largest.name, largest.shape, sum(stage.tile_count for stage in stages))
