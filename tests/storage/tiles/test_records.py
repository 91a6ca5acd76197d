"""Records: stored whole or not at all, read in parts, and seen as a tensor."""

import numpy as np
import pytest

import outcore as oc
from outcore.graph.core.node import node
from outcore.graph.core.records import Field, RecordStage
from outcore.storage.files.locate import locate
from outcore.storage.tiles.memory import HeldTiles
from outcore.storage.tiles.packed import RecordStore

LENGTHS = [5, 0, 70_001, 300]


@node
class Counting(RecordStage):
    name = "counting"

    def __post_init__(self):
        self.set_fields({"odd": "int8", "values": "float64"}, [(3, n + 2) for n in LENGTHS])

    def working_bytes(self):
        return 0

    def compute(self, coord, reader, out):
        return {"odd": np.int8([coord[0]]), "values": np.arange(LENGTHS[coord[0]]) + 0.5}


def fill(place):
    place.prepare()
    for coord in place.layout.tiles():
        place.write(coord, Counting().compute(coord, None, None))
    return place


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_field_is_read_whole_or_in_part(is_stored, tmp_path):
    layout = Counting().layout
    place = fill(RecordStore(locate(tmp_path), layout, "job") if is_stored else HeldTiles(layout))
    assert [len(record["values"]) for record in place.read((range(4),))] == LENGTHS
    assert place.read_field(3, "odd").tolist() == [3]
    part = place.read_field(2, "values", range(999, 60_000))
    np.testing.assert_array_equal(part, np.arange(999, 60_000) + 0.5)


def test_a_damaged_record_and_one_past_its_bound_are_refused(tmp_path):
    store = fill(RecordStore(locate(tmp_path), Counting().layout, "job"))
    with open(tmp_path / "c/2/0", "r+b") as file:
        file.seek(300_000)
        file.write(b"wrong")
    with pytest.raises(oc.IntegrityError, match="checksum"):
        store.read_field(2, "values")
    with pytest.raises(AssertionError, match="exceeds"):
        store.write((0,), {"odd": np.zeros(4), "values": np.zeros(1)})


@pytest.mark.parametrize("max_tile", [None, 9000])
def test_a_field_is_a_tensor(max_tile):
    expected = np.concatenate([np.pad(np.arange(n) + 0.5, (0, 2)) for n in LENGTHS])
    values = oc.Tensor(Field(Counting(), "values"))
    np.testing.assert_array_equal(values.compute(max_tile=max_tile), expected)
