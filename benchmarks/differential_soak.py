"""Many cases of the differential test, with every read checked and tasks in shuffled orders.

python benchmarks/differential_soak.py [--cases 10000] [--first 0] [--processes 2]

Seeds from 1000000000 on also draw sparse and low-rank factors, and traced functions.
Seeds from 2000000000 on also draw selections, missing values, fits and contractions.
Seeds from 3000000000 on also draw tables and unsorted segment ops.
Seeds from 4000000000 on also draw ranges by axis and by block, and quantized products.
Seeds from 5000000000 on draw integer sums and products near the limits of their dtypes instead.
"""

import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from differential import check_case
from strict_runs import check_reads, run_strictly


def try_case(seed):
    with tempfile.TemporaryDirectory() as folder, check_reads(), run_strictly(seed):
        try:
            check_case(seed, folder)
        except Exception:
            print(f"seed {seed}:", traceback.format_exc(), flush=True)
            return "FAILED"
    return "right"


@click.command()
@click.option("--cases", default=10_000, show_default=True)
@click.option("--first", default=0, show_default=True, help="The first seed.")
@click.option("--processes", default=2, show_default=True)
def main(cases, first, processes):
    """Exits with 1 if a case fails."""
    outcomes = Counter()
    with ProcessPoolExecutor(processes, get_context("spawn")) as pool:
        for outcome in pool.map(try_case, range(first, first + cases), chunksize=10):
            outcomes[outcome] += 1
            if outcomes.total() % 500 == 0 or outcomes.total() == cases:
                print(", ".join(f"{count} {name}" for name, count in outcomes.items()), flush=True)
    sys.exit("FAILED" in outcomes)


if __name__ == "__main__":
    main()
