"""Several reductions of one tensor that behave as a single reduction.

Their states and results have different dtypes, so they are packed side by side into one more axis
of 64-bit words, which comes last. Each reduction works on a view of its own words.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from outcore.base.traversal import ancestors
from outcore.graph.array.elementwise import Elementwise
from outcore.graph.core.node import Node
from outcore.kernels.reductions.entries import Reducer
from outcore.kernels.ufuncs import allocate_result

WORD = np.dtype("uint64")


@dataclass(frozen=True, eq=False)
class Bundle:
    """Reduction `i` takes `expressions[i]` of the data and gives a result of `dtypes[i]`.

    An expression is a graph of element-wise nodes whose leaves stand for the data, unless `split`
    is given other values for them.
    """

    reductions: tuple[Reducer, ...]
    expressions: tuple[Node, ...]
    dtypes: tuple[np.dtype, ...]

    @property
    def name(self) -> str:
        return "_".join(dict.fromkeys(reduction.name for reduction in self.reductions))

    @cached_property
    def steps(self) -> list[Elementwise]:
        """The nodes that evaluate the expressions, inputs first."""
        return [each for each in ancestors(self.expressions) if isinstance(each, Elementwise)]

    @cached_property
    def _state_types(self) -> list[tuple[int, np.dtype]]:
        pairs = zip(self.reductions, self.expressions, strict=True)
        return [reduction.state_type(expression.dtype) for reduction, expression in pairs]

    @cached_property
    def words(self) -> int:
        """The size of the last axis. Complex numbers need two words each."""
        return len(self.reductions) * (1 + any(dtype.kind == "c" for _, dtype in self._state_types))

    def _view_states(self, state: np.ndarray) -> Iterator[tuple[Reducer, np.ndarray]]:
        for at, (planes, dtype) in enumerate(self._state_types):
            yield self.reductions[at], view_packed(state[:planes], at, len(self.dtypes), dtype)

    def state_type(self, dtype: np.dtype) -> tuple[int, np.dtype]:
        """Return the number of planes and the dtype of the packed state."""
        return max(planes for planes, _ in self._state_types), WORD

    def start(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Return the state of no data. `shape` includes the axis of words."""
        state = np.zeros((self.state_type(dtype)[0], *shape), WORD)
        for (reduction, own), each in zip(self._view_states(state), self.expressions, strict=True):
            own[...] = reduction.start((1,) * (own.ndim - 1), each.dtype)
        return state

    def split(
        self, state: np.ndarray, data: np.ndarray, known: Mapping[Node, np.ndarray] | None = None
    ) -> Iterator[tuple[Reducer, np.ndarray, np.ndarray]]:
        """Yield each reduction with its view of `state` and its expression of `data`."""
        values = dict(known or {})
        for step in self.steps:
            blocks = [values.get(each, data) for each in step.inputs]
            shape = np.broadcast_shapes(*(each.shape for each in blocks)) if known else data.shape
            out = allocate_result(shape, step.dtype, blocks) if step.function.uses_out else None
            values[step] = step.call(blocks, out)
        for (reduction, own), each in zip(self._view_states(state), self.expressions, strict=True):
            yield reduction, own, values.get(each, data)

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        """Add `other` to `state`, in place."""
        pairs = zip(self._view_states(state), self._view_states(other), strict=True)
        for (reduction, own), (_, more) in pairs:
            reduction.merge(own, more)

    def finish(self, state: np.ndarray, out: np.ndarray) -> None:
        """Write the packed results into `out`."""
        out[...] = 0
        for at, (reduction, own) in enumerate(self._view_states(state)):
            reduction.finish(own, view_packed(out, at, len(self.dtypes), self.dtypes[at]))


def view_packed(words: np.ndarray, position: int, count: int, dtype: np.dtype) -> np.ndarray:
    """View one of the `count` arrays that are packed along the last axis of `words`."""
    width = words.shape[-1] // count
    return words[..., position * width : (position + 1) * width].view(dtype)[..., 0]
