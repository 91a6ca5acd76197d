"""Parquet and CSV in and out, and ids from their labels."""

import gzip
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from click.testing import CliRunner

import outcore as oc
from outcore.base.errors import FormatError, UnsupportedError
from outcore.cli import main
from outcore.scheduling.running import threads

CLEAN = "ticker,growth\nNA,1.5\n007,2\nNA,\n7,4\n"


@pytest.fixture
def frame():
    rng, rows = np.random.default_rng(0), 3000
    names = np.array(["é", "AAPL", "", "a label of more than sixteen bytes", None, "AAP"], object)
    return pd.DataFrame(
        {
            "ticker": rng.choice(names, rows),
            "day": np.datetime64("1969-12-25", "ms") + rng.integers(0, 20, rows) * 86_400_000,
            "account": rng.integers(-20, 20, rows) * 10**15,
            "growth": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(1, 0.01, rows)),
            "flag": rng.random(rows) < 0.5,
        }
    )


def write(name, text):
    with (gzip.open if name.endswith(".gz") else open)(name, "wb") as file:
        file.write(text if isinstance(text, bytes) else text.encode())
    return name


def run(line):
    result = CliRunner().invoke(main, line.split())
    assert result.exit_code == 0, result.output


def test_columns_are_read_across_row_groups_and_files_in_the_order_of_their_numbers(
    frame, tmp_path
):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/_SUCCESS").touch()
    for at in range(12):
        frame[250 * at : 250 * (at + 1)].to_parquet(f"parts/part.{at}.parquet", row_group_size=77)
    for path in ("parts", "parts/*.parquet"):
        np.testing.assert_array_equal(oc.open(path, "growth").compute(max_tile=700), frame.growth)
    matrix = oc.open("parts", ["flag", "Growth"])[::-1].compute(max_tile=500)
    np.testing.assert_array_equal(matrix, frame[["flag", "growth"]].to_numpy(float)[::-1])


def test_a_remote_table(frame):
    url = "memory://tables/a.parquet"
    frame.to_parquet(url)
    try:
        np.testing.assert_array_equal(oc.open(url, "account").compute(), frame.account)
        assert oc.group_ids(url, "flag")[1].tolist() == [False, True]
    finally:
        fsspec.filesystem("memory").rm(url)


