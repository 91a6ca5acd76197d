"""Gaussian-process regression on a CO2 series: fit, predict with variances, and draw the result.

    python gaussian_process.py mauna_loa_co2.csv --plot co2.png
    python gaussian_process.py --size 100000 --workers 2 --memory 512MiB

The file has the columns date (19580329 or 1958-03-29) and co2, which may be empty. The parameters
are fitted on a subset with a dense factor. The prediction uses every point, and a low-rank factor.
"""

import argparse
from contextlib import ExitStack
from datetime import date
from pathlib import Path
from typing import Any

import dask
import numpy as np
from distributed import Client
from scipy.optimize import minimize

import outcore as oc

# The fit starts from these standard deviations in ppm, and this length of the trend in years.
START = {"trend": 30.0, "length": 20.0, "season": 3.0, "noise": 0.6}


def kernel(s, t, trend, length, season):
    """A smooth trend and a yearly cycle, whose cosine of a difference is written as a product."""
    a, b = (np.stack([np.cos(2 * np.pi * x), np.sin(2 * np.pi * x)]) for x in (s, t))
    smooth = np.exp((s[:, None] - t) ** 2 * (-0.5 / length**2))
    return trend**2 * smooth + season**2 * np.exp(a.T @ b - 1)


def build_covariance(years: np.ndarray, parameters: Any) -> oc.Tensor:
    *shape, noise = parameters
    return oc.add_diagonal(oc.pairwise(kernel, years, params=shape), noise**2)


def measure_misfit(factor: oc.Factor, y: np.ndarray) -> oc.Tensor:
    """The negative logarithm of the likelihood."""
    return 0.5 * (factor.solve(y) @ y + factor.logdet() + len(y) * np.log(2 * np.pi))


def fit(years: np.ndarray, y: np.ndarray) -> np.ndarray:
    def measure(logarithms: oc.Tensor) -> tuple[oc.Tensor, oc.Tensor]:
        misfit = measure_misfit(oc.cho_factor(build_covariance(years, np.exp(logarithms))), y)
        return misfit, oc.grad(misfit, [logarithms])[0]

    start = np.log(list(START.values()))
    bounds = np.add.outer(start, [-2, 2])
    return np.exp(minimize(oc.compile(measure, start), start, jac=True, bounds=bounds).x)


def regress(years: np.ndarray, co2: np.ndarray, subset: int, plot: Path | None) -> None:
    y, step = co2 - co2.mean(), -(-len(co2) // subset)
    *shape, _ = parameters = fit(years[::step], y[::step])
    print(f"{', '.join(START)}:", *parameters)

    factor = oc.cho_factor(build_covariance(years, parameters), tolerance=1e-12).persist()
    ahead = years.max() + np.arange(1, 61) / 12
    cross = oc.pairwise(kernel, years, ahead, shape)
    misfit, means, variances = oc.compute(
        measure_misfit(factor, y),
        factor.solve(y) @ cross + co2.mean(),
        kernel(ahead, ahead, *shape).diagonal() - (cross * factor.solve(cross)).sum(0),
    )
    print(f"log likelihood: {-misfit:.10g}")
    for year, mean, variance in zip(ahead[11::12], means[11::12], variances[11::12], strict=True):
        print(f"mean and variance at {year:.2f}: {mean:.10g} {variance:.10g}")
    if plot:
        from matplotlib.figure import Figure

        axes, spread = Figure(figsize=(8, 4)).subplots(), 2 * np.sqrt(variances)
        axes.plot(years[::step], co2[::step], ".", color="0.6")
        axes.plot(ahead, means)
        axes.fill_between(ahead, means - spread, means + spread, alpha=0.3)
        axes.set(xlabel="year", ylabel="CO2 in ppm")
        axes.figure.savefig(plot)


def year_of(text: str) -> float:
    return 1970 + (date.fromisoformat(text) - date(1970, 1, 1)).days / 365.25


def series(path: Path | None, size: int) -> tuple[np.ndarray, np.ndarray]:
    if path is None:
        age = np.linspace(0, 44, size)
        noise = np.random.default_rng(0).normal(0, 0.6, size)
        return 1958 + age, 315 + 0.8 * age + 0.012 * age**2 + 3 * np.sin(2 * np.pi * age) + noise
    try:
        ids, dates = oc.group_ids(path, "date")
        day, co2 = oc.compute(ids, oc.open(path, "co2", decode=True, blank_rows="skip"))
        years = np.array([year_of(str(each)) for each in dates])
    except (oc.OutcoreError, ValueError) as error:
        raise SystemExit(str(error)) from None
    measured = ~np.isnan(co2)
    if not measured.any() or day[measured].min() < 0 or co2[measured].min() <= 0:
        raise SystemExit(f"{path}: give at least one reading, each above 0 and with a date")
    return years[day[measured]], co2[measured]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("--size", type=int, default=1000, help="how many points to make up")
    parser.add_argument("--subset", type=int, default=500, help="how many points to fit on")
    parser.add_argument("--plot", type=Path, help="a picture to write; needs Matplotlib")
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
        regress(*points, arguments.subset, arguments.plot)
