"""Scattered rows of a flat file are read alone, straight into their places."""

import os

import numpy as np
import pytest

import outcore as oc
from helpers import random
from outcore.storage.formats import taken_rows


@pytest.mark.parametrize("shape", [(400_000,), (40_000, 10), (20_000, 4, 5)])
@pytest.mark.parametrize("is_cold", [False, True])
def test_only_those_rows_are_read(shape, is_cold, rng, monkeypatch):
    monkeypatch.setattr(taken_rows, "_WAIT_SECONDS", -1 if is_cold else 1)
    np.save("x.npy", array := random(rng, shape))
    rows = np.append(rng.integers(-len(array), len(array), 50), [7, 7])
    taken = oc.open("x.npy")[rows]
    assert oc.plan(taken).bytes_read < array.nbytes / 10
    np.testing.assert_array_equal(taken.compute(), array[rows])
    np.testing.assert_array_equal(taken.T.compute(max_tile=3), array[rows].T)
    np.testing.assert_allclose(oc.save(taken.sum(0), "sum.npy").compute(), array[rows].sum(0))


@pytest.mark.parametrize("change", [np.asfortranarray, lambda x: x.astype(">f8")])
def test_other_layouts_are_right_too(change, rng):
    np.save("x.npy", change(array := random(rng, (40_000, 10))))
    np.testing.assert_array_equal(oc.open("x.npy")[[39_000, 5]].compute(), array[[39_000, 5]])


def test_a_file_that_is_cut_short_is_an_error(rng, on_task):
    np.save("x.npy", random(rng, (40_000, 10)))
    on_task(lambda run, stage, coords: os.truncate("x.npy", 1000) or run())
    with pytest.raises(oc.OutcoreError, match=r"x\.npy.*changed"):
        oc.open("x.npy")[[39_000, 5]].compute()
