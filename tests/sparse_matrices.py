"""Sparse positive definite matrices whose factors have different shapes."""

import numpy as np
import scipy.sparse as sp

from helpers import random


def shuffle(matrix, seed=0):
    order = np.random.default_rng(seed).permutation(matrix.shape[0])
    return sp.csr_array(matrix)[order][:, order]


def grid_laplacian(*sizes):
    """The Laplacian of a grid whose surroundings are held at zero."""
    matrix = sp.csr_array((1, 1))
    for size in sizes:
        line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))
        matrix = sp.kronsum(matrix, line, format="csr")
    return sp.csr_array(matrix)


def fill_pattern(pattern, dtype="float64", seed=0):
    """A diagonally dominant Hermitian matrix with random values where `pattern` has entries."""
    rng, below = np.random.default_rng(seed), sp.tril(pattern + pattern.T, -1, format="csr")
    below = sp.csr_array((random(rng, below.nnz, dtype), below.indices, below.indptr), below.shape)
    off = below + below.conj().T
    diagonal = abs(off).sum(axis=1) + rng.uniform(0.1, 1, pattern.shape[0])
    return sp.csr_array(off + sp.diags_array(diagonal), dtype=dtype)


def random_pattern(size, per_row, seed=0):
    return sp.random_array((size, size), density=min(1, per_row / size), rng=seed, format="csr")


def arrow(size):
    """A path, and a first row that is full."""
    pattern = sp.lil_array(grid_laplacian(size))
    pattern[0, :] = 1
    return sp.csr_array(pattern)


PATTERNS = {
    "cube": lambda: shuffle(grid_laplacian(6, 5, 5)),
    "square": lambda: shuffle(grid_laplacian(13, 12)),
    "random": lambda: random_pattern(130, 1.5),
    "path": lambda: grid_laplacian(90),
    "dense row": lambda: arrow(140),
    "diagonal": lambda: sp.eye_array(70, format="csr"),
    "full": lambda: sp.csr_array(np.ones((75, 75))),
    "one": lambda: sp.eye_array(1, format="csr"),
    "parts": lambda: shuffle(
        sp.block_diag([grid_laplacian(7, 7), sp.eye_array(9), grid_laplacian(4, 4, 4)])
    ),
}
