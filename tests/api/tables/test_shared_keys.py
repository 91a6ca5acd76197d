"""Chunks that refer to the first chunk's labels, and chunks that merge their own."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import outcore as oc
from outcore.graph.segments.grouping.reading import read_coded
from outcore.storage.formats.in_memory.arrays import MemoryArray
from outcore.storage.formats.tables.labels import VectorLabels


def check_grouping(numbers, is_text, group_rows, **options):
    """Negative numbers are written as nulls."""
    column = pa.array(numbers, mask=numbers < 0)
    if is_text:
        column = pa.array(np.char.mod("label %07d", numbers), mask=numbers < 0)
    pq.write_table(pa.table({"k": column}), "a.parquet", row_group_size=group_rows)
    ids, labels = oc.group_ids("a.parquet", "k", **options)
    distinct = np.unique(numbers[numbers >= 0])
    assert (
        labels.tolist() == (np.char.mod("label %07d", distinct) if is_text else distinct).tolist()
    )
    expected = np.where(numbers < 0, -1, distinct.searchsorted(numbers))
    np.testing.assert_array_equal(ids.compute(max_tile=len(numbers) // 7), expected)
    return ids._node.source


@pytest.mark.parametrize("is_text", [False, True])
@pytest.mark.parametrize("group_rows", [4096, 1500])
def test_only_new_labels_are_exchanged(is_text, group_rows):
    rng = np.random.default_rng(0)
    chunks = 2 * rng.integers(-2, 100, (10, 4096))
    chunks[2, ::9] = 2 * rng.integers(0, 300, 456) + 1
    chunks[4], chunks[6] = -1, rng.integers(1000, 1010, 4096)
    source = check_grouping(chunks.ravel(), is_text, group_rows, max_tile=4095, threads=2)
    assert np.flatnonzero(source._counts).tolist() == [0, 2, 6]


def test_a_chunk_with_too_many_new_labels_keeps_all_its_own():
    chunks = np.random.default_rng(0).integers(0, 1000, (8, 2**17))
    # With the shared keys, these are one fewer than short codes allow, just enough, and far more.
    for at, new in {2: 2**16 - 1001, 3: 2**16 - 1000, 5: 2**17 - 2}.items():
        chunks[at] = 1000 + np.arange(2**17) % new
        chunks[at, -1] = -1
    source = check_grouping(chunks.ravel(), False, 2**17, max_tile=2**17 - 1, threads=2)
    assert np.flatnonzero(~source._shares).tolist() == [0, 3, 5]


def test_a_long_label_in_the_first_chunk_widens_the_keys():
    labels = np.tile(["a", "b"], 2**15).astype("U30")
    labels[5000] = "a label of more than one word"
    pq.write_table(pa.table({"k": labels}), "a.parquet", row_group_size=4096)
    ids, distinct = oc.group_ids("a.parquet", "k", max_tile=2**13 - 1)
    assert distinct[ids.compute()].tolist() == labels.tolist()


def test_a_frequent_label_is_merged_among_many_distinct_ones():
    numbers = np.arange(2**18, dtype=np.uint64)
    numbers[::5] = 0
    labels = VectorLabels(MemoryArray(numbers))
    keys, codes = read_coded(labels, range(len(numbers)), (1,), len(numbers))
    np.testing.assert_array_equal(keys[codes, 0], numbers)
    assert np.count_nonzero(keys == 0) == 2
