"""Linear regression with an intercept and standard errors, on any number of rows.

    python regression.py x.npy y.npy [--memory 512MiB]

Rows with a missing value are dropped. The files may be in any format that oc.open reads.
"""

import argparse

import dask
import numpy as np
import scipy.linalg

import outcore as oc


def regress(x: oc.Tensor, y: oc.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients, of which the intercept is the first, and their standard errors."""
    table = np.column_stack([np.ones_like(y, "float64", shape=len(y)), x.todense(), y])
    complete = table[~np.isnan(table).any(1)]
    # With y as its last column, R holds all that the fit needs, and takes one pass.
    r = oc.qr(complete)[1].compute()
    design, projected, residual = r[:-1, :-1], r[:-1, -1], r[-1, -1]
    if np.linalg.cond(design / np.linalg.norm(design, axis=0)) > 1e12:
        raise SystemExit("The columns are dependent; drop one, or use oc.lstsq with a ridge.")
    deviation = residual / np.sqrt(len(complete) - len(design))
    inverse = scipy.linalg.solve_triangular(design, np.eye(len(design)))
    coefficients = scipy.linalg.solve_triangular(design, projected)
    return coefficients, deviation * np.linalg.norm(inverse, axis=1)


def made_up() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.uniform(10, 20, (20_000, 1)) ** np.arange(1, 5)
    y = 3 + x @ [2, -0.1, 0, 1e-4] + rng.normal(size=len(x))
    x[rng.random(x.shape) < 0.01] = np.nan
    return x, y


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("x", nargs="?", help="without it, data is made up")
    parser.add_argument("y", nargs="?")
    parser.add_argument("--memory", default="512MiB")
    arguments = parser.parse_args()
    if arguments.x and not arguments.y:
        parser.error("give the file of y after that of x")
    files = arguments.x, arguments.y
    with dask.config.set({"outcore.memory": arguments.memory}):
        coefficients, errors = regress(
            *(map(oc.open, files) if all(files) else map(oc.asarray, made_up()))
        )
    print("coefficients:", *coefficients)
    print("standard errors:", *errors)
