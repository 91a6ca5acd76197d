"""Kaplan-Meier survival for each arm of a trial, as running products over segments.

    python kaplan_meier.py gbsg2.csv [--day 1825]

The file has the columns horTh (the arm), time (whole days) and cens (1 for an event, or else 0).
"""

import argparse
from pathlib import Path

import numpy as np
from csv_columns import label, positive, read_columns

import outcore as oc


def survival(arm: np.ndarray, time: np.ndarray, event: np.ndarray, day: float) -> oc.Tensor:
    """Rows are sorted by arm and time, events first. Tied events then multiply to 1 - d / n."""
    at_risk = oc.segment_cumsum(np.ones(len(arm)), arm, reverse=True)
    curve = oc.segment_cumprod(1 - event / at_risk, arm)
    return oc.segment_min(oc.where(time <= day, curve, 1.0), arm)


def days(cell: str) -> float:
    if not positive(cell).is_integer():
        raise ValueError("give whole days, with no thousands separator")
    return float(cell)


def indicator(cell: str) -> bool:
    if float(cell) not in (0, 1):
        raise ValueError("give 0 or 1")
    return float(cell) == 1


def patients(path: Path | None) -> list[np.ndarray]:
    if path is not None:
        return read_columns(path, horTh=label, time=days, cens=indicator)
    rng = np.random.default_rng(0)
    arm = rng.choice(["no", "yes"], 20_000)
    relapse = rng.exponential(np.where(arm == "yes", 3500, 2200))
    last_seen = rng.uniform(0, 5000, len(arm))
    return [arm, np.minimum(relapse, last_seen), relapse <= last_seen]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("--day", type=float, default=1825)
    arguments = parser.parse_args()
    labels, time, event = patients(arguments.path)
    names, arm = np.unique(labels, return_inverse=True)
    order = np.lexsort((~event, time, arm))
    shares = survival(arm[order], time[order], event[order], arguments.day).compute()
    for name, share in zip(names, shares, strict=True):
        print(f"survival in arm {name}: {share:.10g}")
