import re

import pytest

from helpers import ROOT, keep_quick

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def has_plot(notebook):
    return any("image/png" in output.get("data", {}) for output in outputs(notebook))


def execute(notebook, folder):
    resources = {"metadata": {"path": folder}}
    return nbclient.NotebookClient(notebook, timeout=120, resources=resources).execute()


@pytest.mark.parametrize("path", keep_quick(NOTEBOOKS, NOTEBOOKS[:1]), ids=lambda path: path.stem)
def test_a_notebook_runs_and_leaves_no_files(path, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("OUTCORE_NOTEBOOKS_SMALL", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    assert has_plot(execute(nbformat.read(path, 4), tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_committed_with_small_clean_outputs(path):
    notebook = nbformat.read(path, 4)
    assert has_plot(notebook)
    assert path.stat().st_size < 250_000
    assert not re.search(r"/(tmp|home|Users)/|site-packages", path.read_text())
    assert not [o for o in outputs(notebook) if "traceback" in o or o.get("name") == "stderr"]


@pytest.mark.integration
def test_the_tours_save_cell_can_run_twice(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTCORE_NOTEBOOKS_SMALL", "1")
    notebook = nbformat.read(NOTEBOOKS[0], 4)
    at = next(at for at, cell in enumerate(notebook.cells) if "= oc.save(" in cell.source)
    notebook.cells[at + 1 :] = [nbformat.v4.new_code_cell(notebook.cells[at].source)]
    first, again = (cell.outputs[-1].data for cell in execute(notebook, tmp_path).cells[-2:])
    assert first == again


def test_progress_is_one_display_that_ends_finished(tmp_path):
    cell = nbformat.v4.new_code_cell("import outcore as oc\noc.eye(2).compute(progress=True);")
    (output,) = outputs(execute(nbformat.v4.new_notebook(cells=[cell]), tmp_path))
    assert "finished in" in output.data["text/html"]


INTERRUPTED = """
import os, signal, time
import distributed, numpy as np, outcore as oc

loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
client = distributed.Client(n_workers=1, threads_per_worker=2, **loopback)
workers = client.run(os.getpid)

def interrupting(block):
    if block[0] == 6 and not os.path.exists("once"):
        os.mkdir("once")
        os.killpg(os.getpgrp(), signal.SIGINT)  # as Jupyter does; the kernel leads its own group
        time.sleep(1)
    return block
interrupting.__dask_tokenize__ = lambda: 0

assert os.getpgrp() == os.getpid()
tensor = oc.map_blocks(interrupting, np.arange(8.0), dtype="float64")
try:
    oc.save(tensor, "a.zarr", max_tile=1)
except KeyboardInterrupt:
    print(oc.save(tensor, "a.zarr", patience=10).compute().sum(), client.run(os.getpid) == workers)
client.close()
"""


@pytest.mark.integration
def test_an_interrupted_cell_leaves_a_job_to_resume_and_its_cluster(tmp_path):
    cell = nbformat.v4.new_code_cell(INTERRUPTED)
    found = outputs(execute(nbformat.v4.new_notebook(cells=[cell]), tmp_path))
    assert "".join(each.text for each in found if each.get("name") == "stdout") == "28.0 True\n"
