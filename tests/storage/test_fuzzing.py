"""A damaged file gives a quick `OutcoreError` or opens. If it has checksums, it reads rightly.

For a long run under a memory cap: python tests/storage/test_fuzzing.py CPU_SECONDS [FIRST_SEED]
"""

import gzip
import io
import itertools
import json
import math
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import outcore as oc
from outcore.base.regions import whole
from outcore.graphdef.reading import read_nodes
from outcore.scheduling.disks import name_io_errors
from outcore.storage.files.locate import locate
from outcore.storage.formats.registry import open_data
from outcore.storage.source import Entries
from outcore.storage.triplets.loading import load_entries, loaded_bytes

TESTS = Path(__file__).parents[1]
FILES, GRAPHS = TESTS / "scheduling/jobs/released", TESTS / "golden/graphs"
CHECKED = ["dense-result.zarr", "sparse-result.zarr"]
SAMPLES = [
    *("a.npy", "a.mtx", "dense.mtx.gz", "v2.zarr", "v3.zarr", "v3.zarr.zip", "csr.zarr"),
    *("plain.npz", "deflated.npz", "csr.npz", "coo.npz", "dia.npz", *CHECKED),
    *("graph.pb", "graph.pbtxt"),
]
NUMBERS = [0, 1, -1, 2, 7, 255, 2**31, 2**36, 2**62, 2**63, 2**70]
WORDS = [*map(str, NUMBERS), "1.5", "nan", "True", "None", "()", "[]", "''", "O", "V0", "U9", "f2"]
ODD_JSON = [*NUMBERS, 1.5, None, True, "", "x", [], [1], [[0]], [0, 0], {}, {"name": "x"}]
MOST_READ = 2**24


def mutate_bytes(data, rng):
    at, words = rng.randrange(len(data) + 1), list(re.finditer(rb"\w+", data[:20_000]))
    match rng.randrange(6):
        case 0:
            return data[:at] + data[at + rng.choice([1, 8, len(data)]) :]
        case 1:
            return data[:at] + rng.choice([b"\xff" * 4, bytes(4), b"\xff" * 8]) + data[at + 4 :]
        case 2 | 3 if words:
            word = rng.choice(words)
            new = rng.choice([rng.choice(WORDS).encode(), rng.choice(words)[0]])
            # Taking the difference out of a .npy header's padding keeps its length right.
            rest = data[word.end() :].replace(b" " * 30, b" " * (30 + len(word[0]) - len(new)), 1)
            return data[: word.start()] + new + rest
    return data[:at] + rng.randbytes(1) + data[at + 1 :]


def mutate_json(value, rng):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(ODD_JSON)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = mutate_json(value[key], rng)
    if rng.random() < 0.1:
        del value[key]
    return value


def mutate(name, data, rng):
    """Damage a file, often inside its compression, so that the damage passes its checksum."""
    if rng.random() < 0.3:
        return mutate_bytes(data, rng)
    if name.endswith((".json", ".zarray", ".zattrs")):
        return json.dumps(mutate_json(json.loads(data), rng)).encode()
    if name.endswith(".gz"):
        return gzip.compress(mutate_bytes(gzip.decompress(data), rng))
    if not name.endswith((".npz", ".zip")):
        return mutate_bytes(data, rng)
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        victim = rng.choice(old.infolist())
        for member in old.infolist():
            held = old.read(member)
            new.writestr(member, mutate(member.filename, held, rng) if member is victim else held)
    return out.getvalue()


def read(path):
    with name_io_errors():
        data = open_data(locate(path))
        data.fingerprint()
        if isinstance(data, Entries):
            return load_entries(data) if loaded_bytes(data) < MOST_READ else None
        # The planner refuses chunks that are larger than the budget.
        is_small = data.overhead < MOST_READ and 0 < math.prod(data.shape) < 1000
        block = data.read(whole(data.shape)) if is_small else None
    return block.toarray() if sp.issparse(block) else block


def import_graph(path, case):
    with np.load(GRAPHS / case["arrays"]) as arrays:
        inputs = {name: arrays[each["key"]] for name, each in case["inputs"].items()}
    oc.import_graphdef(path, inputs, [each["tensor"] for each in case["outputs"]])


def try_one(sample, seed, folder):
    rng, path, original = random.Random(f"{sample} {seed}"), folder / sample, FILES / sample
    if is_graph := sample.startswith("graph"):
        case = rng.choice(json.loads((GRAPHS / "graphs.json").read_text()))
        original = GRAPHS / case["graph"]
    if original.is_dir():
        shutil.copytree(original, path, dirs_exist_ok=True)
        victim = rng.choice(sorted(each for each in path.rglob("*") if each.is_file()))
    elif sample == "graph.pbtxt":
        nodes = read_nodes(locate(original))[0].values()
        (victim := path).write_text("".join(f"node {{ {node} }}\n" for node in nodes))
    else:
        victim = shutil.copyfile(original, path)
    victim.write_bytes(mutate(victim.name, victim.read_bytes(), rng))
    try:
        found = import_graph(path, case) if is_graph else read(path)
    except oc.OutcoreError:
        return "refused"
    # Without its record, a store is an ordinary Zarr array, and its metadata has no checksum.
    if sample in CHECKED and (victim.name != "zarr.json" or b'"checksum"' in victim.read_bytes()):
        np.testing.assert_array_equal(found, read(original))
    return "opened"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sample", SAMPLES)
def test_damaged_files(sample, tmp_path):
    seeds = [*range(25), 214, 216]  # The last ones once found faults.
    assert "refused" in {try_one(sample, seed, tmp_path) for seed in seeds}


def fuzz(seconds, first_seed=0):
    """Try cases for `seconds` of CPU time, and print one example of each kind of failure."""

    def give_up(*_):
        raise KeyboardInterrupt("the case took over 3 seconds")

    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))
    signal.signal(signal.SIGPROF, give_up)
    kinds, seeds = set(), itertools.count(first_seed)
    with tempfile.TemporaryDirectory() as folder:
        while time.process_time() < seconds:
            for sample, seed in zip(SAMPLES, itertools.repeat(next(seeds))):
                signal.setitimer(signal.ITIMER_PROF, 3)
                try:
                    try_one(sample, seed, Path(folder))
                except (Exception, KeyboardInterrupt) as error:
                    frames = traceback.extract_tb(error.__traceback__)
                    last = [each for each in frames if "outcore" in each.filename] or frames
                    if (kind := (type(error), last[-1].filename, last[-1].lineno)) not in kinds:
                        kinds.add(kind)
                        print(sample, seed, repr(error)[:200], *kind[1:], flush=True)
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(f"{(next(seeds) - first_seed) * len(SAMPLES)} cases, {len(kinds)} kinds of failure")
    return bool(kinds)


if __name__ == "__main__":
    sys.exit(fuzz(*map(int, sys.argv[1:])))
