"""What the way a matrix is built says about its triangles, so that nothing has to be read."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import product
from typing import Literal

import numpy as np

from outcore.base.dtypes import INEXACT
from outcore.base.traversal import ancestors
from outcore.graph.array.elementwise import Elementwise, Operand
from outcore.graph.array.views import Broadcast, ToDense, Transpose, UnitAxes
from outcore.graph.core.leaves import Full, value_of
from outcore.graph.core.node import Node
from outcore.graph.custom.ops import Pairwise
from outcore.graph.linalg.matmul.op import MatMul
from outcore.graph.linalg.matrices import DiagonalMatrix, Tril

_KEEP_ZEROS = {"add", "subtract", "negative", "conjugate", "cast", "real", "check_finite"}
_COMMUTE_WITH_CONJUGATE = {"add", "subtract", "multiply", "divide", "negative", "cast"}
# Longer products are not multiplied out, since repeated squaring would double them each time.
_MOST_FACTORS = 16


def _is_matrix_transpose(x: Node) -> bool:
    return isinstance(x, Transpose) and x.axes == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)


def find_triangles(matrix: Node) -> set[str]:
    """Return those of "lower" and "upper" that may hold entries off the diagonal."""

    def list_operands(x: Node) -> tuple[Node, ...]:
        is_plain = isinstance(x, ToDense) or (isinstance(x, Elementwise) and x.name in _KEEP_ZEROS)
        has_number = len(x.inputs) < len(getattr(x, "operands", ()))
        is_alike = is_plain and not has_number and all(each.shape == x.shape for each in x.inputs)
        return x.inputs if is_alike or _is_matrix_transpose(x) else ()

    found: dict[Node, set[str]] = {}
    for x in ancestors([matrix], list_operands):
        if operands := list_operands(x):
            found[x] = set().union(*map(found.__getitem__, operands))
            if isinstance(x, Transpose):
                found[x] = {"upper" if side == "lower" else "lower" for side in found[x]}
        elif isinstance(x, DiagonalMatrix) and not x.k:
            found[x] = set()
        elif (isinstance(x, Tril) and x.k <= 0) or getattr(x, "is_lower_factor", False):
            found[x] = {"lower"}
        else:
            found[x] = {"lower", "upper"}
    return found[matrix]


def find_symmetry(matrix: Node) -> Literal["certain", "if kernels are", "unknown"]:
    """Say whether a matrix equals its adjoint. A kernel is `pairwise` of one set of points."""
    forms = _Forms()
    for x in ancestors([matrix], _list_seen_through):
        forms.add(x)
    if forms.get(matrix, False, False) != forms.get(matrix, True, True):
        return "unknown"
    return "if kernels are" if forms.has_kernel else "certain"


def _list_seen_through(x: Node) -> tuple[Node, ...]:
    is_plain = isinstance(x, Elementwise | MatMul | Pairwise | ToDense | DiagonalMatrix)
    is_vector = isinstance(x, UnitAxes) and x.operand.ndim == 1 and x.ndim == 2
    is_number = isinstance(x, Broadcast) and x.operand.size == 1
    return x.inputs if is_plain or is_vector or is_number or _is_matrix_transpose(x) else ()


class _Forms:
    """Numbers expressions, also transposed or conjugated. Equal numbers mean equal values."""

    def __init__(self) -> None:
        self.has_kernel = False
        self._numbers: dict[Hashable, int] = {}
        self._forms: dict[tuple[Node, bool, bool], int] = {}
        self._factors: dict[int, list[int]] = {}

    def _number(self, *parts: Hashable) -> int:
        return self._numbers.setdefault(parts, len(self._numbers))

    def get(self, x: Operand, transposed: bool, conjugated: bool) -> int:
        if not isinstance(x, Node):
            return self._number("number", np.conj(x).item() if conjugated else x)
        return self._forms[x, transposed, conjugated and x.dtype.kind == "c"]

    def add(self, x: Node) -> None:
        """Number a node whose inputs have their numbers."""
        for transposed, conjugated in product((False, True), {False, x.dtype.kind == "c"}):
            self._forms[x, transposed, conjugated] = self._find(x, transposed, conjugated)

    def _find(self, x: Node, transposed: bool, conjugated: bool) -> int:
        get = self.get
        if not _list_seen_through(x):
            value = x.value if isinstance(x, Full) else value_of(x)
            if value is not None and np.size(value) == 1:
                return get(np.asarray(value).item(), False, conjugated)
            name = id(x if value is None else value)
            return self._number(name, transposed and x.size > 1, conjugated)
        if isinstance(x, Elementwise):
            return self._find_elementwise(x, transposed, conjugated)
        if isinstance(x, MatMul):
            sides = [get(side, transposed, conjugated) for side in (x.a, x.b)]
            return self._number("matmul", *sides[:: -1 if transposed else 1])
        if isinstance(x, Pairwise):
            if get(x.x, False, False) != get(x.y, False, False):
                return self._number(id(x), transposed, conjugated)
            self.has_kernel = True
            return self._number(id(x), x.dtype.kind == "c" and transposed != conjugated)
        if isinstance(x, DiagonalMatrix):
            is_symmetric = not x.k and x.shape[-2] == x.shape[-1]
            diagonal = get(x.operand, False, conjugated)
            return self._number(x.shape, x.k, diagonal, transposed and not is_symmetric)
        # A vector broadcasts as a row, so a column of it is its transpose.
        flips = isinstance(x, Transpose) or (isinstance(x, UnitAxes) and x.shape[1] == 1)
        return get(x.inputs[0], transposed != flips, conjugated)

    def _find_elementwise(self, x: Elementwise, transposed: bool, conjugated: bool) -> int:
        if x.name in ("conjugate", "check_finite"):
            return self.get(x.operands[0], transposed, conjugated != (x.name == "conjugate"))
        is_inner = conjugated and x.name in _COMMUTE_WITH_CONJUGATE
        operands = [self.get(each, transposed, is_inner) for each in x.operands]
        if x.name in ("multiply", "divide") and x.dtype in INEXACT:
            if x.name == "divide":
                operands[1] = self._number("reciprocal", operands[1])
            factors = sorted(f for each in operands for f in self._factors.get(each, [each]))
            number = self._number("product", *factors)
            if len(factors) <= _MOST_FACTORS:
                self._factors[number] = factors
            return number
        if x.name in ("add", "multiply", "maximum", "minimum"):
            operands.sort()
        function = id(x.function.kernel), x.dtype, repr(x.options)
        return self._number(*function, conjugated and not is_inner, *operands)
