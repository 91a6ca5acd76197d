"""What several test modules share."""

import re
from base64 import b64decode
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from distributed import LocalCluster

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT.parent / "shared" / "data"
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
GOLDEN = ROOT / "tests" / "golden"


def local_cluster(workers, threads=1, **options):
    """Worker processes that listen on loopback alone."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=threads,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        **options,
    )


def random(rng, shape, dtype="float64"):
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values, dtype)


def positive_definite(rng, size, dtype="float64", batch=()):
    half = random(rng, (*batch, size, min(size, 64)), dtype)
    return (half @ half.conj().mT / 64 + np.eye(size)).astype(dtype)


def dense(value):
    return np.asarray(value.todense()) if hasattr(value, "todense") else np.asarray(value)


def drawing(view):
    """The SVG of the picture in a notebook's view."""
    return b64decode(re.search(r'base64,(.*?)"', view._repr_html_())[1]).decode()


def figures(text):
    """The numbers that an example printed, by their labels."""
    pairs = (line.split(": ") for line in text.splitlines())
    return {label: [float(each) for each in numbers.split()] for label, numbers in pairs}


def keep_quick(values, quick):
    """Parameters for a test, of which all but those in `quick` wait for `make integration`."""
    slow = pytest.mark.integration
    return [pytest.param(each, marks=() if each in quick else slow) for each in values]
