"""CSV and TSV files give the rows and labels that their writers meant, or an error."""

import unicodedata
from pathlib import Path

import anndata
import dask
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import outcore as oc
from outcore.cli import main
from outcore.storage.formats.tables import text as importing

NAN = np.nan


def write(text, name="a.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


def assert_column(path, key, expected, **how):
    np.testing.assert_array_equal(oc.open(path, key, **how).compute(), expected)


def read_labels(path, key="k", **how):
    ids, labels = oc.group_ids(path, key, **how)
    return [None if at < 0 else labels.tolist()[at] for at in ids.compute()]


def run(line):
    return CliRunner().invoke(main, line.split())


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        ("0,1,2\n5,6,7\n-1,0,1\n8,9,3\n", "1", [6, 0, 9]),
        (",v\n0,1\n1,2\n", "v", [1, 2]),
        ("v\n1\n2", None, [1, 2]),
        ('v\n1.0\n""\n3.0\n', "v", [1, NAN, 3]),
        ("# Nodes: 2\tEdges: 1\n# a\tb\n1\t2\n", "a", [1]),
        ('"x\ny",v\n1,2\n', ["x\ny", "v"], [[1, 2]]),
        ('x,address\n1,"1 High St\nLeeds, UK"\n', "x", [1]),
        ('x,note\n1,"a\n"', "x", [1]),
        ('"a" "b"\n"r1" 1 2\n"r2" 3 NA\n', "b", [2, NAN]),
        ('"a","b"\n"1",5,6\n"2",7,8\n', "a", [5, 7]),
        ('"x"\n"1" 5\n"2" 7\n', "x", [5, 7]),
        ("a\tb\n1\t\\N\n2\t3\n", "b", [NAN, 3]),
        ("a,b\nx,True\ny,\nz,False\n", "b", [1, NAN, 0]),
        ('a, b\n"x, y" , "1"\n', "b", [1]),
        ("k,v\nBP,1\nShell,2\nTotal,7\n", "v", [1, 2, 7]),
        ("k,v\n", "v", []),
        ('"v"\t"t"\n1\t"Untitled\n2\tb\n3\t12"\n', "v", [1]),
        ('v\tt\n1\t"""Untitled"\n2\tb\n3\t12" mix\n', "v", [1, 2, 3]),
        ("# of rooms,note\n3,padded\0\0\n", "# of rooms", [3]),
    ],
)
def test_the_rows_of_a_column(text, key, expected):
    assert_column(write(text), key, expected)


@pytest.mark.parametrize(
    ("text", "key", "message"),
    [
        ("1.5\n2.5\n3.5\n", None, "may be a header or a value"),
        ("0,1\n5,6\n7,8\n", "6", "could be line 1.* or line 2"),
        ("v\nExported today\nk;v\na;1\n", "v", "could be line 1.* or line 3"),
        ('v\tt\n1\t"Untitled\n2\tb\n3\t12" mix\n', "v", "quote in line 2.*in line 4"),
        ('v\tt\n1\t"Untitled\n2\tb\n3\t12"\n', "v", "quote in line 2.*several rows"),
        ('v,t\n1,a\n2,"x', "v", "line 3.*never closed"),
        ("a\tb\nr1\t1\t2\n", "a", "row names"),
        ('"a","b"\n"x",1,5\n', "b", "decimal comma"),
        ("k,v\na,1\nb,2.5\nTotal,3.5\n", "v", "counted twice"),
        ("v\n1\n\n3\n", "v", "line 3 is blank"),
        ("a,v\r\n1,2\r\n,\r\n", "v", "line 3 is blank"),
        ("v\n1.5\n" + "2\n" * 300_000 + "true\n", "v", "row 300002 is 'true'"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_what_could_be_read_in_two_ways_is_refused(text, key, message):
    with pytest.raises(oc.OutcoreError, match=message):
        oc.open(write(text), key)


def test_a_header_that_looks_like_a_value_is_named_with_key():
    pd.Series([1.5, 2.5]).to_csv("a.csv", index=False)
    assert_column("a.csv", "0", [1.5, 2.5])
    with pytest.raises(oc.OutcoreError, match="pass it as key"):
        oc.group_ids(write("IBM\nAAPL\n"))


def test_a_row_of_blank_cells_is_skipped_or_kept_as_asked():
    write("k,v\n1,2\n,\n\n3,4\nNA,NA\n")
    with pytest.raises(oc.OutcoreError, match=r"line 3 is blank.*blank_rows='skip'"):
        oc.open("a.csv", "v")
    assert_column("a.csv", "v", [2, 4, NAN], blank_rows="skip")
    assert_column("a.csv", "v", [2, NAN, 4, NAN], blank_rows="keep")
    assert read_labels("a.csv") == [1, 3, None]
    assert read_labels("a.csv", blank_rows="keep") == [1, None, 3, None]
    result = run("segment-prod a.csv --values v --by k -o out.csv --quiet")
    assert result.stderr == "Left out 2 of 4 rows, which have no label\n"
    assert pd.read_csv("out.csv").to_numpy().tolist() == [[1, 2], [3, 4]]
    assert_column(write("v\n1\n\n3\n\n"), "v", [1, NAN, 3, NAN], blank_rows="keep")
    assert_column("a.csv", "v", [1, 3], blank_rows="skip")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["2.5", "10", "9", "100"], [2.5, 9, 10, 100]),
        (["2.50", "10.25", "NA", "1e-05"], [1e-5, 2.5, 10.25]),
        ([".5", "10", "2.", "-.25"], [-0.25, 0.5, 2, 10]),
        (["Inf", "10", "2", "-Infinity"], [-np.inf, 2, 10, np.inf]),
        (["10", "NA", "9", "\\N"], [9, 10]),
        (["1", str(2**64 - 1)], [1, 2**64 - 1]),
        (["0.5", str(2**53 + 1)], ["0.5", str(2**53 + 1)]),
        (["NA", ""], ["NA"]),
        (["12e3", "7"], ["12e3", "7"]),
        (['"a "', '"a"', '""', ""], ["", "a", "a "]),
        (['"Weird" Al', '12" mix', r'"a \"b\", c"'], ['"Weird" Al', '12" mix', 'a "b", c']),
    ],
)
def test_the_values_and_the_order_of_labels(rows, expected):
    labels = oc.group_ids(write("k,v\n" + "".join(f"{row},1\n" for row in rows)), "k")[1].tolist()
    assert labels == expected


