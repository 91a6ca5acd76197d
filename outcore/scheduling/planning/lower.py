"""Lowering an op graph: sharing what is repeated, and deciding what is fused and what is stored."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from outcore.base.regions import Region, whole
from outcore.graph.core import cost
from outcore.graph.core.leaves import Upload
from outcore.graph.core.lowering import Planner, TaskLimits
from outcore.graph.core.materialize import Materialize, fused_behind, materialize
from outcore.graph.core.node import Fused, Node, Stage, ancestors
from outcore.graph.core.reader import Reader, read_seconds
from outcore.storage.formats.arrays import MemoryArray, MemorySparse
from outcore.storage.importing.run import load_entries, loaded_bytes
from outcore.storage.source import Block, Entries, Source

# A longer chain is cut, which bounds each task's temporaries and its depth of recursion.
_DEEPEST_FUSION = 48


class GraphPlanner(Planner):
    """`run` evaluates a lowered node. `store` imports a file with the given planner's sizes."""

    def __init__(
        self,
        limits: TaskLimits,
        run: Callable[[Planner, Node], Block],
        store: Callable[[Planner, Entries], Source],
    ) -> None:
        super().__init__(limits)
        self._run, self._store = run, store
        self.loaded = 0  # the bytes of the files that were read into memory

    def probe(self, target: Node) -> Block:
        return self._run(self, target)

    def peek(self, target: Node, regions: Sequence[Region]) -> list[np.ndarray] | None:
        stages = [each for each in fused_behind(target) if isinstance(each, Stage)]
        if not all(isinstance(each, Upload) and each.is_in_memory for each in stages):
            return None
        reader = Reader(attrgetter("operand.source"))
        return [np.array(reader.read(target, region)) for region in regions]

    def import_entries(self, entries: Entries) -> Source:
        if self.loaded + loaded_bytes(entries) > self.memory // 3:
            return self._store(self, entries)
        matrix = load_entries(entries)
        source = MemorySparse(matrix) if entries.sparse else MemoryArray(matrix)
        self.loaded += source.nbytes
        return source

    def lower(self, outputs: Sequence[Node]) -> list[Node]:
        outputs = _deduplicated(outputs)
        order = list(ancestors(outputs))
        shared = _shared(order, outputs)
        lowered: dict[Node, Node] = {}
        depth: dict[Node, int] = defaultdict(int)
        for each in order:
            result = each.rewire(lowered.__getitem__).lower(self)
            if isinstance(result, Fused) and result.size:
                chain = result.levels + max(
                    (depth[operand] for operand in result.inputs), default=0
                )
                if chain > _DEEPEST_FUSION or _worth_sharing(result, shared.get(each, 1)):
                    result = materialize(self, result)
                else:
                    depth[result] = chain
            lowered[each] = result
        return [lowered[each] for each in outputs]


def _deduplicated(outputs: Sequence[Node]) -> list[Node]:
    """The same graph with each subexpression once, however often it was written."""
    first: dict[Any, Node] = {}
    same: dict[Node, Node] = {}
    for each in ancestors(outputs):
        rewired = each.rewire(same.__getitem__)
        key = type(rewired), _key(tuple(rewired.arguments().values()))
        same[each] = first.setdefault(key, rewired)
    return [same[each] for each in outputs]


def _key(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_key, value))
    if isinstance(value, complex | float | int):
        return type(value), repr(value)  # 1 and 1.0, or 0.0 and -0.0, are equal but not the same
    if isinstance(value, MemoryArray):
        return id(value.array) if value.shape else (value.array.dtype, value.array.tobytes())
    try:
        hash(value)
    except TypeError:
        return id(value)
    return value


def _shared(order: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, int]:
    """The nodes at which the graph forks to several stages, and to how many."""
    readers: dict[Node, list[frozenset[Any]]] = defaultdict(list)
    for position, each in enumerate(dict.fromkeys(outputs)):
        readers[each].append(frozenset([position]))
    forks = {}
    for each in reversed(order):
        groups = readers.pop(each, [])
        everyone = frozenset().union(*groups)
        if len(everyone) > max(map(len, groups), default=0):
            forks[each] = len(everyone)
        for operand in each.evaluated:
            readers[operand].append(everyone if isinstance(each, Fused) else frozenset([each]))
    return forks


def _worth_sharing(target: Node, times: int) -> bool:
    if times < 2:
        return False
    stored = (each for each in fused_behind(target) if not isinstance(each, Fused))
    rests_on = sum(each.block_bytes(whole(each.shape)) for each in stored)
    # What is generated from far less data is generated again: it may not fit any disk.
    size = target.block_bytes(whole(target.shape))
    if size > 16 * rests_on:
        return False
    saved = (times - 1) * read_seconds(target, whole(target.shape))
    return saved > cost.seconds(read=times * size, written=size)


def stages_behind(roots: Sequence[Node]) -> list[Stage]:
    return [each for each in ancestors(roots) if isinstance(each, Stage)]


def stages_read_by(stage: Stage) -> list[Stage]:
    behind = (each for operand in stage.inputs for each in fused_behind(operand))
    return [each for each in dict.fromkeys(behind) if isinstance(each, Stage)]


def result_stage(planner: Planner, root: Node) -> tuple[Node, Stage]:
    """`root` as a stage, or as a view of all of one, and that stage."""
    base, *views = fused_behind(root)
    is_view = all(isinstance(v, Fused) and not v.cost and v.size == base.size for v in views)
    if is_view and isinstance(base, Stage) and not isinstance(base, Upload):
        return root, base
    stage = own_stage(planner, root)
    return stage, stage


def own_stage(planner: Planner, root: Node) -> Stage:
    """`root` as a stage whose tiles can be handed to the user."""
    if isinstance(root, Upload) and root.is_in_memory:
        return Materialize(root, root.layout)  # without a cluster, its tiles are the user's own
    return materialize(planner, root)
