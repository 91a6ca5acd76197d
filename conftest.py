"""What the examples in docstrings may assume."""

import numpy as np
import pytest

import outcore as oc


@pytest.fixture(autouse=True)
def _example_setting(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(np=np, oc=oc)
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
