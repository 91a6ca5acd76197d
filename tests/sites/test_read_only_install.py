"""A container's install: nothing in it can be written, and there is no home."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
from programs import need

import outcore as oc
from helpers import ROOT, dense


@pytest.mark.integration
@pytest.mark.parametrize("flags", [[], ["--workers", "1"]])
def test_compiled_kernels_run(flags, tmp_path):
    need("unshare", root=True)
    sp.save_npz(tmp_path / "a.npz", a := sp.random_array((90, 90), density=0.02, rng=0).tocsr())
    freeze = "".join(f"mount --bind -o ro {each} {each} && " for each in (sys.prefix, ROOT))
    prefix = ["unshare", "--mount", "sh", "-c", f'{freeze}! touch {ROOT}/x && exec "$@"', "sh"]
    command = [sys.executable, "-m", "outcore", "sparse-matmul", "a.npz", "a.npz", "-o", "b.zarr"]
    environment = {"PATH": "/usr/bin:/bin", "HOME": f"{ROOT}/absent", "TMPDIR": str(tmp_path)}
    subprocess.run([*prefix, *command, *flags], cwd=tmp_path, env=environment, check=True)
    np.testing.assert_allclose(dense(oc.open(tmp_path / "b.zarr").compute()), (a @ a).toarray())
