"""The outcore command."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import dask
import fsspec
import numpy as np
import psutil
import pytest
import scipy.io
import scipy.sparse as sp
import zarr
from commands import outcore

import outcore as oc
from helpers import GOLDEN, dense, positive_definite
from outcore.cli import clusters, failures
from outcore.storage.formats.registry import WRITABLE

MATRIX = positive_definite(np.random.default_rng(0), 40)
FACTOR = np.linalg.cholesky(MATRIX)


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_matrix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", MATRIX)


def read(path, key=None):
    return dense(oc.open(path, key).compute())


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "outcore", "cholesky", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Usage: outcore cholesky" in done.stdout
    assert not re.search(r"\| +(numpy|dask|zarr)\b", done.stderr)
    assert oc.__version__ in outcore("--version").stdout


def test_cholesky():
    result = outcore("cholesky a.npy -o l.zarr --max-tile 16 --threads 1 --report run.json -q")
    assert result.stdout == f"log-determinant: {np.linalg.slogdet(MATRIX)[1]:.10g}\n"
    assert not result.stderr
    np.testing.assert_allclose(read("l.zarr"), FACTOR, atol=1e-12)
    assert "l.zarr" in json.dumps(json.loads(Path("run.json").read_text()))


@pytest.mark.parametrize(
    ("line", "report"),
    [("cholesky gone.npy -o l", "r.json"), ("run gone.pb --output a=a --output b=b", "r-2.json")],
)
def test_a_refused_command_leaves_no_old_report(line, report):
    Path(report).write_text('{"status": "finished"}')
    outcore(f"{line} --report r.json --dry-run", 1)
    assert Path(report).exists()
    outcore(f"{line} --report r.json", 1)
    assert not Path(report).exists() or json.loads(Path(report).read_text())["status"] == "failed"


def test_a_report_may_be_a_url():
    for _ in range(2):
        outcore("cholesky a.npy -o l.zarr --report memory://reports/r.json")
    with fsspec.open("memory://reports/r.json") as file:
        assert json.load(file)["status"] == "finished"
    assert "is a folder" in outcore("cholesky a.npy -o l --report memory://reports", 1).stderr


def test_cholesky_of_a_headerless_batch():
    np.float32([1, 4, 9]).tofile("b.bin")
    result = outcore("cholesky b.bin --dtype float32 --shape 3x1x1 -o l.npy")
    assert "3 matrices: 0 to 2.197224577" in result.stdout
    assert np.load("l.npy").ravel().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "logdet"),
    [("bcsstk13", "38330.04462"), ("1138_bus", "4240.821185"), ("mhd1280b", "-7960.333714")],
)
def test_log_determinants_of_real_matrices(data, name, logdet):
    assert outcore(f"cholesky {data / name}.mtx -o l.zarr").stdout.split()[-1] == logdet


def test_the_bad_pivot_is_named(data):
    assert "pivot 2 " in outcore(f"cholesky {data}/dwt_992.mtx -o l.zarr", 1).stderr
    assert os.listdir() == ["a.npy"]


def test_one_path_twice_is_one_tensor():
    x = sp.random_array((60, 48), density=0.5, rng=0).tocsr()
    sp.save_npz("x.npz", x)
    shutil.copy("x.npz", "copy.npz")
    # The default budget follows the free memory, which moves between the plans.
    flags = "--transpose-a --max-tile 8 --dense --memory 1GiB -o g.npy"
    plans = [
        outcore(f"sparse-matmul x.npz {b} {flags} --dry-run")
        for b in ("./x.npz", "x.npz", "copy.npz")
    ]
    assert plans[0].stdout == plans[1].stdout != plans[2].stdout
    outcore(f"sparse-matmul x.npz x.npz {flags}")
    np.testing.assert_allclose(np.load("g.npy"), dense(x.T @ x))


def test_hints_and_keys():
    np.savez("both.npz", a=[[0.0, 2.0]], b=[[np.nan, 3.0]])
    outcore("sparse-matmul both.npz both.npz --a-key a --b-key b --transpose-b --a-is-sparse -o p")
    assert read("p").tolist() == [[6]]


def test_segment_prod():
    np.save("data.npy", [2, 3, 4])
    np.int32([0, 0, 2]).tofile("ids")
    outcore("segment-prod data.npy ids --ids-dtype int32 --ids-shape 3 --num-segments 4 -o p.zarr")
    assert read("p.zarr").tolist() == [6, 1, 4, 1]


def test_quantized_mul():
    oc.save(oc.quantize([2.0, 3.0], 0, 255), "x.zarr")
    np.save("y.npy", np.uint8([14, 9]))
    printed = outcore("quantized-mul x.zarr y.npy --y-range -10 245 -o z.zarr").stdout
    assert printed == "range: -2.14748365e+09 2.14748365e+09\n"
    assert oc.dequantize(oc.open("z.zarr")).compute().tolist() == [8, -3]
    assert "MIN_FIRST" in outcore("info z.zarr").stdout
    assert outcore("quantized-mul x.zarr y.npy --y-range -10 245 -o z.npy").stdout == printed
    assert np.load("z.npy").tolist() == [8, -3]
    assert (
        "leave out --x-range" in outcore("quantized-mul x.zarr x.zarr --x-range 0 1 -o z", 2).stderr
    )


def test_convert_and_info():
    x = sp.random_array((30, 20), density=0.1, rng=0)
    scipy.io.mmwrite("x.mtx", x)
    outcore("convert x.mtx cells.zarr --format anndata")
    outcore("convert cells.zarr group.zarr --output-key counts")
    assert "pass --dense" in outcore("convert group.zarr x.npy --key counts", 1).stderr
    outcore("convert group.zarr x.npy --key counts --dense")
    np.testing.assert_array_equal(np.load("x.npy"), x.toarray())
    facts = outcore("info group.zarr --key counts").stdout
    assert re.search(r"shape +\(30, 20\)\ndtype +float64\nlayout +sparse\n.*\nentries +60\n", facts)
    assert "at most 60" in outcore("info x.mtx").stdout
    assert "is sound" in outcore("verify group.zarr").stdout


def test_bare_codes_need_a_range():
    np.save("x.npy", np.ones(3, "uint8"))
    assert "--x-range LO HI" in outcore("quantized-mul x.npy x.npy -o z", 2).stderr


def test_only_overwrite_replaces_another_result():
    outcore("convert a.npy l.zarr")
    assert "pass --overwrite" in outcore("cholesky a.npy -o l.zarr", 1).stderr
    outcore("cholesky a.npy -o l.zarr --overwrite")
    np.testing.assert_allclose(read("l.zarr"), FACTOR, atol=1e-12)


def test_a_dry_run_starts_and_writes_nothing(monkeypatch, scratch):
    monkeypatch.delattr(clusters, "local_cluster")
    plan = outcore("cholesky a.npy -o l.zarr --workers 8 --memory 512MiB --dry-run --report r.json")
    assert "8 workers" in plan.stdout
    assert (os.listdir(), os.listdir(scratch)) == (["a.npy"], [])


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("cholesky gone.npy -o l", 1, "gone.npy does not exist"),
        ("cholesky a.npy -o l.h5", 1, "does not write l.h5"),
        ("cholesky a.npy -o l.csv.gz", 1, "does not write l.csv.gz"),
        ("cholesky a.npy -o l --scheduler tcp://127.0.0.1:1", 2, "leave out --workers"),
        ("cholesky a.npy -o l --memory lots", 2, "'lots' is not a size"),
        ("cholesky a.npy -o l --memory 64MiB", 1, "give --memory"),
        ("cholesky a.npy -o l --report gone/r.json", 1, "there is no folder"),
        ("cholesky a.npy -o l --report a.npy", 1, "something other than JSON"),
        ("cholesky a.npy -o l --dtype float32", 2, "both a dtype and a shape"),
        ("cholesky a.npy -o l --dtype float32 --shape 2x2", 2, "has a header"),
        ("cholesky a.npy -o l --shape big", 2, "'big' is not a shape"),
        ("segment-prod a.npy a.npy -o p", 1, "segment_prod"),
        ("quantized-mul a.npy a.npy -o z", 2, "X holds float64; give quint8 codes"),
        ("run g.pb --output y", 2, "NAME=PATH"),
        ("run g.pb --output y=a --output y:0=b", 2, "given twice"),
        ("run g.pb --output y=a --key x=X", 2, "x is not an input"),
    ],
)
def test_bad_input_is_refused_before_a_cluster_starts(monkeypatch, line, status, message):
    monkeypatch.delattr(clusters, "local_cluster")
    result = outcore(f"{line} --workers 2", status)
    assert message in result.stderr
    assert (result.stdout, os.listdir()) == ("", ["a.npy"])


def test_storage_options_reach_urls_and_are_never_shown(monkeypatch):
    assert "hunter2" not in outcore("info a.npy --storage-options secret=hunter2", 2).output
    monkeypatch.setenv(
        "OUTCORE_STORAGE_OPTIONS", json.dumps({"path": os.getcwd(), "target_protocol": "file"})
    )
    result = outcore("info dir://a.npy")
    assert "(40, 40)" in result.stdout
    assert os.getcwd() not in result.output


def test_an_unexpected_error_is_one_message_unless_asked(monkeypatch):
    monkeypatch.setattr(oc, "cholesky", lambda matrix: 1 / 0)
    assert outcore("cholesky a.npy -o l", 1).stderr.startswith("Error: unexpected ZeroDivision")
    with pytest.raises(ZeroDivisionError):
        outcore("--traceback cholesky a.npy -o l")


def test_verify_names_each_bad_chunk_and_the_job_repairs_them():
    job = "cholesky a.npy -o l.zarr --max-tile 16"
    outcore(job)
    os.remove("l.zarr/c/1/0")
    os.truncate("l.zarr/c/2/2", 10)
    assert re.findall(r"c/\d/\d", outcore("verify l.zarr", 1).stdout) == ["c/1/0", "c/2/2"]
    outcore(job)
    assert "6 of 6 chunks" in outcore("verify l.zarr").stdout


def test_verify_refuses_what_outcore_did_not_write():
    zarr.save_array("other.zarr", MATRIX)
    for path in ("other.zarr", "a.npy"):
        assert "that outcore wrote" in outcore(f"verify {path}", 1).stderr
    assert "does not exist" in outcore("verify gone.zarr", 1).stderr


def test_clean_removes_only_unfinished_jobs(scratch):
    def first_tile_only(block):
        if block[0] > 0:
            raise RuntimeError("stop")
        return block

    for path in ("x.zarr", "y.zarr", scratch / "z.zarr"):
        failing = oc.map_blocks(first_tile_only, np.arange(8.0), dtype=float)
        with pytest.raises(RuntimeError):
            oc.save(failing, path, max_tile=4, threads=1)
    assert "unfinished" in outcore("verify x.zarr", 1).stderr
    assert outcore("clean --dry-run").stdout.count("would be removed") == 3
    assert outcore("clean x.zarr").stdout.count("removed") == 1
    assert outcore("clean").stdout.count("removed") == 2
    assert (os.listdir(), os.listdir(scratch)) == (["a.npy"], [])
    assert outcore("clean").stdout == "Nothing to clean\n"
    assert "does not exist" in outcore("clean gone", 1).stderr


def test_run_reads_one_output_for_the_next_and_resumes():
    graph, weights = GOLDEN / "graphs/ridge_solve.pbtxt", "triangular_solve_1/MatrixTriangularSolve"
    line = (
        f"run {graph} --input y:0={graph.with_suffix('.npz')} --key y=y --report r.json "
        f"--output truediv=errors.npy --output {weights}=w.zarr"
    )
    assert outcore(f"{line} --dry-run").stdout.count("Plan for") == 2
    outcore(line)
    assert "cholesky" in Path("r-2.json").read_text()
    assert "cholesky" not in Path("r-1.json").read_text()
    written = os.stat("w.zarr/c/0/0").st_mtime_ns
    os.remove("errors.npy")
    outcore(line)
    assert os.stat("w.zarr/c/0/0").st_mtime_ns == written
    with np.load(graph.with_suffix(".npz")) as expected:
        np.testing.assert_allclose(read("w.zarr"), expected["out0"], atol=1e-12)
        np.testing.assert_allclose(read("errors.npy"), expected["out1"], atol=1e-12)
    assert "another output" in outcore(f"{line} --output Cholesky=w.zarr", 2).stderr


def test_a_running_cluster(client):
    result = outcore(
        f"cholesky a.npy -o l.zarr --max-tile 16 --scheduler {client.scheduler.address}"
    )
    assert re.search(r"Dashboard: http://127.0.0.1:\d+/outcore", result.stderr)
    np.testing.assert_allclose(read("l.zarr"), FACTOR, atol=1e-12)
    assert len(client.nthreads()) == 2


def test_a_scheduler_that_does_not_answer():
    with socket.socket() as taken, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        taken.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        result = outcore(f"cholesky a.npy -o l.zarr --scheduler {address}", 1)
    assert f"no scheduler answers at {address}" in result.stderr


def test_a_malformed_address_is_one_line():
    line = "cholesky a.npy -o l.zarr --scheduler foo://127.0.0.1"
    command = [sys.executable, "-m", "outcore", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert re.fullmatch(r"Error: .*tcp://HOST:8786\n", done.stderr)


@pytest.mark.parametrize(
    ("stop", "flags"), [(signal.SIGTERM, ""), (signal.SIGINT, "--workers 2 --memory 512MiB")]
)
def test_a_signal_leaves_a_job_that_resumes(stop, flags, scratch):
    matrix = positive_definite(np.random.default_rng(0), 320)
    np.save("a.npy", matrix)
    line = "cholesky a.npy -o l.zarr --max-tile 16 --quiet"
    with subprocess.Popen(
        [sys.executable, "-m", "outcore", *line.split(), *flags.split()],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=os.environ | {"TMPDIR": str(scratch)},
    ) as process:
        while process.poll() is None and not list(Path().glob("*-job/tiles-*/*/c/1/0")):
            time.sleep(0.01)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, stop)  # as a terminal does, to the workers too
        error = process.communicate()[1]
    assert process.returncode == 128 + stop
    assert re.fullmatch(rf"Error: stopped by {stop.name}\. Run the same .*outcore clean.*\n", error)
    assert not psutil.wait_procs(children, 10)[1]
    assert not os.listdir(scratch)
    outcore(line)
    np.testing.assert_allclose(read("l.zarr"), np.linalg.cholesky(matrix), atol=1e-12)


def test_demo(scratch):
    printed = outcore("demo --size 1500").stdout
    assert re.search(r"Dashboard: http://127.0.0.1:\d+/outcore", printed)
    peaks = re.search(r"Peak RSS: +(\S+) MiB and (\S+) MiB", printed).groups()
    assert all(50 < float(peak) < 512 for peak in peaks)
    assert float(re.search(r"Residual: +(\S+)", printed)[1]) < 1e-14
    assert (os.listdir(), os.listdir(scratch)) == (["a.npy"], [])


def test_the_demo_fails_on_a_wrong_factor(monkeypatch, client):
    monkeypatch.setattr(clusters, "local_cluster", lambda *_: nullcontext(client))
    monkeypatch.setattr(oc, "cholesky", oc.tril)
    assert "the factor is wrong" in outcore("demo --size 50", 1).stderr


@pytest.mark.filterwarnings("default::outcore.OutcoreWarning")
def test_a_warning_is_one_plain_line():
    np.save("uneven.npy", MATRIX + np.triu(MATRIX, 1))
    (line,) = outcore("cholesky uneven.npy -o l.zarr -q").stderr.splitlines()
    assert re.fullmatch(r"Warning: cholesky: .*triangle.*", line)


def test_a_warning_from_workers_is_one_line_with_the_shells_remedy():
    code = """
import outcore as oc
from outcore.base.warning import warn
from outcore.cli import main

def noisy(block):
    warn("it is sparse; call .todense()")
    return block

oc.cholesky = lambda matrix: oc.tril(oc.map_blocks(noisy, matrix, dtype=float))
main("cholesky a.npy -o l.zarr --workers 1 --memory 512MiB --max-tile 16 -q".split())
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stderr == "Warning: it is sparse; pass --dense\n"


def test_the_format_flag_offers_what_the_registry_writes():
    assert f"[{'|'.join(WRITABLE)}]" in outcore("convert --help").stdout
    assert "'xlsx' is not one of 'zarr'" in outcore("convert a.npy b --format xlsx", 2).stderr


def test_each_remedy_that_is_translated_is_one_that_the_library_gives():
    files = set(Path(oc.__file__).parent.rglob("*.py")) - {Path(failures.__file__)}
    source = "".join(file.read_text() for file in files)
    assert [phrase for phrase in failures._REMEDIES if phrase not in source] == []
