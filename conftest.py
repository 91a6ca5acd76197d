"""What the examples in docstrings, and all tests, may assume."""

import numpy as np
import pytest

import outcore as oc


@pytest.fixture(autouse=True, scope="session")
def _numba_counts_as_loaded():
    """A budget covers Numba until it is loaded. So a tiny one must not depend on earlier tests."""
    import numba.np.arraymath  # noqa: F401


@pytest.fixture(autouse=True)
def _example_setting(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(np=np, oc=oc)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
