"""Gaussian-process regression on a CO2 series, without ever storing the kernel matrix.

    python gaussian_process.py mauna_loa_co2.csv
    python gaussian_process.py --size 20000 --workers 2 --memory 512MiB

The file has the columns date (19580329 or 1958-03-29) and co2, which may be empty.
"""

import argparse
from contextlib import ExitStack
from datetime import date
from pathlib import Path

import dask
import numpy as np
from csv_columns import positive, read_columns
from distributed import Client

import outcore as oc

# Standard deviations in ppm, and the trend's length in years.
PARAMETERS = {"trend": 30.0, "length": 20.0, "season": 3.0, "noise": 0.6}


def squared_gaps(s: np.ndarray, t: np.ndarray) -> np.ndarray:
    return (s[:, None] - t) ** 2


def yearly(s: np.ndarray, t: np.ndarray) -> np.ndarray:
    """exp(cos(2 pi (s - t)) - 1), with the cosine of a difference written as a product."""
    a, b = (np.stack([np.cos(2 * np.pi * x), np.sin(2 * np.pi * x)]) for x in (s, t))
    return np.exp(a.T @ b - 1)


def kernel(s: np.ndarray, t: np.ndarray, p: dict[str, oc.Tensor]) -> oc.Tensor:
    smooth = np.exp(oc.pairwise(squared_gaps, s, t) * (-0.5 / p["length"] ** 2))
    return p["trend"] ** 2 * smooth + p["season"] ** 2 * oc.pairwise(yearly, s, t)


def regress(years: np.ndarray, co2: np.ndarray) -> None:
    p = {name: oc.asarray(value) for name, value in PARAMETERS.items()}
    y, ahead = co2 - co2.mean(), years.max() + np.array([0.25, 0.5, 1.0, 2.0])
    covariance = oc.add_diagonal(kernel(years, years, p), p["noise"] ** 2)
    factor = oc.cholesky(covariance).persist()
    alpha = oc.cho_solve(factor, y).compute()
    likelihood = -0.5 * (y @ alpha + float(oc.logdet(factor)) + len(y) * np.log(2 * np.pi))
    print(f"log likelihood: {likelihood:.10g}")

    # The likelihood's gradient with respect to the covariance is known, and reuses the factor.
    # oc.grad carries it back through the kernel to the parameters.
    upstream = 0.5 * (oc.asarray(alpha)[:, None] * alpha - oc.cho_inverse(factor))
    gradient = oc.compute(*oc.grad(covariance, list(p.values()), upstream))
    for name, slope in zip(p, gradient, strict=True):
        print(f"gradient for {name}: {slope:.10g}")

    cross = kernel(years, ahead, p)
    explained = (oc.solve_triangular(factor, cross) ** 2).sum(axis=0)
    variance = oc.diagonal(kernel(ahead, ahead, p)) - explained
    means, variances = oc.compute(alpha @ cross + co2.mean(), variance)
    for year, mean, spread in zip(ahead, means, variances, strict=True):
        print(f"mean and variance at {year:.2f}: {mean:.10g} {spread:.10g}")


def year_of(text: str) -> float:
    return 1970 + (date.fromisoformat(text) - date(1970, 1, 1)).days / 365.25


def reading(text: str) -> float:
    return np.nan if text.lower() in ("", "na", "n/a", "nan") else positive(text)


def series(path: Path | None, size: int) -> tuple[np.ndarray, np.ndarray]:
    if path is None:
        age = np.linspace(0, 44, size)
        noise = np.random.default_rng(0).normal(0, 0.6, size)
        return 1958 + age, 315 + 0.8 * age + 0.012 * age**2 + 3 * np.sin(2 * np.pi * age) + noise
    years, co2 = read_columns(path, date=year_of, co2=reading)
    measured = ~np.isnan(co2)
    if not measured.any():
        raise SystemExit(f"{path}: the co2 column is empty; give at least one reading")
    return years[measured], co2[measured]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("--size", type=int, default=1000, help="how many points to make up")
    parser.add_argument("--workers", type=int, help="worker processes; by default, threads")
    parser.add_argument("--memory", help="for each worker, such as 512MiB")
    arguments = parser.parse_args()
    points = series(arguments.path, arguments.size)
    with dask.config.set({"outcore.memory": arguments.memory}), ExitStack() as stack:
        if arguments.workers:
            client = Client(
                n_workers=arguments.workers,
                threads_per_worker=1,
                memory_limit=arguments.memory or "auto",
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
            )
            stack.enter_context(client)
        regress(*points)
