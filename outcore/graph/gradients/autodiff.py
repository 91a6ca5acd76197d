"""Reverse-mode differentiation. A gradient is a graph of ordinary ops, so it is out of core too."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from functools import reduce as fold_left

import numpy as np

from outcore.base.dtypes import HALVES, INEXACT, check_dtype
from outcore.base.errors import InputChangedError, InvalidArgumentError, UnsupportedError
from outcore.base.traversal import ancestors
from outcore.graph.array.elementwise import cast, ufunc
from outcore.graph.array.views import broadcast_to, dense, unit_axes, zeros_like
from outcore.graph.core.leaves import Full
from outcore.graph.core.node import Node
from outcore.graph.core.substitution import substitute
from outcore.graph.custom.captures import find_captured
from outcore.graph.custom.ops import Pairwise
from outcore.graph.gradients.origins import Detached, Forgotten, Lineage, Stored
from outcore.graph.gradients.snapshots import Check, IfUnchanged, make_checks
from outcore.graph.gradients.sparse import pull_back_sparsely
from outcore.graph.linalg.cholesky.gradient import differentiate_matrix
from outcore.graph.linalg.cholesky.op import Cholesky
from outcore.graph.reductions.op import reduce
from outcore.kernels.reductions.declared import SUM

_FORGOTTEN = (
    "grad: the gradient needs a tensor of shape {} that persist or save returned, and that is no "
    "longer in use or is only a copy; keep it in a variable until grad has been called. To treat "
    "a stored tensor as a constant, use oc.asarray(t.compute()), or oc.open(path) after a save"
)
_DETACHED = (
    "grad: y depends on xs through a Dask array, which has no gradient; use the tensor itself in "
    "place of its to_dask(). To treat it as a constant, use oc.asarray(t.compute())"
)
_CAPTURED = (
    "grad: the function given to {} uses a tensor that depends on xs, and has no gradient for it; "
    "apply that tensor outside the function, or give it to pairwise in params="
)


def gradients(y: Node, xs: Sequence[Node], upstream: Node | None, allow_unused: bool) -> list[Node]:
    """The gradient of `(y * upstream).sum()` with respect to each of `xs`."""
    for what, each in (("y", y), *((f"xs[{i}]", x) for i, x in enumerate(xs))):
        check_dtype("grad", what, each.dtype, INEXACT)
    trace = _Trace(y, set(xs))
    seed = Full(y.shape, y.dtype, 1) if upstream is None else dense(upstream)
    totals = trace.propagate(broadcast_to(cast(seed, y.dtype), y.shape))
    for position, x in enumerate(xs):
        if not (allow_unused or x in trace.order or Lineage([y]).includes_any({x})):
            raise InvalidArgumentError(
                f"grad: y was not computed from xs[{position}]. Pass the very tensor that y was "
                "built from, as writing v[0] twice makes two tensors; or pass allow_unused=True "
                "for a gradient of zeros"
            )
    return trace.restore_values([dense(totals.get(x) or zeros_like(x)) for x in xs])


class _Trace:
    """The graph behind `y`, continued through the stored tensors that depend on a wanted node."""

    def __init__(self, y: Node, wanted: Collection[Node]) -> None:
        self.y, self.wanted = y, wanted
        self.origins: dict[Node, Node] = {}
        self.order = dict.fromkeys(ancestors([y], self._find_operands))
        self.stored_as = {origin: stored for stored, origin in self.origins.items()}
        self.obstacles = {each: why for each in self.order if (why := self._explain_obstacle(each))}
        self.on_path = {*wanted, *self.obstacles}
        for each in self.order:
            # Integer results stop gradients. Quantized codes stay on the path, so that grad raises
            # instead of giving zeros.
            reached = self.on_path.intersection(self._find_operands(each))
            coded = each.quantizes or any(operand.dtype not in INEXACT for operand in reached)
            if reached and (each.dtype in INEXACT or coded):
                self.on_path.add(each)

    def _find_operands(self, each: Node) -> Sequence[Node]:
        if not isinstance(each, Stored) or not each.lineage.includes_any(self.wanted):
            return each.inputs
        if each not in self.origins:
            self.origins[each] = each.rebuild_origin()
        return [self.origins[each]]

    def _explain_obstacle(self, each: Node) -> str | None:
        """The error for a node that depends on a wanted one in a way that cannot be followed."""
        if each.dtype not in INEXACT:
            return None
        if isinstance(each, Detached) and each.lineage.includes_any(self.wanted):
            return _DETACHED
        if isinstance(each, Forgotten) and each.lineage.includes_any(self.wanted):
            return _FORGOTTEN.format(each.shape)
        if (captured := find_captured(each)) and Lineage(captured).includes_any(self.wanted):
            return _CAPTURED.format(each.name)
        return None

    def propagate(self, seed: Node) -> dict[Node, Node]:
        """The gradient for each node on the path, given `seed`, which is the one for `y`."""
        flowing, totals = {self.y: [seed]}, {}
        for each in reversed(self.order):
            if each not in flowing:
                continue
            if each in self.obstacles:
                raise UnsupportedError(self.obstacles[each])
            totals[each] = total = fold_left(partial(ufunc, np.add), flowing.pop(each))
            if (origin := self.origins.get(each)) in self.on_path:
                flowing.setdefault(origin, []).append(_sum_to_shape(origin, total))
            operands = {
                at: operand
                for at in each.select_differentiated(self.wanted)
                if (operand := each.inputs[at]) in self.on_path
            }
            shares = self._pull_back(each, total, list(operands)) if operands else ()
            for operand, share in zip(operands.values(), shares, strict=True):
                if share:
                    flowing.setdefault(operand, []).append(_sum_to_shape(operand, share))
        return totals

    def _pull_back(self, each: Node, total: Node, positions: list[int]) -> Sequence[Node | None]:
        """The gradients for some inputs. If a rule needs a value that is stored, it reads that."""
        stored = self.stored_as.get(each, each)
        if (stored.shape, stored.dtype) != (each.shape, each.dtype):
            stored = each
        if isinstance(each, Cholesky):
            return [differentiate_matrix(stored, dense(total))]
        shares = pull_back_sparsely(each, total, positions, self.wanted, self.on_path)
        if stored is each:
            return shares
        known = {other: other for other in (total, *each.inputs)}
        return [share and substitute([share], known | {each: stored})[0] for share in shares]

    def restore_values(self, results: list[Node]) -> list[Node]:
        """`results`, reading the files of forgotten tensors. Raises if a needed value has gone."""
        needed = set(ancestors(results))
        files: dict[Node, Node] = {}
        checks: list[Check] = []
        for stored, origin in self.origins.items():
            assert isinstance(stored, Stored)
            sources = list(ancestors([origin]))
            # The gradient of `pairwise` calls its function, without reading its node.
            used = (each for each in sources if each in needed or isinstance(each, Pairwise))
            checks += make_checks(used, stored.fingerprints)
            for each in needed.intersection(sources):
                data = getattr(each, "data", None)
                if data is not None and data.location and data.label == stored.data.label:
                    raise InputChangedError(
                        f"grad: the gradient needs the values that {data.label} held before it "
                        "was saved over; save the result under another name"
                    )
                if isinstance(each, Forgotten):
                    if (reopened := each.reopen()) is None:
                        raise UnsupportedError(_FORGOTTEN.format(each.shape))
                    files[each] = reopened
        restored = substitute(results, files)
        return [IfUnchanged(each, tuple(checks)) for each in restored] if checks else restored


def _sum_to_shape(x: Node, gradient: Node) -> Node:
    """Sum a gradient over the axes along which `x` was broadcast."""
    padded = (1,) * (gradient.ndim - x.ndim) + x.shape
    axes = [a for a, size in enumerate(gradient.shape) if size != padded[a]]
    summed = reduce(gradient, SUM, axes, keepdims=True) if axes else gradient
    summed = dense(summed) if x.dtype in HALVES else summed  # No sparse tensor has such a dtype.
    return cast(unit_axes(summed, x.shape), x.dtype)
