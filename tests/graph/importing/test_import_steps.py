"""Imports are shared among tasks, are exact under skew, move little data, and resume."""

import gzip
from collections import Counter

import h5py
import numpy as np
import psutil
import pytest
import scipy.io
import scipy.sparse as sp
import zarr
from direct_imports import import_to

import outcore as oc
from outcore.base.errors import FormatError
from outcore.base.regions import whole
from outcore.base.units import MiB
from outcore.graph.importing import stages
from outcore.storage.files.locate import locate
from outcore.storage.formats.matrix_market.read import MatrixMarket
from outcore.storage.formats.registry import open_data

MATRIX = sp.random_array((900, 9000), density=0.003, format="csr", rng=0)
ONE_ROUND = ["partition_entries", "count_entries", "collect_entries"]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("outcore.graph.importing.run.capacity_of", lambda *_: 8000)


def write_group(path, matrix, chunk=500):
    is_zarr = path.suffix == ".zarr"
    root = zarr.create_group(path) if is_zarr else h5py.File(path, "w")
    group = root.create_group("X")
    group.attrs.update({"encoding-type": f"{matrix.format}_matrix", "shape": list(matrix.shape)})
    for name in ("data", "indices", "indptr"):
        create = group.create_array if is_zarr else group.create_dataset
        create(name, data=getattr(matrix, name), chunks=(chunk,))
    if not is_zarr:
        root.close()


def write_stored(path, matrix):
    sp.save_npz(path, matrix, compressed=False)


def write_gzipped(path, matrix):
    with gzip.open(path, "wb", 1) as file:
        scipy.io.mmwrite(file, matrix)


def import_file(path, memory=MiB, most=2000):
    """Return the imported matrix, and the stages that tasks ran."""
    ran, out = [], path.parent / "imported"
    entries = open_data(locate(path), "X" if path.suffix in (".h5", ".zarr") else None)
    store = import_to(out, entries, memory, most, before=ran.append)
    assert store.pattern.most <= most
    return store.read(whole(store.shape)), ran


@pytest.mark.parametrize(
    ("name", "write", "matrix", "is_split"),
    [
        ("a.mtx", scipy.io.mmwrite, MATRIX, True),
        ("a.mtx", lambda *a: scipy.io.mmwrite(*a, symmetry="symmetric"), MATRIX @ MATRIX.T, True),
        ("a.npz", write_stored, MATRIX, True),
        ("a.npz", write_stored, MATRIX.tocoo(), True),
        ("a.npz", write_stored, MATRIX.tobsr((1, 2)), True),
        ("a.h5", write_group, MATRIX.tocsc(), True),
        ("a.zarr", lambda *a: write_group(*a, 900), MATRIX, True),
        ("a.npz", sp.save_npz, MATRIX, False),
        ("a.mtx.gz", write_gzipped, MATRIX, False),
    ],
)
def test_tasks_share_a_file(name, write, matrix, is_split, tmp_path, small_chunks):
    write(tmp_path / name, matrix)
    found, ran = import_file(tmp_path / name, 64 * MiB)
    assert abs(found - matrix).max() < 1e-15
    assert [stage.name for stage in ran] == (ONE_ROUND if is_split else ONE_ROUND[1:])
    assert ran[0].tile_count > 2


@pytest.mark.parametrize("order", ["csr", "csc", "banded"])
def test_a_file_that_is_read_in_order_gets_even_strips(order, tmp_path, monkeypatch):
    monkeypatch.setattr("outcore.graph.importing.run.capacity_of", lambda *_: 2400)
    rows, columns = np.random.default_rng(0).random((2, 50_000))
    columns = (rows + columns / 50) / 1.02 if order == "banded" else columns**3
    places = (np.array([rows, columns]) * 20_000).astype(int)
    matrix = sp.coo_array((rows, places), shape=(20_000, 20_000))
    sp.save_npz(tmp_path / "a.npz", matrix.tocsc() if order == "csc" else matrix.tocsr())
    found, ran = import_file(tmp_path / "a.npz")
    assert abs(found - matrix).max() < 1e-14
    assert [stage.name for stage in ran] == ONE_ROUND[1:]
    strips = ran[-1].pattern.counts.sum(0)
    assert len(strips) == 5
    assert strips.max() < 1.5 * strips.min()


