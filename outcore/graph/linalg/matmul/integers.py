"""A product of integers with a dense result, which raises if an entry does not fit its dtype."""

from __future__ import annotations

import numpy as np

from outcore.base.integers import check_fits
from outcore.base.regions import Region, Shape
from outcore.graph.core.node import node
from outcore.graph.linalg.matmul.dense import ProductTiles
from outcore.kernels import integers
from outcore.kernels.dense.products import mirror_lower
from outcore.storage.source import Block


@node
class IntegerProductTiles(ProductTiles):
    """The first plane of the state is the product in 64 bits. The second holds float64 estimates.

    Only the slabs whose terms are large enough to make a sum wrap around are estimated.
    """

    planes = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.state_dtype = integers.widen_integer(self.dtype)

    def working_bytes(self) -> int:
        # Estimating takes the slabs in float64, their absolute values and a product.
        slabs = sum(self._count_slab_bytes(self._list_largest_slabs()))
        held = self.state_bytes if self.state_dtype == self.dtype else 0
        return super().working_bytes() + held + 2 * slabs + self.state_bytes // 2

    def start(self, shape: Shape, out: np.ndarray | None) -> np.ndarray:
        return np.zeros((self.planes, *shape), self.state_dtype)

    def _add(self, state: np.ndarray, a: Block, b: Block, lower: bool, overwrite: bool) -> None:
        add = super()._add

        def multiply(left: Block, right: Block) -> np.ndarray:
            product = np.zeros((1, *state.shape[1:]))
            add(product, left, right, False, False)
            return product[0]

        term, is_dense = integers.bound_terms(a, b), not (self.a.sparse or self.b.sparse)
        if is_dense and min(state.shape[-2:]) > 4 and term * a.shape[-1] < 2**53:
            # Floats are exact here, and BLAS is far quicker than NumPy's loop for integers.
            exact = multiply(a.astype(np.float64), b.astype(np.float64))
            np.add(state[0], exact, out=state[0], dtype=state.dtype, casting="unsafe")
            del exact
        else:
            add(state, a, b, lower, overwrite)
        if integers.may_wrap(term, self.a.shape[-1]):
            estimates = _view_estimates(state)
            estimates += integers.estimate_product(self.name, self.dtype, a, b, multiply)

    def merge(self, state: np.ndarray, other: np.ndarray) -> None:
        state[0] += other[0]
        estimates = _view_estimates(state)
        estimates += _view_estimates(other)

    def finish(self, state: np.ndarray, region: Region, out: np.ndarray) -> None:
        if self._is_diagonal(region):
            mirror_lower(state, False)
        if state[1].any():
            integers.check_estimates(self.name, self.dtype, state[0], _view_estimates(state))
        check_fits(self.name, state[0], self.dtype)
        out[...] = state[0]


def _view_estimates(state: np.ndarray) -> np.ndarray:
    return state[1].view(np.float64)
