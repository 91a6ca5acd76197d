"""Least squares, or ridge regression, on a sparse matrix of any number of rows.

    python least_squares.py illc1033.mtx.gz illc1033_rhs1.mtx.gz [--ridge 0.01]

The files may be in any format that oc.open reads.
"""

import argparse

import numpy as np
import scipy.sparse as sp

import outcore as oc


def made_up() -> tuple[oc.Tensor, oc.Tensor]:
    rng = np.random.default_rng(0)
    x = sp.random_array((10_000, 100), density=0.05, rng=rng)
    return oc.asarray(x), oc.asarray(x @ np.ones(100) + rng.normal(0, 0.01, 10_000))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("matrix", nargs="?")
    parser.add_argument("targets", nargs="?")
    parser.add_argument("--ridge", type=float, default=0.0)
    arguments = parser.parse_args()
    if arguments.matrix and not arguments.targets:
        parser.error("give the targets' file after the matrix's")
    x, y = (
        (oc.open(arguments.matrix), oc.open(arguments.targets)) if arguments.matrix else made_up()
    )
    weights = oc.lstsq(x, y, arguments.ridge)
    residual, solution = oc.compute(((x @ weights - y) ** 2).sum(), (weights**2).sum())
    print(f"residual norm: {np.sqrt(residual):.10g}")
    print(f"solution norm: {np.sqrt(solution):.10g}")
