"""A Gaussian process's likelihood and its gradient in four parameters."""

import runpy
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import scipy.linalg

import outcore as oc
from harness import Target, Workload
from workloads.common import fixed_time, nothing_to_prepare

ROOT = Path(__file__).resolve().parents[2]
SERIES = ROOT.parent / "shared" / "data" / "mauna_loa_co2.csv"
START = 30.0, 20.0, 3.0, 0.6


def load_example():
    sys.path.insert(0, str(ROOT / "examples"))
    return runpy.run_path(str(ROOT / "examples" / "gaussian_process.py"))


def build_misfit(example, years, co2, *parameters):
    factor = oc.cho_factor(example["build_covariance"](years, parameters))
    misfit = example["measure_misfit"](factor, co2 - co2.mean())
    return misfit, *oc.grad(misfit, parameters)


def fit_compiled(trial):
    example, started = load_example(), time.perf_counter()
    compiled = oc.compile(partial(build_misfit, example, *example["series"](SERIES, 0)), *START)
    compiled(*START)
    trial.first = time.perf_counter() - started
    return np.array(trial.repeat(lambda: compiled(*START), 5))


def fit_by_hand(trial):
    (years, co2), (trend, length, season, noise) = load_example()["series"](SERIES, 0), START
    y = co2 - co2.mean()

    def measure():
        squares = (years[:, None] - years) ** 2
        cycle = np.stack([np.cos(2 * np.pi * years), np.sin(2 * np.pi * years)])
        smooth, yearly = np.exp(squares * (-0.5 / length**2)), np.exp(cycle.T @ cycle - 1)
        covariance = trend**2 * smooth + season**2 * yearly + noise**2 * np.eye(len(y))
        factor = scipy.linalg.cho_factor(covariance, check_finite=False)
        alpha = scipy.linalg.cho_solve(factor, y, check_finite=False)
        weights = scipy.linalg.cho_solve(factor, np.eye(len(y)), check_finite=False)
        weights -= np.outer(alpha, alpha)
        return [
            y @ alpha / 2 + np.log(factor[0].diagonal()).sum() + len(y) * np.log(2 * np.pi) / 2,
            trend * np.vdot(weights.T, smooth),
            trend**2 / (2 * length**3) * np.vdot(weights.T, smooth * squares),
            season * np.vdot(weights.T, yearly),
            noise * weights.trace(),
        ]

    return np.array(trial.repeat(measure, 5))


def plan_large(trial):
    example, size = load_example(), 200_000
    with trial:
        results = build_misfit(example, *example["series"](None, size), *map(oc.asarray, START))
        plan = oc.plan(*results, workers=32, memory="4GiB")
    trial.notes.append(f"{plan.tasks:,} tasks, {plan.flops / (size**3 / 3):.2f} factorizations")


WORKLOADS = {
    "likelihood": Workload(
        "A likelihood and its gradient, Mauna Loa's 2,225 points, no cluster",
        nothing_to_prepare,
        {"outcore": fit_compiled, "SciPy, by hand": fit_by_hand},
        [Target("SciPy, by hand", 1)],
        tolerance=1e-8,
    ),
    "likelihood-plan": Workload(
        "Planning a likelihood and its gradient, n = 200,000, for 32 workers of 4 GiB",
        nothing_to_prepare,
        {"outcore": plan_large, "5 s": partial(fixed_time, 5)},
        [Target("5 s", 1)],
    ),
}
