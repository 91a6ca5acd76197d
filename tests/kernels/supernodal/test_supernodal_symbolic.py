"""The symbolic analysis, against eliminating a dense pattern."""

import numpy as np
import pytest
import scipy.sparse as sp

from outcore.graph.linalg.cholesky.sparse import analysis, matrix
from outcore.kernels.supernodal import symbolic
from sparse_matrices import PATTERNS, fill_pattern


def eliminate(pattern):
    filled = np.tril(pattern)
    for column in range(len(filled)):
        rows = column + np.flatnonzero(filled[column:, column])
        filled[np.ix_(rows, rows)] = True
    return np.tril(filled)


@pytest.mark.parametrize("ordering", ["auto", "natural", "random"])
@pytest.mark.parametrize("name", PATTERNS)
def test_the_tree_and_the_counts_are_those_of_elimination(name, ordering):
    a = fill_pattern(PATTERNS[name]())
    size, graph = a.shape[0], matrix.build_graph(sp.tril(a, format="csr"))
    order = np.random.default_rng(1).permutation(size) if ordering == "random" else ordering
    found = analysis.analyse(graph, order)
    assert sorted(found.permutation) == list(range(size))
    filled = eliminate(a.toarray()[np.ix_(found.permutation, found.permutation)] != 0)
    assert found.counts.tolist() == filled.sum(axis=0).tolist()
    below = np.tril(filled, -1)
    assert found.parent.tolist() == np.where(below.any(axis=0), below.argmax(axis=0), -1).tolist()
    for first, stop in zip(found.supernodes, found.supernodes[1:], strict=False):
        assert (filled[stop:, first:stop].any(axis=1) == filled[stop:, stop - 1]).all()


def test_postorder_keeps_subtrees_together_and_siblings_in_the_given_order():
    parent = np.array([4, 3, 4, 5, 5, -1, -1], np.int32)
    ascending = np.arange(7, dtype=np.int32)
    assert symbolic.postorder(parent, ascending).tolist() == [1, 3, 0, 2, 4, 5, 6]
    assert symbolic.postorder(parent, ascending[::-1].copy()).tolist() == [6, 2, 0, 4, 1, 3, 5]
