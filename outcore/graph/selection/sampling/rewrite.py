"""Asking the dense operands of a sparse result only for its stored entries.

The request goes through element-wise ops and views. A product answers it with one dot product for
each entry, `pairwise` with small calls, and anything else by reading around the entries.
"""

from __future__ import annotations

from collections.abc import Sequence

from outcore.base.dtypes import HALVES, LINALG, widen
from outcore.base.traversal import ancestors
from outcore.graph.array.elementwise import REQUIRE_FINITE, WHERE, Elementwise, cast
from outcore.graph.array.support import Support, find_support
from outcore.graph.array.views import Broadcast, ToDense, Transpose, dense, transpose, unit_axes
from outcore.graph.core.leaves import Full
from outcore.graph.core.node import Node
from outcore.graph.custom.ops import Pairwise
from outcore.graph.linalg.matmul.op import MatMul
from outcore.graph.reductions.op import Reduce
from outcore.graph.reductions.topk import TopK
from outcore.graph.selection.sampling.ops import (
    Sample,
    SampledPairwise,
    SampledProduct,
    spread_over,
)
from outcore.graph.selection.sampling.views import AtEntries
from outcore.kernels.reductions.declared import is_sum

# The values of a node at the entries of a support.
Request = tuple[Node, Support]

# A product of at most this many times its two edges costs little more than reading its operands.
_THIN_EDGE = 256
# An absent entry is +0, even where the dense expression has -0. These tell the two apart.
_SEE_SIGNED_ZEROS = "signbit", "copysign", "arctan2"


def sample_operands(outputs: Sequence[Node]) -> Sequence[Node]:
    """Return nodes with the values of `outputs`, in which a sparse result costs its entries."""
    made: dict[Node, Node] = {}
    answers: dict[Request, Node] = {}
    behind: dict[Node, Node] = {}  # These dense nodes are sparse ones with the zeros filled in.
    for each in ancestors(outputs):
        result = each.rewire(made.__getitem__)
        if isinstance(result, Sample) and min(result.shape) > 1:
            found = _sample(result.operand, find_support(result.matrix), answers)
            result = found if found.sparse else spread_over(result.matrix, found)
        elif isinstance(result, Elementwise) and result.sparse:
            result = _sample_dense_inputs(result, answers)
        elif isinstance(result, Reduce) and result.operand in behind:
            result = result.rewire(behind.__getitem__)
        elif sparse := _find_sparse_form(result, behind):
            behind[result] = sparse
        made[each] = result
    return [made[each] for each in outputs]


def _find_sparse_form(x: Node, behind: dict[Node, Node]) -> Node | None:
    if isinstance(x, ToDense):
        return x.operand
    if not _is_plain(x) or x.name in _SEE_SIGNED_ZEROS or not all(y in behind for y in x.inputs):
        return None
    return result if (result := x.rewire(behind.__getitem__)).sparse else None


def _sample_dense_inputs(op: Elementwise, answers: dict[Request, Node]) -> Node:
    full = [x for x in op.inputs if not x.sparse and _is_full(x, op)]
    if not full:
        return op
    (matrix,) = op.carriers
    sampled = {x: _sample(cast(x, widen(x.dtype)), find_support(matrix), answers) for x in full}
    operands = tuple(sampled.get(x, x) if isinstance(x, Node) else x for x in op.operands)
    if op.function == WHERE:
        return Elementwise(WHERE, operands, op.dtype)
    return AtEntries(matrix, op.function, operands, op.dtype, op.options)


def _is_full(x: Node, matrix: Node) -> bool:
    """Whether `x` is as large as the matrix, and is not merely a vector or a number."""
    return x.ndim == 2 and min(x.shape) > 1 and x.size == matrix.size


def _is_plain(x: Node) -> bool:
    """Whether `x` is an element-wise op that sparse blocks can hold, and that checks nothing."""
    if not isinstance(x, Elementwise) or x.compiled or x.quantizes or x.function == REQUIRE_FINITE:
        return False
    return all(each.dtype not in HALVES for each in (x, *x.inputs) if _is_full(each, x))