@pytest.mark.parametrize("skew", ["one entry", "one row", "one column"])
def test_skew_overfills_no_tile(skew, tmp_path):
    random = np.random.default_rng(0)
    rows, columns = random.integers(0, 8000, (2, 40000))
    is_heavy = random.random(40000) < 0.95
    rows[is_heavy & (skew != "one column")] = 77
    columns[is_heavy & (skew != "one row")] = 99
    matrix = sp.coo_array((random.integers(1, 9, 40000), (rows, columns)), shape=(8000, 8000))
    write_stored(tmp_path / "a.npz", matrix)
    found, ran = import_file(tmp_path / "a.npz", most=1000)
    assert (found != matrix.tocsr()).nnz == 0
    assert max(stage.peak for stage in ran) <= MiB
    assert [stage.name for stage in ran] == ONE_ROUND


@pytest.mark.parametrize("name", ["csr.npz", "csc.npz", "coo.mtx", "csr.mtx.gz"])
def test_the_full_row_of_an_arrow_takes_another_round_only_if_it_cannot_be_sampled(name, tmp_path):
    arrow = sp.eye_array(20_000, format="lil")
    arrow[-1], arrow[:, -1] = 2, 3
    write = {"npz": write_stored, "mtx": scipy.io.mmwrite, "gz": write_gzipped}[name.split(".")[-1]]
    write(tmp_path / name, matrix := arrow.asformat(name[:3]))
    found, ran = import_file(tmp_path / name, most=2000)
    assert (found != matrix).nnz == 0
    # The calling process makes the first round of a gzipped file.
    assert [stage.name for stage in ran] == ONE_ROUND


def test_the_counts_correct_a_sample_that_misleads(tmp_path, monkeypatch):
    monkeypatch.setattr("outcore.graph.importing.grid.choose_sparse_grid", lambda grid, *_: grid)
    matrix = sp.vstack([MATRIX[:7, :800], sp.csr_array(np.ones((1, 800)))])
    write_stored(tmp_path / "a.npz", matrix)
    assert (import_file(tmp_path / "a.npz", most=300)[0] != matrix).nnz == 0


def test_too_many_pieces_take_a_second_round(tmp_path):
    matrix = MATRIX[:, :8000].tocsc()
    write_stored(tmp_path / "a.npz", matrix)
    found, ran = import_file(tmp_path / "a.npz", memory=1, most=700)
    assert (found != matrix).nnz == 0
    assert [stage.name for stage in ran] == ["count_entries", *ONE_ROUND]
    assert ran[-1].exchange.counts.nnz < ran[0].tile_count * ran[-1].tile_count / 4


def test_a_part_with_unusually_short_lines_is_cut_again(tmp_path):
    values = ["0.1" + "0" * 300 if at % 3000 < 60 else "1" for at in range(6000)]
    lines = [f"{at % 90 + 1} {at // 90 + 1} {value}" for at, value in enumerate(values)]
    padding = "%" + "x" * 99 + "\n"
    text = "\n".join(["%%MatrixMarket matrix coordinate real general", "90 90 6000", *lines, ""])
    (tmp_path / "a.mtx").write_text(text + padding * 4000)
    found, ran = import_file(tmp_path / "a.mtx", memory=200_000)
    assert (found.nnz, found.sum()) == (6000, pytest.approx(5880 + 12))
    assert [stage.name for stage in ran[:2]] == ["partition_entries"] * 2
    assert ran[-3].name == "partition_entries"
    assert ran[-2].size == ran[-3].size


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: [*lines[:-9], "1 x 1", *lines[-8:]], r"line 8994: '1 x 1'"),
        (lambda lines: [*lines[:-1], "1 2 1"], "line 9002: '1 2 1' is above the diagonal"),
        (lambda lines: lines[:-1], "ends after 8999"),
        (lambda lines: [*lines, "1 1 1"], "line 9003: '1 1 1' is one more"),
    ],
)
def test_a_fault_in_a_late_part_is_named(change, message, tmp_path):
    head = ["%%MatrixMarket matrix coordinate real symmetric", "9000 9000 9000"]
    lines = [*head, *(f"{at + 1} {at // 2 + 1} 1.5" for at in range(9000))]
    (tmp_path / "a.mtx").write_text("\n".join(change(lines)))
    with pytest.raises(FormatError, match=message):
        import_file(tmp_path / "a.mtx")


