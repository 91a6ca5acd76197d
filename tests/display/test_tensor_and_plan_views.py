from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc
from helpers import drawing
from outcore.graph.core.reader import Reader
from outcore.scheduling.session import Session


def picture(view):
    return ElementTree.fromstring(drawing(view).replace('xmlns="http://www.w3.org/2000/svg"', ""))


def test_a_stored_factor_shows_its_facts_and_its_zero_tiles(tmp_path):
    factor = oc.save(oc.cholesky(np.eye(64)), tmp_path / "<b>.zarr", max_tile=16)
    assert repr(factor) == "<Tensor (64, 64) float64, 32 KiB, from <b>.zarr>"
    html = factor._repr_html_()
    assert "&lt;b&gt;.zarr" in html
    assert "4 × 4, each up to 16 × 16; 37% are zero" in html
    assert picture(factor).find("path[@fill-opacity]").get("d").count("z") == 10
    assert repr(factor.sum()) == "<Tensor () float64, 8 B, lazy sum of <b>.zarr>"


@pytest.mark.parametrize("shape", [(), (0,), (5,), (3, 0), (1, 7), (2, 3, 4)])
def test_any_shape_has_a_view(shape, tmp_path):
    lazy = oc.asarray(np.ones(shape)) + 1
    for tensor in (lazy, oc.save(lazy, tmp_path / "a.zarr", max_tile=2)):
        assert str(shape) in repr(tensor)
        assert ("<img" in tensor._repr_html_()) == bool(shape and tensor.size)


def test_showing_a_tensor_reads_and_plans_nothing(monkeypatch):
    monkeypatch.delattr(Reader, "_evaluate")
    monkeypatch.delattr(Session, "executor")
    matrix = oc.asarray(sp.eye_array(3000, format="csr"))
    assert "3,000 non-zeros" in repr(matrix)
    empty = oc.asarray(sp.csr_array((5, 5)))
    for tensor in (matrix, empty, matrix.T @ matrix, oc.cholesky(matrix), oc.eye(10**9)):
        assert picture(tensor).find("rect") is not None
        assert len(tensor._repr_html_()) < 40_000


def test_a_plan_shows_its_stages_and_totals():
    factor = oc.cholesky(oc.eye(100_000) + 1)
    plan = oc.plan(oc.logdet(factor), memory="2GiB", workers=8)
    for view in (repr(plan), plan._repr_html_()):
        for text in ("8 workers", "cholesky", "of 2 GiB a worker", "TFLOP", "scratch disk"):
            assert text in view
        assert plan.remarks[0] in view
        assert "≤" not in view
    assert len(picture(plan).findall("g")) == len(plan.stages)


def test_bounds_are_labelled():
    matrix = oc.asarray(sp.eye_array(50, format="csr"))
    plan = oc.plan(matrix @ matrix)
    assert "≤ marks a bound" in repr(plan)
    assert "≤ marks a bound" in plan._repr_html_()


def test_a_long_plan_with_long_shapes_fits_a_terminal():
    tensor = oc.asarray(np.ones((2,) * 14))
    for _ in range(200):
        tensor = tensor @ tensor
    plan = oc.plan(tensor)
    lines = repr(plan).splitlines()
    assert max(map(len, lines)) <= 100
    assert len(lines) < 45
    assert int(picture(plan).get("width")) < 940
    assert plan._repr_html_().count("<tr") == len(plan.stages) + 1


def test_a_background_run_shows_how_it_ended():
    run = oc.submit(oc.cholesky(-np.eye(2)))
    with pytest.raises(np.linalg.LinAlgError):
        run.result()
    assert "failed at 0%" in run._repr_html_()
