"""Run the main workloads, and write the tables of docs/performance.md and the README."""

import os
import platform
import re
import statistics
import tempfile
import textwrap
from functools import partial
from pathlib import Path

import click
import everyday
import psutil
from compare import WORKLOADS

import outcore as oc
from harness import check_agreement, in_new_process, list_times, measure, report

ROOT = Path(__file__).resolve().parents[1]
# Each workload has a short title, and the peers to run. Users could pick the first one instead.
HEADLINES = {
    "cholesky": ("Cholesky, n = 16,384", ["dask.array", "dgemm"]),
    "sparse-dense": ("Sparse 800,000 × 4,000 times 64 columns", ["dask.array"]),
    "power-law": ("Power-law `X @ X`, n = 400,000", ["SciPy, in memory"]),
    "segment-prod": ("SegmentProd of 2 GB", ["flox", "bare read and write"]),
    "quantized-mul": ("QuantizedMul of 2²⁹ elements", ["dask.array", "bare read and write"]),
    "factor-square": ("Sparse factor and solve, 1,500² grid", ["CHOLMOD", "PARDISO"]),
    "pca": ("50 principal components of sparse 800,000 × 4,000", ["scanpy"]),
    "product-by-key": ("Product by key of 2 × 10⁸ Parquet rows", ["DuckDB", "dask.dataframe"]),
    "neighbours": ("10 nearest of 10⁶ points for 10⁴ queries", ["FAISS", "scikit-learn"]),
    "climatology": ("Mean by day of the year of 4 GiB of NetCDF", ["xarray"]),
    "sparse-fit": ("Loss and gradient of a rank-32 fit to 10⁸ entries", ["NumPy"]),
}
OTHERS = {
    "sparse-matmul": ("SparseMatMul, 8,192³, 1% non-zeros", ["dask.array"]),
    "kernel-small": ("Low-rank factor and solve, 32,768 points", ["dgemm"]),
    "variances": ("Variances at 20,000 targets from a factor of 100,000 points", ["dgemm"]),
    "product-by-many-keys": ("Product by 10⁷ keys of 2 × 10⁸ Parquet rows", ["DuckDB"]),
    "lstsq": ("`lstsq` of 4,000,000 × 200", ["dask.array"]),
    "select": ("Mean and variance of a quarter of 4 GB", ["bare read"]),
    "quantize-float32": ("Quantize 4 GiB of float32 by channel", ["copy"]),
    "int8-matmul": ("int8 times int8, 4,096³, no cluster", ["sgemm"]),
    "compiled-product": ("Compiled sparse product, 10⁷ entries, no cluster", ["SciPy, in memory"]),
    "likelihood": ("A likelihood and its gradient, 2,225 points, no cluster", ["SciPy, by hand"]),
    "tiny": ("The slowest of four ops on 100 × 100, no cluster", ["10 ms"]),
}


def format_seconds(seconds):
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{1000 * seconds:.2g} ms"


def describe(name, trials, peer):
    """Give the cells of the row that compares outcore with `peer`."""
    ours, theirs = (statistics.median(list_times(trials[each])) for each in ("outcore", peer))
    firsts = [trial.first for trial in trials["outcore"] if trial.first]
    peaks = [max(trial.peak for trial in trials[each]) for each in ("outcore", peer)]
    targets = (t.speed for t in WORKLOADS[name].targets if (t.ours, t.peer) == ("outcore", peer))
    target, ratio = next(targets, None), theirs / ours
    memory = [f"{peak / 2**20:,.0f} MiB" if peak else "" for peak in peaks]
    return {
        "First": format_seconds(statistics.median(firsts) if firsts else ours),
        "Warm": format_seconds(ours) if firsts else "",
        "Time": format_seconds(ours),
        "RSS": memory[0],
        "Peer": peer,
        "Its time": format_seconds(theirs),
        "Its RSS": memory[1],
        "Ratio": f"**{ratio:.2f}**" if target and ratio < target else f"{ratio:.2f}",
        "Speed-up": f"{ratio:.2f}",
        "Target": f"{target:.2g}" if target else "",
    }


def format_table(columns, rows):
    lines = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def describe_machine(repeats):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"outcore {oc.__version__} and Python {platform.python_version()}, on {os.cpu_count()} "
        f"cores ({model[1] if model else platform.machine()}) with "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB. Rounds: {repeats}."
    )


def describe_everyday(seed):
    """Yield a paragraph on the everyday expressions with a warm page cache, and with a cold one."""
    for is_cold, repeats in ((False, 3), (True, 1)):
        timings = in_new_process(partial(everyday.measure, seed, repeats=repeats, is_cold=is_cold))
        title = f"Everyday expressions, seed {seed}, {'cold' if is_cold else 'warm'} page cache"
        yield textwrap.fill(
            f"**{title}.** {everyday.summarize(timings)[1]}", 120, break_on_hyphens=False
        )


def replace_figures(page, text):
    start, end = "<!-- benchmarks/publish.py writes this. -->", "<!-- end -->"
    before, rest = page.read_text().split(start)
    page.write_text(f"{before}{start}\n{text}\n{end}{rest.split(end, 1)[1]}")


@click.command()
@click.option("--repeats", default=3, show_default=True, help="Rounds over the contestants.")
@click.option("--keep", type=Path, help="Keep the inputs in this folder, for the next run.")
@click.option("--seed", default=0, show_default=True, help="What the everyday inputs come from.")
def main(repeats, keep, seed):
    """Needs Linux, two idle cores and 50 GB of disk."""
    rows, headlines = [], []
    with tempfile.TemporaryDirectory() as temporary:
        for name, (title, peers) in (HEADLINES | OTHERS).items():
            folder = (keep or Path(temporary)).resolve() / name
            trials = measure(WORKLOADS[name], folder, repeats, ["outcore", *peers])
            report(WORKLOADS[name], trials)
            check_agreement(WORKLOADS[name], trials)
            first, *further = (describe(name, trials, peer) for peer in peers)
            rows.append(first | {"Work": title})
            rows += [row | dict.fromkeys(["First", "Warm", "RSS"], "") for row in further]
            if name in HEADLINES:
                headlines.append(first | {"Work": title})
    ours, theirs = ["Work", "First", "Warm", "RSS"], ["Peer", "Its time", "Its RSS"]
    table = format_table([*ours, *theirs, "Ratio", "Target"], rows)
    parts = describe_machine(repeats), table, *describe_everyday(seed)
    replace_figures(ROOT / "docs/performance.md", "\n\n".join(parts))
    short = format_table(["Work", "Time", "RSS", "Peer", "Its RSS", "Speed-up"], headlines)
    replace_figures(ROOT / "README.md", short)


if __name__ == "__main__":
    main()