def test_a_split_npz_is_still_checksummed(tmp_path):
    write_stored(tmp_path / "a.npz", MATRIX)
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[data.index(MATRIX.data[12000].tobytes())] ^= 1
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(FormatError, match="CRC"):
        import_file(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.h5", "a.npz"])
def test_the_entries_are_read_and_written_twice(name, tmp_path):
    if not hasattr(getattr(psutil.Process(), "io_counters", tuple)(), "read_chars"):
        pytest.skip("only Linux counts the bytes of all reads")
    matrix = sp.random_array((4000, 4000), density=0.05, format="csc", rng=0)
    write_group(tmp_path / "a.h5", matrix, 4000)
    sp.save_npz(tmp_path / "a.npz", matrix)
    entries, size = (
        open_data(locate(tmp_path / name), "X" if name == "a.h5" else None),
        16 * matrix.nnz,
    )
    before = psutil.Process().io_counters()
    import_to(tmp_path / "out", entries, 32 * MiB, 2**18)
    after = psutil.Process().io_counters()
    assert size < after.write_chars - before.write_chars < 2 * size
    # Counting reads the rows once more, and a piece is fetched in whole slabs.
    assert size < after.read_chars - before.read_chars < 2.5 * size


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("a.mtx", stages.PartitionedEntries),
        ("a.mtx", stages.CollectedEntries),
        ("a.mtx.gz", stages.EntryCounts),
        ("a.mtx.gz", stages.CollectedEntries),
    ],
)
def test_an_interrupted_import_resumes(name, stage, tmp_path, monkeypatch):
    (write_gzipped if name.endswith("gz") else scipy.io.mmwrite)(tmp_path / name, MATRIX)
    made, real = Counter(), stage.compute

    def compute(self, coord, *rest):
        if len(made) == 2 and "stopped" not in made:
            made["stopped"] = 1
            raise KeyboardInterrupt
        made[coord] += 1
        return real(self, coord, *rest)

    monkeypatch.setattr(stage, "compute", compute)
    tensor = oc.open(tmp_path / name)
    with pytest.raises(KeyboardInterrupt):
        oc.save(tensor, tmp_path / "out", memory="1MiB", threads=1)
    if name.endswith("gz"):
        monkeypatch.setattr(MatrixMarket, "batches", None)
    if stage is stages.CollectedEntries:
        monkeypatch.setattr(stages.PartitionedEntries, "compute", None)
    saved = oc.save(tensor, tmp_path / "out", memory="2MiB", threads=1)
    assert len(made) > 3
    assert set(made.values()) == {1}
    assert (saved.compute().to_scipy_sparse() != MATRIX).nnz == 0


def test_a_pass_over_a_gzipped_file_keeps_the_chunks_that_it_has_made(tmp_path, monkeypatch):
    write_gzipped(tmp_path / "a.mtx.gz", MATRIX.tocsc())
    made = []

    def partition(*arguments):
        made.append(arguments[3])
        if len(made) == 4:
            raise KeyboardInterrupt
        return stages.partition_chunk(*arguments)

    monkeypatch.setattr("outcore.graph.importing.run.partition_chunk", partition)
    with pytest.raises(KeyboardInterrupt):
        import_file(tmp_path / "a.mtx.gz", MiB // 2)
    assert (import_file(tmp_path / "a.mtx.gz", MiB // 2)[0] != MATRIX).nnz == 0
    assert made == [0, 1, 2, 3, *range(3, made[-1] + 1)]


@pytest.mark.parametrize("kind", ["mtx", "triplets"])
def test_workers_do_the_import(kind, client, tmp_path, monkeypatch, small_chunks):
    monkeypatch.setattr("outcore.scheduling.planning.lower.loaded_bytes", lambda entries: 2**60)
    for each in (stages.PartitionedEntries, stages.EntryCounts, stages.CollectedEntries):
        monkeypatch.setattr(each, "compute", None)  # The workers have their own classes.
    monkeypatch.setattr("outcore.graph.importing.run._Import._partition_in_order", None)
    if kind == "mtx":
        scipy.io.mmwrite(tmp_path / "a.mtx", MATRIX)
        tensor = oc.open(tmp_path / "a.mtx")
    else:
        paths = [tmp_path / f"{at}.npy" for at in range(3)]
        list(map(np.save, paths, sp.find(MATRIX)))
        tensor = oc.from_triplets(*map(oc.open, paths), shape=MATRIX.shape)
    assert (
        oc.save(tensor, tmp_path / "out", client=client).compute().to_scipy_sparse() != MATRIX
    ).nnz == 0


@pytest.mark.parametrize("count", [0, 1])
def test_a_tall_file_with_hardly_any_entries(count, tmp_path):
    head = f"%%MatrixMarket matrix coordinate real general\n{2**31} 5 {count}\n"
    (tmp_path / "a.mtx").write_text(head + "7 2 1.5\n" * count)
    assert oc.open(tmp_path / "a.mtx")[:9].sum().compute(memory="400MiB") == 1.5 * count
