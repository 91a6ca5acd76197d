"""Labels keep their value, type, order, zone and nulls."""

import uuid
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import outcore as oc
from outcore.cli import main

# Each has a larger label, a null and a smaller label.
COLUMNS = [
    pa.array([b"\xff\x00", None, b"\x00"]),
    pa.array([b"a\x00", None, b""], pa.large_binary()),
    pa.array([Decimal(10**37 + 1), None, Decimal(-(10**37))], pa.decimal128(38, 0)),
    pa.array([Decimal("10.50"), None, Decimal("9.25")], pa.decimal128(6, 2)),
    pa.array([uuid.UUID(int=2**127).bytes, None, uuid.UUID(int=1).bytes], pa.uuid()),
    pa.array([2 * 10**18 + 1, None, 5], pa.timestamp("ns", "Asia/Tokyo")),
    pa.array([date(9999, 12, 31), None, date(1, 1, 1)]),
    pa.array([time(23), None, time(1)], pa.time32("ms")),
    pa.array([timedelta(1), None, timedelta(-1)]),
    pa.array([2**63 - 1, None, 2**63 - 2]),
    pa.array([True, None, False]),
    pa.array(["b", None, ""]),
]


def save_labels(given, rows=3):
    oc.save(np.zeros(rows), "out.parquet", coords={"k": given}, overwrite=True)
    return pq.read_table("out.parquet")["k"].combine_chunks()


@pytest.mark.parametrize("column", COLUMNS, ids=lambda each: str(each.type))
def test_labels_of_each_type_come_back_from_a_file_and_from_memory(column):
    pq.write_table(pa.table({"k": column}), "a.parquet")
    expected = column.cast("binary") if column.type == "large_binary" else column
    for source in ("a.parquet", "k"), (column,), (pa.chunked_array([column[:1], column[1:]]),):
        ids, labels = oc.group_ids(*source)
        assert ids.compute().tolist() == [1, -1, 0]
        assert save_labels((ids, labels)) == expected
    assert save_labels(column) == column


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([2**60 + 1, None, 2**60], dtype="Int64"),
        pd.Series([2**60 + 1, None, 2**60], dtype="int64[pyarrow]"),
        pd.Series(pd.to_datetime([10**18 + 1, None, 5])).dt.tz_localize("Europe/Paris"),
        pd.Series(["b", None, "a"], dtype="string"),
        pl.Series([2**60 + 1, None, 2**60]),
        pl.Series(["b", None, "a"], dtype=pl.Categorical),
        pl.Series([datetime(2024, 7, 1), None, datetime(2024, 1, 1)]).dt.replace_time_zone("EET"),
    ],
    ids=lambda each: f"{type(each).__module__[:6]} {each.dtype}",
)
def test_columns_of_data_frames(column):
    expected = column.to_arrow() if isinstance(column, pl.Series) else pa.array(column)
    ids, labels = oc.group_ids(column)
    assert ids.compute().tolist() == [1, -1, 0]
    for saved in (save_labels((ids, labels)), save_labels(column)):
        assert saved.to_pylist() == expected.to_pylist()
        assert getattr(saved.type, "tz", None) == getattr(expected.type, "tz", None)


def test_gaps_in_lists_and_masked_arrays():
    for given in (["b", np.nan, "a"], ["b", pd.NA, "a"], [2**60 + 1, np.nan, 1]):
        assert oc.group_ids(given)[1].tolist() == [given[2], given[0]]
        assert save_labels(given).to_pylist() == [given[0], None, given[2]]
    assert save_labels(np.ma.masked_equal([2, 0, 1], 0)).to_pylist() == [2, None, 1]


def test_ordered_categories_keep_their_order():
    order, rows = ["low", "mid", "high"], ["high", None, "low"]
    frame = pd.DataFrame({"k": pd.Categorical(rows, order, ordered=True), "n": 1})
    frame.to_parquet("a.parquet")
    (polar := pl.Series("k", rows, pl.Enum(order))).to_frame().write_parquet("b.parquet")
    for source in (frame.k,), (polar,), ("a.parquet", "k"), ("b.parquet", "k"):
        ids, labels = oc.group_ids(*source)
        assert (ids.compute().tolist(), labels.tolist()) == ([1, -1, 0], ["low", "high"])
    assert oc.group_ids("a.parquet", ["k", "n"])[1].tolist() == [("low", 1), ("high", 1)]
    save_labels(frame.k)
    pd.testing.assert_series_equal(pd.read_parquet("out.parquet").k, frame.k)
    frame.assign(k=frame.k.cat.reorder_categories(order[::-1])).to_parquet("b.parquet")
    with pytest.raises(oc.OutcoreError, match=r"not in one order.*compare='text'"):
        oc.group_ids("?.parquet", "k")
    assert oc.group_ids("?.parquet", "k", compare="text")[1].tolist() == ["high", "low"]


@pytest.mark.parametrize("encoding", ["DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_text_in_delta_encodings(encoding):
    table = pa.table({"k": ["b", "a"] * 500})
    pq.write_table(table, "a.parquet", use_dictionary=False, column_encoding=encoding)
    assert oc.group_ids("a.parquet", "k")[0].compute().tolist() == [1, 0] * 500


@pytest.mark.parametrize("moment", ["9999-12-31T00:00:00.000001", "2024-01-01T00:00:00.000000001"])
def test_the_timestamps_of_spark(moment):
    table = pa.table({"k": np.array([moment, "NaT"], "M8")})
    pq.write_table(table, "a.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert list(map(str, oc.group_ids("a.parquet", "k")[1])) == [moment]


def test_the_uuids_of_duckdb_can_be_saved_as_text():
    duckdb.sql(f"copy (select '{uuid.UUID(int=7)}'::uuid k) to 'a.parquet'")
    oc.save(np.ones(1), "out.csv", coords={"k": oc.group_ids("a.parquet", "k")[1]})
    assert pd.read_csv("out.csv").k.tolist() == [str(uuid.UUID(int=7))]


@pytest.mark.parametrize("by", ["--by k", "--by k --by s --op cumsum"])
def test_the_command_keeps_a_zone(by):
    moments = pd.date_range("2024-03-30", periods=20, tz="Europe/Paris")
    (frame := pd.DataFrame({"k": moments, "s": "a", "v": 1.0})).to_parquet("a.parquet")
    line = f"segment-prod a.parquet --values v {by} -o out.parquet"
    assert not CliRunner().invoke(main, line.split()).exit_code
    saved = pd.read_parquet("out.parquet")
    pd.testing.assert_frame_equal(saved, frame[saved.columns])


def test_types_that_differ_between_files():
    def group(*columns):
        for at, column in enumerate(columns):
            pq.write_table(pa.table({"k": column}), f"{at}.parquet")
        return oc.group_ids("?.parquet", "k")[1].tolist()

    assert group([7, 8], [7.0, None]) == [7, 8]
    assert group(np.int8([-1]), np.uint32([2**32 - 1])) == [-1, 2**32 - 1]
    zoned, naive = (pa.array([0], pa.timestamp("ms", zone)) for zone in ("EET", None))
    for columns in ([2**53 + 1], [0.5]), ([1], np.uint64([1])), (zoned, naive):
        with pytest.raises(oc.OutcoreError, match="all the files"):
            group(*columns)