def _sample(x: Node, support: Support, answers: dict[Request, Node]) -> Node:
    """Return a sparse node, or a vector or a number, that agrees with `x` at the entries."""

    def list_unanswered(request: Request) -> list[Request]:
        return [] if request in answers else _pass_on(*request)

    for request in ancestors([(x, support)], list_unanswered):
        if request not in answers:
            answers[request] = _answer(*request, [answers[each] for each in _pass_on(*request)])
    return _flip(answers[x, support], support.is_transposed)


def _pass_on(x: Node, support: Support) -> list[Request]:
    if x.sparse or not _is_full(x, support.matrix):
        return []
    if isinstance(x, Transpose):
        return [(x.operand, support.T)]
    is_plain = _is_plain(x) and not _compares_with_own_total(x) and not _meets_own_extreme(x)
    if is_plain or isinstance(x, Broadcast | ToDense):
        return [(each, support) for each in x.inputs]
    return []


def _compares_with_own_total(x: Node) -> bool:
    """Whether this may be like `p == p.max(1)`, for which `p` must have the same bits twice."""
    if x.dtype.kind != "b":
        return False
    smaller = (each for each in ancestors([x]) if each.size < x.size)
    return any(_is_full(y, x) and not y.sparse for each in smaller for y in each.inputs)


def _meets_own_extreme(x: Node) -> bool:
    """Whether this is like `p.max(1) - p` for a product, where other bits could change a sign."""

    def list_full(each: Node) -> list[Node]:
        return [y for y in each.inputs if _is_full(y, x) and not y.sparse]

    if all(_is_full(y, x) and not isinstance(y, Broadcast) for y in x.inputs):
        return False
    extremes: list[Node] = [
        each
        for each in ancestors([x])
        if isinstance(each, TopK) or (isinstance(each, Reduce) and not is_sum(each.reduction))
    ]
    products = {each for each in ancestors(extremes, list_full) if isinstance(each, MatMul)}
    return not products.isdisjoint(y for y in ancestors([x], list_full) if _is_full(y, x))


def _answer(x: Node, support: Support, inputs: list[Node]) -> Node:
    """Return the values of `x`, lying as those of `support.matrix` do, given its inputs' values."""
    matrix, is_transposed = support
    if isinstance(x, Elementwise) and inputs:
        remaining = iter(inputs)
        operands = tuple(next(remaining) if isinstance(y, Node) else y for y in x.operands)
        return AtEntries(matrix, x.function, operands, x.dtype, x.options)
    if inputs:
        return inputs[0]
    if isinstance(x, Full):
        return Full((), x.dtype, x.value)
    if x.sparse or not _is_full(x, matrix):
        # Only a dense vector can be broadcast over the entries.
        return _flip(x if x.size == matrix.size else dense(x), is_transposed)
    if isinstance(x, MatMul) and _is_worth_sampling(x):
        sides = x.a, _flip(x.b)
        return SampledProduct(matrix, *sides[:: -1 if is_transposed else 1])
    if isinstance(x, Pairwise):
        points = (x.y, x.x) if is_transposed else (x.x, x.y)
        return SampledPairwise(matrix, x.function, (*points, *x.params), is_transposed, x.dtype)
    return Sample(matrix, _flip(x, is_transposed))


def _is_worth_sampling(x: MatMul) -> bool:
    """Integers are checked for overflow, and some zeros cancel a NaN, only in a whole product."""
    skips_zeros = x.rule.skips_zeros_of or x.rule.trusts_patterns
    depth = min(x.a.shape[1], 1 if x.a.sparse or x.b.sparse else _THIN_EDGE)
    is_large = 0 < sum(x.shape) * depth < x.size
    return x.dtype in LINALG and not skips_zeros and is_large


def _flip(x: Node, is_flipped: bool = True) -> Node:
    if not is_flipped or x.size == 1:
        return x
    if isinstance(x, Transpose):
        return x.operand
    return transpose(x if x.ndim == 2 else unit_axes(x, (1, *x.shape)))