def test_a_bare_na_is_null_where_all_text_is_quoted():
    assert read_labels(write('"","k"\n"1","NA"\n"2",NA\n"3","x"\n')) == ["NA", None, "x"]


def test_an_id_may_be_typed_as_a_float_in_another_file():
    files = [write("k\n7\n8\n"), write("k\n7.0\n", "b.csv")]
    assert oc.group_ids(files, "k")[0].compute().tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("rows", "as_values"),
    [
        (["1.1", "1.10"], [1.1, 1.1]),
        (["a", "a "], ["a", "a"]),
        (["7", "7.0", "x"], None),
        (["é", unicodedata.normalize("NFD", "é")], None),
    ],
)
def test_labels_that_may_be_one_or_two(rows, as_values):
    write("k,v\n" + "".join(f"{row},1\n" for row in rows))
    with pytest.raises(oc.OutcoreError, match="compare='text'"):
        oc.group_ids("a.csv", "k")
    assert read_labels("a.csv", compare="text") == rows
    if as_values:
        assert read_labels("a.csv", compare="value") == as_values
        assert not run("segment-prod a.csv --values v --by k --compare value -o o.csv").exit_code
        assert len(pd.read_csv("o.csv")) == 1


def test_a_large_integer_beside_a_gap_is_rounded_only_if_asked():
    write(f"k,v\na,{2**53 + 1}\nb,\nc,{2**60}\n")
    with pytest.raises(oc.OutcoreError, match=r"row 1 is 9007199254740993.*exact=False"):
        oc.open("a.csv", "v")
    assert_column("a.csv", "v", [2**53, NAN, 2**60], exact=False)
    assert read_labels("a.csv", "v") == [2**53 + 1, None, 2**60]
    assert not run("segment-prod a.csv --values v --by k --dtype float64 -o o.csv").exit_code


def test_labels_survive_being_saved_again_and_again():
    labels = ["007", "=1+1", "'=x", "'a", "-5", "-x", "SEPT2", "NA", "\\N", "", " a", 'q"\n']
    for name in ("a.csv", "b.csv"):
        oc.save(np.arange(len(labels)), name, key="=v", coords={"k": labels})
        assert read_labels(name) == labels
        assert_column(name, "=v", np.arange(len(labels)))


def test_a_column_without_any_label_is_refused():
    write("k,v\n,1\n,2\n")
    with pytest.raises(oc.OutcoreError, match="none of the 2 rows"):
        oc.group_ids("a.csv", "k")


