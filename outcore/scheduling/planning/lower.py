"""Lowering an op graph: sharing what is repeated, and deciding what is fused and what is stored."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

import numpy as np

from outcore.base.regions import Region, Shape, whole
from outcore.base.traversal import ancestors
from outcore.graph.cancelling import cancel_pairs
from outcore.graph.core import cost
from outcore.graph.core.canonical import make_key
from outcore.graph.core.leaves import Constant
from outcore.graph.core.lowering import Arrays, Planner, TaskLimits
from outcore.graph.core.materialize import Materialize, fit_tiles, fused_behind, materialize
from outcore.graph.core.node import Fused, Leaf, Node, Stage
from outcore.graph.core.reader import Reader
from outcore.graph.core.records import RecordStage
from outcore.graph.core.retiling import Retile, retile
from outcore.graph.core.streamed import in_batches
from outcore.graph.core.traffic import read_seconds
from outcore.graph.importing.in_place import open_in_place
from outcore.graph.rewrite import rewrite, stack_statistics
from outcore.graph.selection.pushdown import push_selections
from outcore.graph.selection.sampling.rewrite import sample_operands
from outcore.graph.sparsity import settle_sparsity
from outcore.graph.streaming import lower_streaming
from outcore.scheduling.workspace import Workspace
from outcore.storage.formats.csr_rows import CsrRows
from outcore.storage.formats.in_memory.arrays import MemoryArray, hold_arrays
from outcore.storage.source import Block, Entries, Source
from outcore.storage.tiles.store import TileStore
from outcore.storage.triplets.loading import load_arrays, loaded_bytes

# A longer chain is cut, which bounds each task's temporaries and its depth of recursion.
_DEEPEST_FUSION = 48
# A copy that is larger than memory also takes disk, so it must save this many times its cost.
_LARGE_COPY_MARGIN = 3

# This makes those tiles of a stage that are not yet in a store, which lies in the workspace.
Filling = Callable[[Planner, Workspace, Stage, TileStore], None]


class KeptAnalyses(Protocol):
    """Where a planner finds what has been learnt from data before."""

    examined: set[Node | None]  # These ops were lowered according to the values of their inputs.

    def find(self, op: Node | None, key: object, work: Callable[[], Arrays]) -> Arrays: ...

    def import_entries(self, planner: Planner, entries: Entries, fill: Filling) -> Source: ...


class GraphPlanner(Planner):
    """Lowers an op graph within the limits of a task. `run` evaluates a lowered node."""

    def __init__(
        self,
        limits: TaskLimits,
        run: Callable[[Planner, Node], Block],
        fill: Filling,
        kept: KeptAnalyses,
    ) -> None:
        super().__init__(limits)
        self._run, self._fill, self._kept = run, fill, kept
        self._outputs: Sequence[Node] = ()  # This is the op graph as it was last lowered.
        self._ops: dict[Node, Node] = {}  # This has the op that each stored node came from.
        self._retiled: dict[Node, Shape] = {}  # These ops' results are copied for such reads.
        self._op: Node | None = None  # This is the op that is being lowered.
        self._imported: dict[Entries, Source] = {}
        self.loaded = 0  # This counts the bytes of the files that were read into memory.

    def probe(self, target: Node) -> Block:
        self._kept.examined.add(self._op)
        return self._run(self, target)

    def analysis(self, key: object, work: Callable[[], Arrays], of_op: bool = True) -> Arrays:
        self._kept.examined.add(self._op)
        return self._kept.find(self._op if of_op else None, key, work)

    def peek(self, target: Node, regions: Sequence[Region]) -> list[np.ndarray] | None:
        if any(isinstance(each, Stage) and not each.resident for each in fused_behind(target)):
            return None
        self._kept.examined.add(self._op)
        reader = Reader(attrgetter("resident"))
        return [np.array(reader.read(target, region)) for region in regions]

    def import_entries(self, entries: Entries) -> Source:
        self._kept.examined.add(self._op)
        if entries not in self._imported:  # The operands of a sparse product are lowered twice.
            self._imported[entries] = self._import(entries)
        return self._imported[entries]

    def _import(self, entries: Entries) -> Source:
        if self.loaded + loaded_bytes(entries) > self.memory // 3:
            in_place = open_in_place(self, entries)
            return in_place or self._kept.import_entries(self, entries, self._fill)
        arrays = self.analysis("entries", partial(load_arrays, entries))
        source = hold_arrays(arrays, entries.shape)
        self.loaded += source.nbytes
        return source

    def _retile(self, stored: Node, piece: Shape) -> Node:
        if isinstance(stored, Leaf) and isinstance(stored.data, CsrRows):
            return Constant(self._kept.import_entries(self, stored.data.matrix, self._fill))
        return retile(self, stored, piece)

    def lower(self, outputs: Sequence[Node]) -> list[Node]:
        """Return fused nodes and stages that have the values of `outputs`."""
        distinct = push_selections(stack_statistics(_deduplicate(cancel_pairs(outputs))))
        settled = settle_sparsity(distinct, self, self._lower_inputs)
        self._outputs = rewrite(self, sample_operands(settled))
        return self._lower_rewritten(self._outputs)

    def lower_over_copies(self, pieces: Mapping[Node, Shape]) -> list[Node]:
        """Lower the same graph again, and retile some stored nodes for reads of these shapes."""
        self._retiled = {self._ops[each]: pieces[each] for each in pieces if each in self._ops}
        return self._lower_rewritten(self._outputs)

    def _lower_inputs(self, op: Node) -> list[Node]:
        inputs = self._lower_rewritten(rewrite(self, sample_operands(op.inputs)))
        self._op = op
        return inputs

    def _lower_rewritten(self, outputs: Sequence[Node]) -> list[Node]:
        shared = _count_forks(list(ancestors(outputs)), outputs)
        depth: dict[Node, int] = defaultdict(int)

        def lower_op(each: Node, lower: Callable[[], Node]) -> Node:
            self._op = each
            result = lower()
            # The shape of a stage of records is their number, which only lowering can know.
            is_packed = isinstance(result, Stage) and result.is_packed
            is_alike = (
                is_packed or isinstance(result, RecordStage) or _describe(result) == _describe(each)
            )
            assert is_alike, f"lowering turned {each} into {result}"
            if isinstance(result, Fused) and result.size:
                chain = result.levels + max(
                    (depth[operand] for operand in result.inputs), default=0
                )
                if chain > _DEEPEST_FUSION or _is_worth_sharing(self, result, shared.get(each, 1)):
                    result = materialize(self, in_batches(result))
                else:
                    depth[result] = chain
            if isinstance(result, Fused):
                return result
            if each in self._retiled:
                result = self._retile(result, self._retiled[each])
            self._ops.setdefault(result, each)
            return result

        return lower_streaming(self, outputs, lower_op)


def _describe(target: Node) -> tuple[Any, ...]:
    return target.shape, target.dtype, target.sparse


def _deduplicate(outputs: Sequence[Node]) -> list[Node]:
    """Return the same graph with each subexpression once, however often it was written."""
    first: dict[Any, Node] = {}
    same: dict[Node, Node] = {}
    for each in ancestors(outputs):
        rewired = each.rewire(same.__getitem__)
        key = type(rewired), make_key(tuple(rewired.arguments().values()), _name_object)
        same[each] = first.setdefault(key, rewired)
    return [same[each] for each in outputs]


def _name_object(value: Any) -> Hashable:
    """Tell objects apart within this process."""
    if isinstance(value, MemoryArray):
        return id(value.array) if value.shape else (value.array.dtype, value.array.tobytes())
    # Users' functions that compare equal may still compute different things.
    return value if isinstance(value, Hashable) and not callable(value) else id(value)


def _count_forks(order: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, int]:
    """Find the nodes at which the graph forks to several stages, and count those stages."""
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


def _is_worth_sharing(planner: Planner, target: Node, times: int) -> bool:
    if times < 2 or target.streamed:  # Whether to store those is for `lower_streaming` to say.
        return False
    stored = (each for each in fused_behind(target) if not isinstance(each, Fused))
    rests_on = sum(each.block_bytes(whole(each.shape)) for each in stored)
    # A tensor that is generated from far less data may not fit any disk, so it is not stored.
    size = target.block_bytes(whole(target.shape))
    if size > 16 * rests_on:
        return False
    saved = (times - 1) * read_seconds(target, whole(target.shape))
    margin = _LARGE_COPY_MARGIN if size > planner.memory else 1
    return saved > margin * cost.seconds(read=times * size, written=size)


def stages_behind(roots: Sequence[Node]) -> list[Stage]:
    """List all the stages that `roots` are made from, inputs first."""
    return [each for each in ancestors(roots) if isinstance(each, Stage)]


def stages_read_by(stage: Stage) -> list[Stage]:
    """List the stages whose tiles the tasks of `stage` read."""
    behind = (each for operand in (*stage.inputs, *stage.peers) for each in fused_behind(operand))
    return [each for each in dict.fromkeys(behind) if isinstance(each, Stage)]


def result_stage(planner: Planner, root: Node) -> tuple[Node, Stage]:
    """Return the node to read for `root`, and the stage that stores it.

    A view of a whole stage reuses that stage without a copy.
    """
    base, *views = fused_behind(root)
    is_view = all(isinstance(v, Fused) and not v.cost and v.size == base.size for v in views)
    if is_view and isinstance(base, Stage) and base.supplied is None:
        return root, base
    stage = own_stage(planner, root)
    return stage, stage


def own_stage(planner: Planner, root: Node) -> Stage:
    """Return `root` as a stage whose tiles can be handed to the user."""
    if isinstance(root, Stage) and root.resident:
        # Without a cluster, its tiles are views of the user's own array, so they are copied.
        return Materialize(root, root.layout)
    if isinstance(root, Retile):  # Its slabs suit only the stages that read it.
        return root.operand if isinstance(root.operand, Stage) else fit_tiles(planner, root)
    return materialize(planner, root)