def test_what_is_not_a_number_is_refused_with_the_remedy():
    pq.write_table(pa.table({"n": [1, None], "s": ["a", "b"]}), "a.parquet")
    with pytest.raises(oc.OutcoreError, match=r"null in row 1.*decode=True"):
        oc.open("a.parquet", "n").compute()
    np.testing.assert_array_equal(oc.open("a.parquet", "n", decode=True).compute(), [1, np.nan])
    for key, message in {"s": "group_ids", "x": "has 'n', 's'", None: "choose with key"}.items():
        with pytest.raises(oc.OutcoreError, match=message):
            oc.open("a.parquet", key)
    with pytest.raises(oc.OutcoreError, match="not sound Parquet"):
        oc.open(write("b.parquet", "PAR1 and no more"), "n")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CLEAN),
        ("a.csv.gz", CLEAN),
        ("a.tsv", CLEAN.replace(",", "\t")),
        ("a.csv", "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n")),
        ("a.csv", 'Growth\n\n TICKER ;Growth;\n;;\n"NA";"1.5";\n\n007; 2;\n  \nNA;NA;\n7;4;'),
        ("a.csv", "sep=,\n" + CLEAN.replace("\n", "\r")),
    ],
)
def test_a_csv_as_people_save_it(name, text):
    ids, labels = oc.group_ids(write(name, text), "ticker")
    assert (ids.compute().tolist(), labels.tolist()) == ([2, 0, 2, 1], ["007", "7", "NA"])
    growth = oc.open(name, "growth", blank_rows="skip" if ";;" in text else None)
    np.testing.assert_array_equal(growth.compute(), [1.5, 2, np.nan, 4])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\nx;1\ny;1,5\n", "data row 2 is '1,5'.*decimal comma"),
        ('a,b\nx,"1,234"\n', "decimal comma"),
        ("a,b\nx,1,5\n", "has 3 cells.*decimal comma"),
        ("a,b,\nx,1,5\n", "decimal comma"),
        ("b\n1,5\n", "decimal comma"),
        ("a,b\nx\n", "has 1 cells"),
        ("a,b,b\nx,1,2\n", "2 columns called"),
        ("x,1\n", "add a header"),
        ('b,note\n1,"x\n2,y\n', "never closed"),
        ("", "no header"),
        ("a,b\nx,1\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_an_ambiguous_csv_is_refused_with_the_cause(text, message):
    with pytest.raises(oc.OutcoreError, match=message):
        oc.open(write("a.csv", text), "b")


def test_a_late_cell_changes_the_type_of_its_whole_column():
    write("a.csv", "n,id\n" + "10,10\n9,9\n" * 60_000 + "0.5,09\n")
    assert oc.open("a.csv", "n").sum().item() == 19 * 60_000 + 0.5
    assert oc.group_ids("a.csv", "id")[1].tolist() == ["09", "10", "9"]
    assert oc.group_ids(write("b.csv", "id\n10\n9\n"), "id")[1].tolist() == [9, 10]


@pytest.mark.parametrize("key", ["ticker", "day", "account", "growth", ["day", "ticker"]])
@pytest.mark.parametrize("use_dictionary", [True, False])
def test_ids_are_those_of_pandas(frame, key, use_dictionary):
    frame.to_parquet("a.parquet", row_group_size=1024, use_dictionary=use_dictionary)
    ids, labels = oc.group_ids("a.parquet", key, max_tile=1000)
    groups = frame.groupby(key)
    np.testing.assert_array_equal(ids.compute(), groups.ngroup().fillna(-1))
    assert labels.tolist() == groups.size().index.tolist()


def test_ids_of_vectors_categories_and_folders(frame):
    for labels in (frame.growth, frame.growth.tolist(), oc.asarray(frame.growth.to_numpy()) * 1):
        expected = frame.groupby("growth").ngroup().fillna(-1)
        np.testing.assert_array_equal(oc.group_ids(labels)[0].compute(), expected)
    large = pd.Series([2**60 + 1, None, 2**60], dtype="Int64")
    assert oc.group_ids(large)[0].compute().tolist() == [1, -1, 0]
    pd.DataFrame({"k": pd.Categorical(["b", "a"], ["unused", "b", "a"])}).to_parquet("a.parquet")
    assert oc.group_ids("a.parquet", "k")[1].tolist() == ["a", "b"]
    frame.to_parquet("by", partition_cols=["flag"])
    ids, labels = oc.group_ids("by", "flag")
    totals = oc.unsorted_segment_sum(oc.open("by", "growth"), ids, len(labels), skipna=True)
    np.testing.assert_allclose(totals.compute(), frame.groupby("flag").growth.sum())


@pytest.mark.integration
def test_sorted_labels_that_outgrow_the_sample_and_the_budget():
    names = np.char.add("k", np.char.zfill(np.arange(300_000).astype(str), 7)).astype(object)
    names[-1] = "the last label is the only long one"
    pq.write_table(pa.table({"k": names}), "a.parquet", row_group_size=50_000)
    ids, labels = oc.group_ids("a.parquet", "k", memory="32MiB", threads=2)
    np.testing.assert_array_equal(ids.compute(), np.arange(len(names)))
    assert labels.tolist() == names.tolist()


@pytest.mark.parametrize("suffix", ["parquet", "csv", "tsv"])
def test_a_saved_table_is_read_by_pandas(suffix):
    matrix, path = np.array([[1, 0.1], [np.nan, 3]], "float32"), f"out.{suffix}"
    saved = oc.save(matrix, path, key=["a", "b"], coords={"k": ["x,y", "é"]})
    np.testing.assert_array_equal(saved.compute(), matrix, strict=True)
    table = (
        pd.read_parquet(path)
        if suffix == "parquet"
        else pd.read_csv(path, sep=None, engine="python")
    )
    assert table.k.tolist() == ["x,y", "é"]
    np.testing.assert_allclose(table[["a", "b"]], matrix)
    with pytest.raises(oc.OutputExistsError):
        oc.save(matrix, path, key=["a", "b"], coords={"k": ["x,y", "other"]})


def test_only_the_labels_that_a_spreadsheet_would_change_are_marked():
    labels = ["=1+1", "@x", "-x", "-5", "007", "1e5", "1/2", "SEPT2", "9 AM", "2024-01-31", "MAY"]
    oc.save(np.arange(11), "out.csv", coords={"k": labels})
    assert pd.read_csv("out.csv").k.tolist() == [f"'{each}" for each in labels[:9]] + labels[9:]


@pytest.mark.parametrize("op", ["prod", "mean", "cummax"])
def test_the_command_writes_labels_beside_results(frame, op):
    frame.to_parquet("a.parquet")
    by = "--by ticker --by day" if op == "mean" else "--by ticker"
    run(f"segment-prod a.parquet --values growth {by} --op {op} --skipna -o out.parquet")
    expected = getattr(frame.groupby(by.split()[1::2]).growth, op)()
    expected = frame[["ticker"]].assign(growth=expected) if "cum" in op else expected.reset_index()
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), expected)


def test_the_command_reads_integers_as_floats_only_if_they_have_nulls():
    pq.write_table(pa.table({"k": ["a", "a"], "gaps": [1, None], "n": [2**60, 1]}), "a.parquet")
    for name, total in {"gaps": 1.0, "n": 2**60 + 1}.items():
        run(f"segment-prod a.parquet --values {name} --by k --op sum --skipna -o {name}.parquet")
        assert pq.read_table(f"{name}.parquet").to_pylist() == [{"k": "a", name: total}]