def test_huge_cells_and_headers():
    cell = '"' + 'a line, with ""quotes""\n' * 90_000 + '"'
    assert_column(write(f"note,v\n{cell},1\n{'x' * 2**21},2\n"), "v", [1, 2])
    names = [f"column_number_{at:06}" for at in range(60_000)]
    assert_column(write(f"{','.join(names)}\n{'1,' * 59_999}7\n"), names[-1], [7])


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_quoted_line_ends_at_the_borders_of_blocks(monkeypatch, end):
    rng = np.random.default_rng(0)
    labels = ["".join(rng.choice(list('ab,"\n\r'), rng.integers(1, 9))) + "x" for _ in range(60)]
    labels = [f"x{each}" for each in labels]
    rows = ['"{}",1'.format(each.replace('"', '""')) for each in labels]
    monkeypatch.setattr(importing, "_BLOCK_BYTES", 7)
    monkeypatch.setattr(importing, "_BLOCK_BYTES_PER_COLUMN", 0)
    assert read_labels(write(end.join(["k,v", *rows]))) == labels


def test_late_changes_of_type_in_many_columns_cost_one_more_pass(monkeypatch):
    matrix, passes, read_blocks = 1 + np.eye(30) / 2, [], importing.read_blocks
    np.savetxt("a.csv", matrix, "%g", ",", header=",".join(names := [f"c{n}" for n in range(30)]))
    monkeypatch.setattr(importing, "_BLOCK_BYTES", 200)
    monkeypatch.setattr(importing, "_BLOCK_BYTES_PER_COLUMN", 0)
    monkeypatch.setattr(importing, "read_blocks", lambda *a: passes.append(1) or read_blocks(*a))
    assert_column("a.csv", names, matrix)
    assert len(passes) == 2


def test_the_command_takes_the_mean_of_integers_as_a_float():
    write("k,v\na,1\na,2\n")
    assert not run("segment-prod a.csv --values v --by k --op mean -o o.csv").exit_code
    assert_column("o.csv", "v", [1.5])


def test_a_row_that_outgrows_the_budget_is_refused():
    oc.open(write("v\n1\n"), "v")  # This loads Arrow.
    for name, cell in ("b.csv", "x" * 2**21), ("c.csv", '"' + "x\n" * 2**20 + '"'):
        write(f"v,note\n1,a\n1,{cell}\n", name)
        with (
            dask.config.set({"outcore.memory": "8MiB"}),
            pytest.raises(oc.OutcoreError, match="budget"),
        ):
            oc.open(name, "v")
        assert_column(name, "v", [1, 1])


def test_node_ids_that_are_typed_as_floats():
    write("i,j\n0.0,1.0\n2.0,0.0\n")
    assert not run("convert a.csv g.npz --rows i --columns j").exit_code
    assert oc.open("g.npz").todense().compute().tolist() == [[0, 1], [0, 0], [1, 0]]
    for position in (1.5, NAN):
        with pytest.raises(oc.OutcoreError, match=f"entry 1 has row {position}; give whole"):
            oc.from_triplets([0, position], [0, 0]).compute()


def test_repeated_entries_do_not_wrap_around():
    values = np.int8([100, 100])
    with pytest.raises(oc.OutcoreError, match="overflow int8"):
        oc.from_triplets([0, 0], [0, 0], values).compute()
    assert oc.from_triplets([0, 0], [0, 0], values.astype(float)).sum().item() == 200


def test_the_advice_for_text_in_a_column_of_numbers_works_in_a_shell():
    write("k,v\na,1\n")
    assert "in a shell, to --by" in run("segment-prod a.csv --values k --by v -o o.csv").stderr
    assert not run("segment-prod a.csv --values v --by k -o o.csv").exit_code


@pytest.mark.filterwarnings("ignore")
def test_the_advice_for_labels_in_anndata_works():
    cells = anndata.AnnData(np.eye(2), obs=pd.DataFrame({"type": ["T", "B"]}, index=["a", "b"]))
    cells.write_h5ad("cells.h5ad")
    cells.write_zarr("cells.zarr")
    for path in ("cells.h5ad", "cells.zarr"):
        with pytest.raises(oc.OutcoreError, match=r"not a Parquet or CSV table.*read_h5ad"):
            oc.group_ids(path, "obs/type")
    for read in (anndata.read_h5ad("cells.h5ad", backed="r"), anndata.read_zarr("cells.zarr")):
        assert oc.group_ids(read.obs["type"])[1].tolist() == ["B", "T"]
