"""The memory that the system sees, in a new process that reads an awkward table."""

import subprocess
import sys

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import outcore as oc

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")

SCRIPT = """
import re, sys, dask, outcore as oc
def read(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
dask.config.set({"outcore.memory": sys.argv[2] + "MiB", "outcore.threads": 2})
oc.open, oc.group_ids
before = read("VmRSS")
print(eval(sys.argv[1]), read("VmHWM") - before)
"""


def evaluate_within(mebibytes, expression):
    command = [sys.executable, "-c", SCRIPT, expression, str(mebibytes)]
    value, growth = map(int, subprocess.check_output(command).split())
    assert growth <= mebibytes
    return value


def test_a_large_page_is_counted_beforehand():
    duckdb.sql("copy (select range v from range(3e6::int)) to 'a.parquet' (row_group_size 3e6)")
    total = oc.open("a.parquet", "v").max()
    with pytest.raises(oc.BudgetError):
        oc.plan(total, memory="24MiB")
    assert total.compute(memory="256MiB", max_tile=2**19, threads=2) == 3 * 10**6 - 1


def test_a_large_page_is_counted_in_a_row_group_that_is_not_the_largest():
    rows = "select if(range < 2**21, 1, range) v, if(range < 2**21, md5(range::text), '') t"
    duckdb.sql(f"copy ({rows} from range(4194304)) to 'a.parquet' (row_group_size 2097152)")
    with pytest.raises(oc.BudgetError):
        oc.plan(oc.open("a.parquet", "v").max(), memory="24MiB")


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_a_large_page_is_counted_after_a_small_one(version):
    rows = 2**21
    values = np.concatenate([np.arange(rows), np.random.default_rng(0).integers(2**62, size=rows)])
    layout = {"row_group_size": 2 * rows, "max_rows_per_page": rows, "data_page_size": 2**30}
    encoding = {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}
    table = pa.table({"v": values})
    pq.write_table(table, "a.parquet", data_page_version=version, **layout, **encoding)
    total = oc.open("a.parquet", "v").max()
    with pytest.raises(oc.BudgetError):
        oc.plan(total, memory="24MiB")
    assert total.compute(memory="256MiB") == values.max()
    pq.write_table(table, "b.parquet", row_group_size=2 * rows, data_page_version=version)
    assert oc.open("b.parquet", "v").max().compute(memory="24MiB") == values.max()


@pytest.mark.integration
@pytest.mark.parametrize("expression", ["v.max()", "(v * 1).persist(max_tile=2**20).max()"])
def test_one_huge_row_group(expression):
    rows = "select hash(range) // 2 v from range(2e7::int)"
    duckdb.sql(f"copy ({rows}) to 'a.parquet' (row_group_size 2e7)")
    found = evaluate_within(400, f"(lambda v: {expression}.item())(oc.open('a.parquet', 'v'))")
    assert found == duckdb.sql("select max(v) from 'a.parquet'").fetchall()[0][0]


@pytest.mark.integration
def test_long_labels():
    pq.write_table(pa.table({"k": [f"{at:01000}" for at in range(20_000)]}), "a.parquet")
    oc.group_ids("a.parquet", "k")  # Compiling is not what is measured.
    assert evaluate_within(256, "len(oc.group_ids('a.parquet', 'k')[1])") == 20_000


@pytest.mark.integration
def test_an_import_of_text():
    duckdb.sql("copy (select 'k' || range % 50000 k, range v from range(2e6::int)) to 'a.csv'")
    assert evaluate_within(100, "len(oc.open('a.csv', 'v'))") == 2 * 10**6
    oc.group_ids("a.csv", "k")  # Compiling is not what is measured.
    assert evaluate_within(256, "len(oc.group_ids('a.csv', 'k')[1])") == 50_000
    command = [sys.executable, "-c", SCRIPT, "oc.open('a.csv', 'v')", "48"]
    assert (
        "importing text takes 96" in subprocess.run(command, capture_output=True, text=True).stderr
    )
