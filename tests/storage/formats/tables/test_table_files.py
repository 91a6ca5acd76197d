"""Folders and patterns give each current row of a table once."""

import os
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import outcore as oc


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        Path(name).write_text(content)
    else:
        pq.write_table(pa.table(content if isinstance(content, dict) else {"v": [content]}), name)


def read(path, key="v", **how):
    return oc.open(path, key, **how).compute().tolist()


@pytest.mark.parametrize("path", ["t", "t/*", "t/**", "t/**/*", "t/**/*.parquet", "t/*/*/*"])
def test_each_file_is_read_once_and_unfinished_ones_are_not(path):
    for name in ("_SUCCESS", "README.md", "2024/01/.a.parquet.crc"):
        write(f"t/{name}", "")
    for name, value in {"2024/01/a": 1, "2024/02/a": 2, "_temporary/0/a": 9}.items():
        write(f"t/{name}.parquet", value)
    assert read(path) == [1, 2]
    assert read("t/_temporary/*/*.parquet") == read("t/_temp*/*/*.parquet") == [9]


@pytest.mark.parametrize("path", ["t", "t/x/*", "t/x/000000_0"])
def test_parquet_files_need_no_ending(path):
    write("t/x/000000_0", 1)
    assert read(path) == [1]


def test_an_array_in_a_folder_that_also_has_tables():
    write("t/tables/a.parquet", 1)
    oc.save(np.arange(2), "t/x.zarr")
    assert read("t", "x.zarr") == [0, 1]


def test_partitions_of_text_files_of_which_one_is_empty():
    for month, text in {9: "v\n1\n", 10: "v\n2\n", 11: "", 12: "v\n"}.items():
        write(f"t/_month={month}/part.csv", text)
    assert read("t", ["_month", "v"]) == [[9, 1], [10, 2]]
    assert oc.group_ids("t", "_month")[1].tolist() == [9, 10]


@pytest.mark.parametrize(
    "log",
    ["_delta_log/0.json", "metadata/v1.metadata.json", ".hoodie/a", "_spark_metadata/0"],
)
@pytest.mark.parametrize("path", ["lake", "lake/t/data/k=1", "lake/*/data/*/*.parquet", "link"])
def test_a_format_that_keeps_dead_files_is_refused(log, path):
    write(f"lake/t/{log}", "{}")
    write("lake/t/data/k=1/dead.parquet", 9)
    write("lake/t/data/k=1/live.parquet", 1)
    Path("link").symlink_to("lake/t/data")
    with pytest.raises(oc.OutcoreError, match=r"deleted.*a list of the files"):
        oc.open(path, "v")
    assert read(["lake/t/data/k=1/live.parquet"]) == [1]


def test_links_are_followed_unless_they_repeat_rows_or_are_broken():
    write("t/k=1/a.parquet", 1)
    write("elsewhere/a.parquet", 2)
    Path("t/k=2").symlink_to("../elsewhere")
    assert read("t", ["k", "v"]) == [[1, 1], [2, 2]]
    for target, message in {"k=1": "repeated", ".": "repeated", "gone": "does not exist"}.items():
        Path("t/latest").symlink_to(target)
        with pytest.raises(oc.OutcoreError, match=message):
            oc.open("t", "v")
        Path("t/latest").unlink()


@pytest.mark.parametrize("path", ["t", "t/*", "t/*/*.parquet", "t/**/*.parquet"])
def test_a_partition_that_cannot_be_listed_is_an_error(monkeypatch, path):
    write("t/k=1/a.parquet", 1)
    write("t/k=2/a.parquet", 2)
    for name in ("listdir", "scandir"):  # No mode would stop the superuser.

        def refuse(folder=".", real=getattr(os, name)):  # noqa: B008
            if "k=2" in str(folder):
                raise PermissionError(13, "Permission denied", folder)
            return real(folder)

        monkeypatch.setattr(os, name, refuse)
    with pytest.raises(oc.OutcoreError, match="k=2"):
        oc.open(path, "v")


def test_a_column_that_only_later_files_have_is_null_in_the_others():
    write("t/1.parquet", 1)
    write("t/2.parquet", {"v": [2], "k": ["a"], "x": [0.5]})
    np.testing.assert_array_equal(read("t", "x"), [np.nan, 0.5])
    assert oc.group_ids("t", "k")[0].compute().tolist() == [-1, 0]


def test_large_integers_are_rounded_only_if_asked():
    write("t/1.parquet", {"v": [-1, -(2**63)], "gaps": [None, 2**53 + 1], "x": [0.5, 1]})
    write("t/2.parquet", {"v": pa.array([2**63 + 1], pa.uint64()), "gaps": [2**60]})
    write("d.parquet", {"v": pa.array([2**53 + 1]).cast(pa.decimal128(38, 0))})
    for path, key in ("t", "v"), ("t", "gaps"), ("t", ["x", "gaps"]), ("d.parquet", "v"):
        with pytest.raises(oc.OutcoreError, match=r"would round.*exact=False"):
            read(path, key, decode=True)
    assert read("t", exact=False) == [-1, -(2**63), 2**63]


def test_folders_and_patterns_on_a_server():
    server = fsspec.filesystem("memory")
    for name, value in {"k=1/a": 1, "k=2/a": 2, "_temporary/a": 9}.items():
        server.pipe(f"/bucket/t/{name}.csv", f"v\n{value}\n".encode())
    try:
        for path in ("t", "t/**", "t/*/*.csv"):
            assert read(f"memory://bucket/{path}", ["k", "v"]) == [[1, 1], [2, 2]]
        server.pipe("/bucket/t/_delta_log/0.json", b"{}")
        with pytest.raises(oc.OutcoreError, match="Delta"):
            read("memory://bucket/t/k=1")
    finally:
        server.rm("/bucket", recursive=True)


def test_one_column_of_a_remote_file_is_fetched_alone(monkeypatch):
    matrix, url, sizes = np.random.default_rng(0).random((20, 20_000)), "memory://a.parquet", []
    with fsspec.open(url, "wb") as file:
        pq.write_table(pa.table(list(matrix), list("abcdefghijklmnopqrst")), file, 5000)
    cat_file = MemoryFileSystem.cat_file

    def count(*arguments, **options):
        sizes.append(len(data := cat_file(*arguments, **options)))
        return data

    monkeypatch.setattr(MemoryFileSystem, "cat_file", count)
    try:
        assert read(url, "c") == matrix[2].tolist()
    finally:
        fsspec.filesystem("memory").rm(url)
    assert matrix[2].nbytes < sum(sizes) < 2 * matrix[2].nbytes
