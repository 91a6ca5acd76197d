"""Products by key, straight from Parquet."""

import time
from functools import partial

import numpy as np

import outcore as oc
from harness import Target, Workload, workers
from workloads.common import warm_cache

ROWS = 200_000_000
FEW_KEYS, MANY_KEYS = 50_000, 10_000_000
SAMPLED = 64


def write_returns(path, rows, keys):
    """Rows in no order of their keys, in a file with pyarrow's default settings."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    names = pa.array([f"T{number:09d}" for number in rng.permutation(keys).tolist()])
    schema = pa.schema({"ticker": pa.string(), "growth": pa.float64()})
    with pq.ParquetWriter(path, schema) as writer:
        for first in range(0, rows, 2**20):
            size = min(2**20, rows - first)
            columns = [names.take(rng.integers(0, keys, size)), rng.normal(1, 0.01, size)]
            writer.write_table(pa.table(columns, schema=schema))


def prepare(key_counts, rows, folder):
    for keys in key_counts:
        write_returns(folder / f"{keys}.parquet", rows, keys)


def sample_result(path, is_running):
    """The last rows' running products, or the products of the first keys."""
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    if is_running:
        file = pq.ParquetFile(path)
        groups = range(file.num_row_groups)[-2:]
        return file.read_row_groups(groups)["growth"].to_numpy()[-SAMPLED:].copy()
    table = pq.read_table(path)
    first = table.take(pc.bottom_k_unstable(table, SAMPLED, ["ticker"]))
    return first.sort_by("ticker")["growth"].to_numpy()


def timed(trial, work, keys, is_running):
    """Time `work(source, output)` after one run that warms it up."""
    warm_cache(trial.folder)
    source, started = trial.folder / f"{keys}.parquet", time.perf_counter()
    work(source, output := trial.output(".parquet"))
    trial.first = time.perf_counter() - started
    output.unlink()
    with trial:
        work(source, output)
    return sample_result(output, is_running)


def by_outcore(trial, keys=FEW_KEYS, is_running=False, is_compared=True):
    def work(source, output):
        ids, labels = oc.group_ids(source, "ticker", memory="512MiB")
        op = oc.unsorted_segment_cumprod if is_running else oc.unsorted_segment_prod
        result = op(oc.open(source, "growth"), ids, len(labels))
        coords = {"ticker": (ids, labels) if is_running else labels}
        oc.save(result, output, key="growth", coords=coords, memory="512MiB")

    with workers():
        sample = timed(trial, work, keys, is_running)
    return sample if is_compared else None


def by_duckdb(trial, keys=FEW_KEYS, is_running=False, gibibytes=None):
    """A limit of so many `gibibytes` is doubled until DuckDB finishes within it."""
    import duckdb

    query = "SELECT ticker, product(growth) AS growth FROM read_parquet($source) GROUP BY ticker"
    if is_running:
        query = """
            SELECT ticker, product(growth) OVER (
                PARTITION BY ticker ORDER BY file_row_number ROWS UNBOUNDED PRECEDING
            ) AS growth
            FROM read_parquet($source, file_row_number = true) ORDER BY file_row_number
        """

    def work(source, output):
        config = {"threads": 2, "temp_directory": str(output.parent)}
        if gibibytes:
            config |= {"memory_limit": f"{gibibytes}GiB", "preserve_insertion_order": False}
        with duckdb.connect(config=config) as db:
            paths = {"source": str(source), "output": str(output)}
            db.execute(f"COPY ({query}) TO $output (FORMAT parquet)", paths)

    try:
        return timed(trial, work, keys, is_running)
    except duckdb.OutOfMemoryException:
        if not gibibytes:
            raise
    trial.times.clear()
    trial.notes.append(f"out of memory within {gibibytes} GiB")
    return by_duckdb(trial, keys, is_running, 2 * gibibytes)


def by_polars(trial, is_running=False):
    import polars as pl

    def work(source, output):
        rows, growth = pl.scan_parquet(source), pl.col("growth")
        if is_running:
            result = rows.with_columns(growth.cum_prod().over("ticker"))
        else:
            result = rows.group_by("ticker").agg(growth.product())
        result.sink_parquet(output, engine="streaming")

    return timed(trial, work, FEW_KEYS, is_running)


def by_dask(trial):
    import dask.dataframe as dd

    def work(source, output):
        dd.read_parquet(source).groupby("ticker").prod().compute().reset_index().to_parquet(output)

    trial.notes.append("8GiB workers")
    with workers("8GiB"):
        return timed(trial, work, FEW_KEYS, False)


def list_workloads(rows):
    few, running = partial(prepare, [FEW_KEYS], rows), {"is_running": True}
    where = f"{rows:,} Parquet rows; outcore is Parquet to Parquet on 2 workers"
    return {
        "product-by-key": Workload(
            f"Product by {FEW_KEYS:,} string keys, {where}",
            few,
            {
                "outcore": by_outcore,
                "DuckDB": by_duckdb,
                "Polars": by_polars,
                "dask.dataframe": by_dask,
            },
            [Target("DuckDB", 1.2), Target("Polars", 1), Target("dask.dataframe", 3)],
        ),
        "running-product-by-key": Workload(
            f"Running product by {FEW_KEYS:,} string keys, {where}",
            few,
            {
                "outcore": partial(by_outcore, **running),
                "DuckDB": partial(by_duckdb, **running),
                "Polars": partial(by_polars, **running),
            },
            [Target("DuckDB", 1), Target("Polars", 1)],
        ),
        "product-by-many-keys": Workload(
            f"Product by {MANY_KEYS:,} string keys, {where}",
            partial(prepare, [FEW_KEYS, MANY_KEYS], rows),
            {
                "outcore": partial(by_outcore, keys=MANY_KEYS),
                "outcore, few keys": partial(by_outcore, is_compared=False),
                "DuckDB": partial(by_duckdb, keys=MANY_KEYS, gibibytes=1),
            },
            [Target("DuckDB", 1), Target("outcore, few keys", 1 / 3)],
        ),
    }


WORKLOADS = list_workloads(ROWS)
