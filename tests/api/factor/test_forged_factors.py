"""A store whose checksums are right may hold nonsense, which compiled code must not follow."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.spatial.distance import cdist

import outcore as oc
from outcore.storage.files.locate import locate
from outcore.storage.tiles import metadata
from outcore.storage.tiles.store import TileStore
from sparse_matrices import grid_laplacian

POINTS = np.sort(np.random.default_rng(0).random((144, 1)), axis=0)
KERNEL = np.exp(-cdist(POINTS, POINTS)) + np.eye(144)
USES = {
    "solve": lambda f: f.solve(np.ones(144)),
    "sample": lambda f: f.sample(np.ones((144, 2)), precision=True),
    "lower": lambda f: f.lower,
    "inverse": lambda f: f.inverse_diagonal(),
}


class Forger:
    """Rewrites one tile of a store at a time, with the checksums that outcore would give it."""

    def __init__(self, path):
        self.path, self.store = path, metadata.open_store(locate(path))
        self._undo = lambda: None

    def write(self, coord, vectors):
        self._undo()
        file = self.path / self.store.name(coord)
        sound = file.read_bytes()
        self._undo = lambda: file.write_bytes(sound)
        self.store._vectors = lambda *_: vectors
        file.unlink()
        TileStore.write(self.store, coord, None)
        return oc.open(self.path)

    def read(self, position):
        self._undo()
        return metadata.open_store(locate(self.path)).read((range(position, position + 1),))[0]

    def change(self, position, field, change):
        record = self.read(position)
        record[field] = change(record[field].copy())
        lengths = np.array([len(vector) for vector in record.values()])
        return self.write((position,), [lengths, *record.values()])


def put(at, value):
    def change(vector):
        vector[at] = value
        return vector

    return change


@pytest.fixture
def sparse(tmp_path):
    oc.save(oc.cho_factor(grid_laplacian(12, 12)), tmp_path / "f.zarr", max_tile=16)
    return Forger(tmp_path / "f.zarr")


@pytest.mark.parametrize("use", USES)
def test_an_index_out_of_range(sparse, use):
    for at, value in (-1, 10**9), (-1, -7), (0, 10**9), (1, 10**6), (2, 10**6), (4, 10**8):
        with pytest.raises(oc.IntegrityError, match=r"f\.zarr: .*out of range.*overwrite=True"):
            USES[use](sparse.change(1, "index", put(at, value))).compute()


def test_the_other_fields_of_a_sparse_factor(sparse):
    for field, change in [
        ("users", put(0, 144)),
        ("users", lambda users: put(0, users[1])(users)),
        ("front", put(-1, 144)),
        ("front", lambda front: front[:-1]),
        ("values", lambda values: values[:-1]),
        ("values", lambda values: np.append(values, 1)),
        ("index", lambda index: index[:-1]),
        ("blocking", lambda table: table[:5]),
    ]:
        with pytest.raises(oc.IntegrityError):
            USES["solve"](sparse.change(0, field, change)).compute()
    with pytest.raises(oc.IntegrityError):
        sparse.change(0, "logdet", lambda term: term[:0]).logdet().compute()
    repaired = oc.save(oc.cho_factor(grid_laplacian(12, 12)), sparse.path, overwrite=True)
    assert float(repaired.error()) < 1e-15


@pytest.mark.parametrize("count", [25, pytest.param(600, marks=pytest.mark.integration)])
def test_no_changed_number_crashes_a_sparse_factor(sparse, count):
    rng, refusals = np.random.default_rng(0), 0
    for _ in range(count):
        field = rng.choice(["index", "index", "blocking", "front"])
        position = 0 if field != "index" else int(rng.integers(sparse.store.shape[0]))
        vector = sparse.read(position)[field]
        at, step = rng.integers(len(vector)), rng.choice([-1, 1, 3, -(2**20), 2**30])
        factor = sparse.change(position, field, put(at, vector[at] + step))
        for use in USES.values():
            try:
                use(factor).compute()
            except oc.IntegrityError:
                refusals += 1
    assert refusals > 2 * count


@pytest.mark.parametrize("use", USES)
def test_the_records_of_a_low_rank_factor(tmp_path, use):
    oc.save(oc.cho_factor(KERNEL, tolerance=1e-8), tmp_path / "f.zarr", max_tile=72)
    forger = Forger(tmp_path / "f.zarr")
    for position, field, change in [
        (0, "users", put(3, -1)),
        (2, "users", put(3, 0)),
        (0, "dense", lambda dense: dense[:-18]),
        (1, "thin", lambda thin: thin[:-1]),
    ]:
        with pytest.raises(oc.IntegrityError, match=r"f\.zarr"):
            USES[use](forger.change(position, field, change)).compute()


@pytest.mark.parametrize(
    ("vector", "at", "value"),
    [(0, 0, -1), (0, 4, 10**6), (0, 4, -3), (0, -1, 10**6), (0, -1, -1), (1, 4, 9), (1, 4, -1)],
)
def test_the_tiles_of_a_sparse_tensor(tmp_path, vector, at, value):
    a = sp.eye_array(9, format="csr")
    oc.save(a, tmp_path / "a.zarr")
    vectors = [a.indptr, a.indices, a.data]
    vectors[vector][at] = value
    forged = Forger(tmp_path / "a.zarr").write((0, 0), vectors)
    for use in forged @ np.ones(9), forged[:7].sum(0):
        with pytest.raises(oc.IntegrityError, match=r"a\.zarr: c/0/0/0 .* out of range"):
            use.compute()
