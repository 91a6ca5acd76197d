"""Records: stored whole or not at all, read in parts, and probed."""

import numpy as np
import pytest

import outcore as oc
from outcore.graph.core.leaves import constant
from outcore.graph.core.node import Node, node
from outcore.graph.core.records import RecordStage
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


def test_the_planner_can_probe_records():
    @node
    class Lengths(Node):
        shape, dtype, name = (4,), np.dtype(int), "lengths"

        def lower(self, planner):
            records = planner.probe(Counting())
            return constant([len(each["values"]) for each in records]).lower(planner)

    assert oc.Tensor(Lengths()).compute().tolist() == LENGTHS
