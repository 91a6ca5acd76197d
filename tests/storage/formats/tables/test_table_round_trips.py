"""Other programs write awkward tables with their default settings, and read what outcore writes."""

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import outcore as oc

TEXTS = ["a,b", 'say "hi"', '"', "two\nlines", "tab\t.", "é", "007", " x ", "a;b|c", "#c", "a/b=%"]
FLOATS = [np.nan, np.inf, -0.0, 1e-300, 1.2345678901234567e20, 2.0**60, 0.1, 1e16, 3.0]
LAYOUTS = "csv", "tsv", "parquet", "folder"


def draw_table(seed, rows=40):
    rng = np.random.default_rng(seed)

    def draw(values, kind, has_nulls=True):
        picked = [values[at] for at in rng.integers(0, len(values), rows)]
        return pa.array(picked, kind, mask=(rng.random(rows) < 0.2) & has_nulls)

    return pa.table(
        {
            "row": np.arange(rows),
            "text": draw(TEXTS, pa.string()),
            "id": draw([9, 10, -1, 100], pa.int64()),
            "big": draw([2**63 - 1, -(2**53) - 1], pa.int64(), has_nulls=False),
            "dose": draw([2.5, 10, 9, 1e-7, 0.1 + 0.2], pa.float64()),
            "a, value": draw(FLOATS, pa.float64()),
            "flag": draw([True, False], pa.bool_()),
        }
    )


def write_with_pandas(table, path, layout):
    if layout in ("csv", "tsv"):
        table.to_pandas().to_csv(path, sep=",\t"[layout == "tsv"])
    else:
        table.to_pandas().to_parquet(path, partition_cols=["text"] if layout == "folder" else None)


def write_with_polars(table, path, layout):
    if layout in ("csv", "tsv"):
        pl.from_arrow(table).write_csv(path, separator=",\t"[layout == "tsv"])
    else:
        pl.from_arrow(table).write_parquet(path, partition_by="id" if layout == "folder" else None)


def write_with_duckdb(table, path, layout):
    how = {"tsv": "(delimiter '\t')", "folder": "(partition_by (id, text))"}.get(layout, "")
    with duckdb.connect() as database:
        database.register("source", table)
        database.sql(f"copy source to '{path}' {how}")


def write_with_pyarrow(table, path, layout):
    if layout in ("csv", "tsv"):
        options = pyarrow.csv.WriteOptions(delimiter=",\t"[layout == "tsv"])
        pyarrow.csv.write_csv(table, path, options)
    elif layout == "folder":
        pq.write_to_dataset(table, path, ["dose"])
    else:
        pq.write_table(table, path)


WRITERS = write_with_pandas, write_with_polars, write_with_duckdb, write_with_pyarrow


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.integration) for n in range(1, 5))]
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("write", WRITERS)
def test_outcore_reads_what_they_write(tmp_path, write, layout, seed):
    table, path = draw_table(seed), str(tmp_path / f"a.{layout}")
    write(table, path, layout)
    rows = oc.open(path, "row").compute()
    assert (sorted(rows) if layout == "folder" else list(rows)) == list(range(len(table)))
    table, numbers = table.take(rows), ["a, value", "flag", "id"]
    expected = np.stack([table[name].cast("float64").to_numpy() for name in numbers], axis=1)
    np.testing.assert_array_equal(oc.open(path, numbers, decode=True).compute(), expected)
    assert oc.open(path, "big").compute().tolist() == table["big"].to_pylist()
    for name in ("text", "id", "dose"):
        ids, labels = oc.group_ids(path, name)
        assert labels.tolist() == sorted(set(table[name].drop_null().to_pylist()))
        assert [[*labels.tolist(), None][at] for at in ids.compute()] == table[name].to_pylist()


@pytest.mark.parametrize("write", WRITERS)
def test_a_single_column_with_nulls(tmp_path, write):
    write(pa.table({"v": [None, 1.5, None, 3, None]}), path := str(tmp_path / "a.csv"), "csv")
    column = oc.open(path, "v", blank_rows="keep").compute()
    np.testing.assert_array_equal(column, [np.nan, 1.5, np.nan, 3, np.nan])


def read_with_each(path, layout):
    if layout == "parquet":
        yield from (pa.table(pd.read_parquet(path)), pl.read_parquet(path), pq.read_table(path))
    else:
        delimiter = ",\t"[layout == "tsv"]
        yield pa.table(pd.read_csv(path, sep=delimiter, float_precision="round_trip"))
        yield pl.read_csv(path, separator=delimiter)
        options = pyarrow.csv.ConvertOptions(strings_can_be_null=True)
        yield pyarrow.csv.read_csv(
            path, None, pyarrow.csv.ParseOptions(delimiter=delimiter), options
        )
    yield duckdb.sql(f"from '{path}'")


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_they_read_what_outcore_writes(tmp_path, layout):
    table, path = draw_table(0), str(tmp_path / f"a.{layout}")
    coords = {name: oc.group_ids(table[name]) for name in ("text", "id", "big", "dose", "flag")}
    values = table["a, value"].to_numpy()
    oc.save(values, path, key="a, value", coords=coords)
    expected = table.select(list(coords)).to_pydict()
    if layout != "parquet":  # A spreadsheet would make this label a number.
        expected["text"] = ["'007" if each == "007" else each for each in expected["text"]]
    for found in map(pa.table, read_with_each(path, layout)):
        assert found.select(list(coords)).to_pydict() == expected
        np.testing.assert_array_equal(found["a, value"].to_numpy(), values)
