"""Run outcore beside its peers: `python benchmarks/compare.py [WORKLOAD ...]`."""

import shutil
import sys
import tempfile
from pathlib import Path

import click

from harness import check_agreement, measure, report
from workloads import (
    analyses,
    cholesky,
    engine,
    files,
    fitting,
    low_rank,
    neighbours,
    products,
    quantized,
    recommender,
    scaling,
    segments,
    sparse,
    sparse_cholesky,
    streaming,
    tables,
    weights,
)

WORKLOADS = {
    name: workload
    for module in (
        cholesky,
        products,
        sparse,
        segments,
        quantized,
        weights,
        scaling,
        engine,
        fitting,
        recommender,
        low_rank,
        streaming,
        neighbours,
        sparse_cholesky,
        analyses,
        files,
        tables,
    )
    for name, workload in module.WORKLOADS.items()
}


@click.command(epilog=f"Workloads: {', '.join(WORKLOADS)}")
@click.argument("names", nargs=-1, type=click.Choice(list(WORKLOADS)), metavar="[WORKLOAD]...")
@click.option("--repeats", default=3, show_default=True, help="Rounds over the contestants.")
@click.option("--only", multiple=True, help="Run only this contestant; may be repeated.")
@click.option("--keep", type=Path, help="Keep the inputs in this folder, for the next run.")
def main(names, repeats, only, keep):
    """Exits with 1 if a target is missed. Needs Linux, two idle cores and 30 GB of disk."""
    met = True
    with tempfile.TemporaryDirectory() as temporary:
        for name in names or WORKLOADS:
            folder = (keep or Path(temporary)).resolve() / name
            trials = measure(WORKLOADS[name], folder, repeats, only)
            met &= report(WORKLOADS[name], trials)
            check_agreement(WORKLOADS[name], trials)
            if not keep:
                shutil.rmtree(folder)
    sys.exit(not met)


if __name__ == "__main__":
    main()
