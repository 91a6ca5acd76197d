"""`einsum` and its special cases, as transposes, sums and one product for each pair."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from outcore.api.core.conversion import as_nodes
from outcore.api.core.expression import Expression, as_expression
from outcore.api.numpy_functions import matrices
from outcore.api.numpy_functions.refusals import make_refusal
from outcore.base.dtypes import promote
from outcore.base.errors import InvalidArgumentError
from outcore.graph.array.integers import convert_exactly, multiply_exactly
from outcore.graph.array.views import normal_axes
from outcore.kernels.integers import widen_integer

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
_SUBSCRIPTS = re.compile(rf"{_TERM}(,{_TERM})*(->{_TERM})?")


class _Operand(NamedTuple):
    """A tensor with a label for each axis."""

    tensor: Expression
    labels: Sequence[Hashable]

    @property
    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.tensor.shape, strict=True))

    def arrange(self, *groups: Sequence[Hashable]) -> Expression:
        """Return the tensor with one axis for each group of labels. Absent labels have size 1."""
        order = [self.labels.index(x) for group in groups for x in group if x in self.labels]
        shape = [math.prod(self.sizes.get(x, 1) for x in group) for group in groups]
        return self.tensor.transpose(order).reshape(shape)

    def sum_except(self, kept: Collection[Hashable]) -> _Operand:
        axes = [at for at, label in enumerate(self.labels) if label not in kept]
        total = self.tensor.sum(axes, self.tensor.dtype) if axes else self.tensor
        return _Operand(total, [label for label in self.labels if label in kept])

    def take_diagonals(self) -> _Operand:
        """Return the term in which no label occurs twice."""
        for second, label in enumerate(self.labels):
            if (first := self.labels.index(label)) != second:
                if self.tensor.shape[first] != self.tensor.shape[second]:
                    raise _make_size_error(
                        label, self.tensor.shape[first], self.tensor.shape[second]
                    )
                others = [x for at, x in enumerate(self.labels) if at not in (first, second)]
                diagonal = matrices.diagonal(self.tensor, 0, first, second)
                return _Operand(diagonal, [*others, label]).take_diagonals()
        return self


def _make_size_error(label: Hashable, first: int, second: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"einsum: the axis {label!r} has the sizes {first} and {second}; check the subscripts"
    )


def _multiply(op: str, a: Expression, b: Expression) -> Expression:
    left, right = as_nodes(op, a, b)
    return Expression(multiply_exactly(left, right, op))


def _contract(a: _Operand, b: _Operand, kept: Collection[Hashable]) -> _Operand:
    """Multiply two terms, and sum over the labels that are not `kept`."""
    differing = [x for x in a.labels if b.sizes.get(x, a.sizes[x]) != a.sizes[x]]
    for label in differing:
        if 1 not in (a.sizes[label], b.sizes[label]):
            raise _make_size_error(label, a.sizes[label], b.sizes[label])
    # An axis that is broadcast is as good as absent.
    a, b = (
        t.sum_except([x for x in t.labels if x not in differing or t.sizes[x] != 1]) for t in (a, b)
    )
    a, b = a.sum_except([*kept, *b.labels]), b.sum_except([*kept, *a.labels])
    rows, columns = ([x for x in t.labels if x not in u.labels] for t, u in ((a, b), (b, a)))
    batch = [x for x in a.labels if x in b.labels and x in kept]
    inner = [x for x in a.labels if x in b.labels and x not in kept]
    if inner and (
        (rows and columns) or (len(inner) == 1 and not batch and len(rows + columns) < 2)
    ):
        stack, labels, sizes = [[x] for x in batch], batch + rows + columns, a.sizes | b.sizes
        product = a.arrange(*stack, rows, inner) @ b.arrange(*stack, inner, columns)
        return _Operand(product.reshape([sizes[x] for x in labels]), labels)
    labels = [*a.labels, *columns] if rows or not columns else list(b.labels)
    left, right = (t.arrange(*([x] for x in labels)) for t in (a, b))
    if len(labels) != 2:
        left, right = left.todense(), right.todense()
    return _Operand(_multiply("einsum", left, right), labels).sum_except(kept)


def _contract_all(
    operands: Sequence[Any], inputs: Sequence[Any], output: Sequence[Any]
) -> Expression:
    made = {id(each): as_expression(each) for each in operands}
    dtype = promote(*(each.dtype for each in made.values()))
    # Only the result must fit an integer dtype, and not each step on the way.
    wide = widen_integer(dtype) if dtype.kind in "iu" else dtype
    cast = {key: x if x.dtype == wide else x.astype(wide) for key, x in made.items()}
    tensors = [cast[id(each)] for each in operands]
    total, *rest = (_Operand(*pair).take_diagonals() for pair in zip(tensors, inputs, strict=True))
    for at, term in enumerate(rest):
        total = _contract(total, term, [*output, *(x for t in rest[at + 1 :] for x in t.labels)])
    result = total.sum_except(output).arrange(*([label] for label in output))
    return result if wide == dtype else Expression(convert_exactly(result._node, dtype, "einsum"))


def _expand_ellipsis(term: str, count: int) -> list[Hashable]:
    before, dots, after = term.partition("...")
    return [*before, *(range(-count, 0) if dots else ()), *after]


def _einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Expression:
    if not isinstance(subscripts, str):
        raise make_refusal("numpy.einsum without a string of subscripts")
    if isinstance(optimize, list):  # Other values only permit another order.
        raise make_refusal("numpy.einsum with a path of its own")
    text = subscripts.replace(" ", "")
    given, arrow, wanted = text.partition("->")
    terms, ranks = given.split(","), [np.ndim(each) for each in operands]
    extra = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=False)]
    inputs = list(map(_expand_ellipsis, terms, extra))
    once = sorted(x for x in given if x.isalpha() and given.count(x) == 1)
    output = _expand_ellipsis(wanted if arrow else "..." + "".join(once), max(extra))
    labels = {label for each in inputs for label in each}
    is_valid = (
        _SUBSCRIPTS.fullmatch(text)
        and (len(terms), list(map(len, inputs))) == (len(operands), ranks)
        and len(set(output) & labels) == len(output)
        and (-1 in output or -1 not in labels)
    )
    if not is_valid:
        raise InvalidArgumentError(
            f"einsum: the subscripts {subscripts!r} do not fit operands with {ranks} axes; give "
            "one letter for each axis, and each of the result's once"
        )
    return _contract_all(operands, inputs, output)


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Expression:
    shapes = np.shape(a), np.shape(b)
    pairs = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = (normal_axes("tensordot", p, len(s)) for p, s in zip(pairs, shapes, strict=True))
    if [shapes[0][at] for at in left] != [shapes[1][at] for at in right]:
        raise InvalidArgumentError(
            f"tensordot: axes {left} of shape {shapes[0]} do not match axes {right} of shape "
            f"{shapes[1]}; check their order"
        )
    first, shared = range(len(shapes[0])), dict(zip(right, left, strict=True))
    second = [shared.get(at, ~at) for at in range(len(shapes[1]))]
    return _contract_all((a, b), (first, second), [x for x in (*first, *second) if x not in left])


def _dot(a: Any, b: Any) -> Expression:
    a, b = as_expression(a), as_expression(b)
    if not a.ndim or not b.ndim:
        return _multiply("dot", a, b)
    return _tensordot(a, b, (-1, -2)) if b.ndim > 2 else a @ b


def _inner(a: Any, b: Any) -> Expression:
    return _tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0)


def vecdot(a: Any, b: Any) -> Expression:
    """As NumPy's, along the last axis."""
    if not np.ndim(a) or np.shape(a)[-1:] != np.shape(b)[-1:]:
        raise InvalidArgumentError(
            f"vecdot: the shapes {np.shape(a)} and {np.shape(b)} must end in the same size"
        )
    return _einsum("...i,...i", as_expression(a).conj(), b)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.einsum: _einsum,
    np.tensordot: _tensordot,
    np.linalg.tensordot: _tensordot,
    np.dot: _dot,
    np.inner: _inner,
    np.linalg.vecdot: vecdot,
    np.outer: lambda a, b: _multiply(
        "outer", as_expression(a).reshape(-1, 1), as_expression(b).reshape(-1)
    ),
    np.linalg.matmul: lambda x1, x2: np.matmul(x1, x2),
}
