"""A task that reads a tile without waiting for it fails, in production and in every test."""

import numpy as np
import pytest

import outcore as oc
from outcore.base.regions import Grid, whole
from outcore.graph.core.node import Node, Read, Stage, node
from outcore.storage.tiles.layout import Layout
from outcore.storage.tiles.memory import HeldTiles, SharedArray
from strict_runs import shuffle_tasks


@node
class Careless(Stage):
    """Declares a read of its operand's first row, but adds up all the rows."""

    operand: Node
    name = "careless"

    def __post_init__(self):
        self.set_layout(Layout(Grid.regular(self.operand.shape[1:], [99]), self.operand.dtype))

    def reads(self, coord):
        return [Read(self.operand, (range(1), range(self.size)))]

    def working_bytes(self):
        return 2**16

    def compute(self, coord, reader, out):
        return reader.read(self.operand, whole(self.operand.shape)).sum(0, out=out)


@pytest.mark.parametrize("kind", [SharedArray, HeldTiles])
def test_a_tile_in_memory_cannot_be_read_before_it_is_committed(kind):
    place = kind(Layout(Grid.regular((4,), (2,)), np.dtype(float)))
    place.prepare()
    place.write((0,), np.ones(2))
    place.buffer((1,))[...] = 5
    assert place.read((range(2),)).tolist() == [1, 1]
    with pytest.raises(oc.IntegrityError, match=r"tile \(1,\).*not committed"):
        place.read((range(1, 3),))


@pytest.mark.parametrize("seed", range(4))
def test_the_tests_notice_a_missing_edge_even_if_the_tile_is_there(seed):
    factor = oc.cholesky(oc.eye(8) + 1)
    with shuffle_tasks(seed), pytest.raises(AssertionError, match="does not wait for it"):
        oc.compute(factor, oc.Tensor(Careless(factor._node)), max_tile=4, threads=1)
