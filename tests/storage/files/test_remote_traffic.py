"""What ops fetch of a remote file, beside what they read of the same file on a disk."""

import io

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import outcore as oc
from outcore.storage.files.locate import locate

VALUES = np.random.default_rng(0).random((1500, 1500))
OPS = {
    "product": lambda x: x @ np.ones(1500),
    "transposed product": lambda x: x.T @ np.ones(1500),
    "max": lambda x: x.T.max(),
    "sum": lambda x: x.sum(),
    "row sums": lambda x: x.sum(1),
    "column sums": lambda x: x.sum(0),
    "asymmetry": lambda x: abs(x - x.T).max(),
}


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("name", OPS)
def test_a_pass_fetches_little_more_than_it_uses(name, order, monkeypatch):
    np.save(file := io.BytesIO(), VALUES.copy(order))
    (folder := locate("memory://traffic")).put("a.npy", [file.getvalue()])
    tensor, sizes, fetch = (
        OPS[name](oc.open("memory://traffic/a.npy")),
        [],
        MemoryFileSystem.cat_file,
    )

    def count(*arguments, **options):
        sizes.append(len(data := fetch(*arguments, **options)))
        return data

    monkeypatch.setattr(MemoryFileSystem, "cat_file", count)
    options = {"memory": "16MiB", "threads": 1}
    np.testing.assert_allclose(tensor.compute(**options), OPS[name](VALUES))
    plan = oc.plan(tensor, **options)
    folder.remove()
    assert sum(sizes) <= 1.5 * VALUES.nbytes * (2 if name == "asymmetry" else 1)
    assert len(sizes) / 2 <= plan.requests <= 2 * len(sizes)
