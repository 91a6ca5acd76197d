"""Kaplan-Meier survival for each arm of a trial, as products over segments.

    python kaplan_meier.py gbsg2.csv [--day 1825]

The table, CSV or Parquet, has the columns horTh (the arm), time (whole days) and cens (1 for an
event, or else 0). Its rows may be in any order, and are never loaded.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import outcore as oc


def estimate_survival(path: Path, day: float) -> dict[str, float]:
    event = oc.open(path, "cens", blank_rows="skip")
    arm, names = oc.group_ids(path, "horTh")
    moment, times = oc.group_ids(oc.open(path, "time", blank_rows="skip"))
    if not ((arm >= 0) & (moment >= 0) & ((event == 0) | (event == 1))).all().item():
        raise ValueError("every row needs an arm, a time, and 0 or 1 for cens")
    if not len(times) or (times % 1).any() or times[0] < 0:
        raise ValueError("give times in whole days from 0, with no thousands separator")
    # There is a cell for each arm and time, so the cells are sorted by arm and then by time.
    cell, cells = arm.astype("int64") * len(times) + moment, len(names) * len(times)
    events = oc.unsorted_segment_sum(event, cell, cells)
    leaving = oc.unsorted_segment_sum(cell >= 0, cell, cells)
    arm_of_cell = np.arange(len(names)).repeat(len(times))
    at_risk = oc.segment_cumsum(leaving, arm_of_cell, reverse=True)
    factors = oc.where(np.tile(times <= day, len(names)), 1 - events / np.maximum(at_risk, 1), 1.0)
    return dict(zip(names, oc.segment_prod(factors, arm_of_cell).compute(), strict=True))


def make_up_patients(path: Path) -> Path:
    rng = np.random.default_rng(0)
    arm = rng.choice(["no", "yes"], 20_000)
    relapse = rng.exponential(np.where(arm == "yes", 3500, 2200))
    last_seen = rng.uniform(0, 5000, len(arm))
    columns = np.stack([np.ceil(np.minimum(relapse, last_seen)), relapse <= last_seen], axis=1)
    oc.save(columns, path, key=["time", "cens"], coords={"horTh": arm})
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("--day", type=float, default=1825)
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        try:
            path = arguments.path or make_up_patients(Path(folder) / "patients.csv")
            shares = estimate_survival(path, arguments.day)
        except (oc.OutcoreError, ValueError) as error:
            raise SystemExit(str(error)) from None
    for name, share in shares.items():
        print(f"survival in arm {name}: {share:.10g}")