def test_a_job_on_a_csv_resumes_with_ids_that_are_made_anew(frame, monkeypatch):
    frame.to_csv("a.csv")
    made, make_tiles = [], threads.make_tiles

    def save(most):
        def count(stage, coords, *rest):
            if stage.name == "unsorted_segment_cumsum":
                if len(made) >= most:
                    raise KeyboardInterrupt
                made.extend(coords)
            return make_tiles(stage, coords, *rest)

        monkeypatch.setattr(threads, "make_tiles", count)
        ids, labels = oc.group_ids("a.csv", "account")
        counts = oc.unsorted_segment_cumsum(oc.open("a.csv", "flag"), ids, len(labels))
        return oc.save(counts, "out.parquet", max_tile=512, threads=1)

    with pytest.raises(KeyboardInterrupt):
        save(3)
    np.testing.assert_array_equal(save(99).compute(), frame.groupby("account").flag.cumsum())
    assert len(made) == len(set(made)) == 6


@pytest.mark.integration
def test_a_table_on_workers(frame, client):
    frame.to_parquet("a.parquet", row_group_size=700)
    ids, labels = oc.group_ids("a.parquet", "ticker", client=client, max_tile=1000)
    totals = oc.unsorted_segment_sum(oc.open("a.parquet", "flag"), ids, len(labels))
    assert totals.compute(client=client).tolist() == frame.groupby("ticker").flag.sum().tolist()


def test_triplets_become_a_sparse_matrix():
    rng = np.random.default_rng(0)
    rows, columns, values = rng.integers(0, 300, (3, 60_000))
    pd.DataFrame({"i": rows, "j": columns, "w": values}).to_csv("a.csv", index=False)
    expected = sp.coo_array((values, (rows, columns))).toarray()
    matrix = oc.from_triplets(*(oc.open("a.csv", name) for name in "ijw"))
    np.testing.assert_array_equal(matrix.compute(memory="12MiB").todense(), expected)
    run("convert a.csv out.npz --rows i --columns j --shape 400x300")
    counts = sp.coo_array((np.ones(len(rows)), (rows, columns)), (400, 300))
    np.testing.assert_array_equal(sp.load_npz("out.npz").toarray(), counts.toarray())
    with pytest.raises(oc.OutcoreError, match="entry 1 has column -1"):
        oc.from_triplets([0, 1], [0, -1]).compute()


@pytest.mark.parametrize("name", ["a.parquet", "a.pq", "a.tsv"])
def test_a_zarr_store_named_as_a_table_still_opens(name):
    oc.save(oc.asarray([1.0, 2.0]) * 2, "a.zarr")
    Path("a.zarr").rename(name)
    assert oc.open(name).compute().tolist() == [2, 4]


@pytest.mark.parametrize("cells", [["1", str(2**64 - 1)], ["-1", f"+{2**53 + 1}"]])
def test_large_integers_in_text_are_exact(cells):
    Path("a.csv").write_text("\n".join(["v", *cells]))
    assert oc.open("a.csv", "v").compute().tolist() == list(map(int, cells))


@pytest.mark.parametrize(
    ("rows", "message"),
    [("a,0xFFFFFFFFFFFFFFFF", "not a number"), ("a,true\nb,2", "row 1 is 'true'.*also has '2'")],
)
def test_a_cell_that_has_no_value_is_named(rows, message):
    Path("a.csv").write_text(f"k,v\n{rows}\n")
    with pytest.raises(FormatError, match=message):
        oc.open("a.csv", "v")


def test_a_folder_does_not_lose_a_compressed_part():
    Path("parts").mkdir()
    Path("parts/a.csv").write_text("v\n1\n")
    Path("parts/b.csv.bz2").write_bytes(b"BZh9")
    with pytest.raises(FormatError, match="decompress"):
        oc.open("parts", "v")


def test_dates_in_different_units_do_not_wrap_around():
    for name, day, unit in ("a", "9999-12-31", "us"), ("b", "2020-01-01", "ns"):
        pq.write_table(pa.table({"v": np.array([day], f"M8[{unit}]")}), f"{name}.parquet")
    with pytest.raises(UnsupportedError, match="9999-12-31"):
        oc.group_ids("*.parquet", "v")
    pq.write_table(pa.table({"v": np.array(["2020-01-01", "NaT"], "M8[D]")}), "a.parquet")
    assert oc.group_ids("*.parquet", "v")[0].compute().tolist() == [0, -1, 0]


def test_large_integer_labels_in_a_list_stay_distinct():
    labels = [-1, 2**63 + 1, 2**63 + 2]
    assert oc.group_ids(labels)[1].tolist() == labels
