import numpy as np
import pytest

from outcore.base.pattern import Pattern
from outcore.base.regions import Grid, index


@pytest.mark.parametrize("seed", range(20))
def test_runs_and_boxes_cover_exactly_the_occupied_tiles(seed):
    rng, grid = np.random.default_rng(seed), Grid.regular((23, 31), (3, 4))
    occupied = np.tri(8, dtype=bool) if seed % 2 else rng.random(grid.counts) < 0.4
    pattern, cells = Pattern.filled(grid, occupied), occupied.repeat(3, 0).repeat(4, 1)[:23, :31]
    region = tuple(range(*np.sort(rng.choice(size + 1, 2, replace=False))) for size in grid.shape)
    covered, expected = np.zeros((2, 23, 31), int)
    expected[index(region)] = cells[index(region)]
    for box in pattern.cut_occupied(region):
        covered[index(box)] += 1
    assert (covered == expected).all()
    columns = [column for run in pattern.list_runs(region[0]) for column in run]
    assert columns == np.flatnonzero(cells[index(region[:1])].any(axis=0)).tolist()
