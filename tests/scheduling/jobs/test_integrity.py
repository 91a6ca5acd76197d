"""Damage is an error that names the chunk, and the job repairs what `verify` finds."""

import json
import shutil

import numpy as np
import pytest
import scipy.sparse as sp
import zarr
from faults import chunks, contents, flip_bit, job_folder, matrix, watched_save, writings

import outcore as oc
from helpers import dense
from outcore.scheduling.jobs.upkeep import verify
from outcore.storage.files.locate import locate
from outcore.storage.tiles import metadata

TENSORS = {
    "dense": lambda: oc.cholesky(matrix()),
    "sparse": lambda: oc.asarray(sp.random_array((48, 48), density=0.3, rng=0)) * 2,
}
DAMAGE = {
    "deleted": lambda path, other: path.unlink(),
    "emptied": lambda path, other: path.write_bytes(b""),
    "truncated": lambda path, other: path.write_bytes(path.read_bytes()[:-1]),
    "flipped": lambda path, other: flip_bit(path),
    "index flipped": lambda path, other: flip_bit(path, -9),
    "swapped": lambda path, other: shutil.copy2(other, path),
}


def faults_in(path):
    return verify(metadata.open_store(locate(path)), locate(path))


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("kind", TENSORS)
def test_a_damaged_chunk_is_named_and_only_it_is_repaired(kind, damage, out):
    oc.save(TENSORS[kind](), out, max_tile=16)
    assert faults_in(out) == {}
    sound, before, (other, path, *_) = contents(out), writings(out), chunks(out)
    DAMAGE[damage](path, other)
    name = f"chunk {path.relative_to(out).as_posix()} "
    with pytest.raises(oc.IntegrityError, match=name):
        oc.open(out).compute()
    (fault,) = faults_in(out).values()
    assert name in fault
    assert watched_save(TENSORS[kind](), out).tiles_computed == 1
    assert contents(out) == sound
    assert len(before - writings(out)) == 1
    assert not job_folder(out).exists()


def test_a_missing_chunk_is_repaired_without_verify_and_on_a_cluster(out, client):
    tensor = oc.cholesky(matrix()) @ matrix()
    oc.save(tensor, out, max_tile=16, key="x")
    sound = contents(out)
    chunks(out)[-1].unlink()
    oc.save(tensor, out, key="x", client=client)
    assert contents(out) == sound


def test_any_tile_is_repaired_whichever_intermediates_it_needs(out):
    tensor = oc.cholesky(oc.asarray(np.eye(200) + 1))
    oc.save(tensor, out, max_tile=64, threads=2)
    sound = contents(out)
    for path in chunks(out):
        path.unlink()
        oc.save(tensor, out)
        assert contents(out) == sound


def test_what_verify_found_outlasts_a_refused_call(out):
    oc.save(TENSORS["dense"](), out, max_tile=16)
    flip_bit(chunks(out)[0])
    assert len(faults_in(out)) == 1
    with pytest.raises(oc.OutputExistsError):
        oc.save(matrix(), out)
    assert watched_save(TENSORS["dense"](), out).tiles_computed == 1


def test_a_chunk_from_another_job_is_caught(out):
    oc.save(matrix(), out)
    oc.save(-matrix(), other := out.with_name("other.zarr"))
    shutil.copy(chunks(other)[0], chunks(out)[0])
    with pytest.raises(oc.IntegrityError, match="not the tile that outcore wrote"):
        oc.open(out).compute()


@pytest.mark.parametrize("values", [np.array(1.5), np.arange(3, dtype="int8"), sp.eye_array(2)])
def test_no_flipped_bit_in_a_chunk_goes_unnoticed(values, out):
    oc.save(values, out)
    (path,), store = chunks(out), metadata.open_store(locate(out))
    for position in range(path.stat().st_size):
        flip_bit(path, position)
        assert not store.is_sound(next(store.layout.tiles())), position
        flip_bit(path, position)


def test_true_zero_tiles_read(out):
    values = matrix()
    values[:16] = 0
    stored = oc.save(oc.tril(values), out, max_tile=16)
    np.testing.assert_array_equal(stored.compute(), np.tril(values))
    empty = oc.save(sp.csr_array((40, 40)), out.with_name("empty.zarr"), max_tile=16)
    assert not dense(empty.compute()).any()
    assert faults_in(out) == faults_in(out.with_name("empty.zarr")) == {}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text.replace("48", "49", 1),
        lambda text: text.replace('"dtype": "float64"', '"dtype": "float32"'),
    ],
    ids=["empty", "zarr's shape", "outcore's dtype"],
)
def test_damaged_metadata_is_an_error(damage, out):
    oc.save(matrix(), out, max_tile=16)
    (out / "zarr.json").write_text(damage((out / "zarr.json").read_text()))
    with pytest.raises(oc.IntegrityError, match=r"zarr\.json"):
        oc.open(out)
    with pytest.raises(oc.OutputExistsError, match=r"zarr\.json.*overwrite=True"):
        oc.save(matrix(), out)
    np.testing.assert_array_equal(oc.save(matrix(), out, overwrite=True).compute(), matrix())


def test_a_copy_in_other_chunks_opens_as_plain_zarr(out):
    oc.save(matrix(), out, max_tile=16)
    attributes, copy = dict(zarr.open_array(out, mode="r").attrs), out.with_name("copy.zarr")
    zarr.create_array(copy, data=matrix(), chunks=(10, 10), attributes=attributes)
    np.testing.assert_array_equal(oc.open(copy).compute(), matrix())


def test_a_newer_format_asks_for_an_upgrade(out):
    oc.save(matrix(), out)
    document = json.loads((out / "zarr.json").read_text())
    document["attributes"]["outcore"]["format"] = 99
    (out / "zarr.json").write_text(json.dumps(document))
    with pytest.raises(oc.OutcoreError, match="upgrade outcore"):
        oc.open(out)
