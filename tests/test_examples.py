"""The scripts in examples/, run as programs."""

import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.spatial

import outcore as oc
from helpers import ROOT, figures

EXAMPLES = ROOT / "examples"


def scipy_process(years, y, trend, length, season, noise):
    """The log likelihood, and the means and variances for each of the next five years."""

    def kernel(s):
        gaps = s[:, None] - years
        smooth, yearly = np.exp(-0.5 * (gaps / length) ** 2), np.exp(np.cos(2 * np.pi * gaps) - 1)
        return trend**2 * smooth + season**2 * yearly

    factor = scipy.linalg.cho_factor(kernel(years) + noise**2 * np.eye(len(y)))
    alpha, rows = scipy.linalg.cho_solve(factor, y), kernel(years.max() + np.arange(1, 6))
    logged = -y @ alpha / 2 - np.log(factor[0].diagonal()).sum() - len(y) * np.log(2 * np.pi) / 2
    variances = trend**2 + season**2 - (rows.T * scipy.linalg.cho_solve(factor, rows.T)).sum(0)
    return logged, rows @ alpha, variances


def assert_process_matches(printed, years, co2, step):
    (parameters, (logged,), *predicted), y = printed.values(), co2 - co2.mean()
    expected, means, variances = scipy_process(years, y, *parameters)
    assert logged == pytest.approx(expected, rel=1e-7)
    np.testing.assert_allclose(predicted, np.transpose([means + co2.mean(), variances]), rtol=1e-5)
    best, *others = (
        scipy_process(years[::step], y[::step], *(parameters * change))[0]
        for change in 1 + np.vstack([np.zeros(4), np.eye(4), -np.eye(4)]) / 20
    )
    assert best > max(others)


def test_gaussian_process_on_mauna_loa(example, data, tmp_path):
    rows = [line.split(",") for line in (data / "mauna_loa_co2.csv").read_text().split()[1:]]
    rows = [(f"{day[:4]}-{day[4:6]}-{day[6:]}", float(ppm)) for day, ppm in rows if ppm]
    days, co2 = zip(*rows, strict=True)
    years = 1970 + np.array(days, "datetime64[D]").astype(int) / 365.25
    flags = "--memory", "64MiB", "--plot", tmp_path / "co2.png"
    printed = example("gaussian_process", data / "mauna_loa_co2.csv", *flags)
    assert (tmp_path / "co2.png").read_bytes().startswith(b"\x89PNG")
    assert len(co2) == 2225
    assert_process_matches(printed, years, np.array(co2), 5)


@pytest.mark.integration
def test_gaussian_process_on_workers(monkeypatch):
    script = EXAMPLES / "gaussian_process.py"
    command = [
        sys.executable,
        script,
        "--size",
        "1100",
        "--subset",
        "100",
        "--workers",
        "2",
        "--memory",
        "512MiB",
    ]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    monkeypatch.syspath_prepend(EXAMPLES)
    assert_process_matches(figures(printed), *runpy.run_path(str(script))["series"](None, 1100), 11)


def test_least_squares_on_illc1033(example, data):
    printed = example("least_squares", data / "illc1033.mtx.gz", data / "illc1033_rhs1.mtx.gz")
    assert printed["residual norm"] == pytest.approx([0.7521578687], rel=1e-9)
    assert printed["solution norm"] == pytest.approx([10302.3152], rel=1e-7)


def test_least_squares_finds_made_up_weights_and_ridge_shrinks_them(example):
    printed = example("least_squares")
    assert printed["residual norm"] == pytest.approx([1], rel=0.03)
    assert printed["solution norm"] == pytest.approx([10], rel=1e-3)
    assert example("least_squares", "--ridge", 100)["solution norm"][0] < 9


def test_kaplan_meier_on_gbsg2(example, data):
    printed = example("kaplan_meier", data / "gbsg2.csv")
    assert printed == {"survival in arm no": [0.4368057718], "survival in arm yes": [0.5812100669]}
    patients = pd.read_csv(data / "gbsg2.csv")
    printed = example("kaplan_meier", data / "gbsg2.csv", "--day", 1000)
    for arm, rows in patients.groupby("horTh"):
        days = rows.groupby("time").cens.agg(["sum", "size"])
        expected = (1 - days["sum"] / days["size"][::-1].cumsum()).loc[:1000].prod()
        assert printed[f"survival in arm {arm}"] == pytest.approx([expected], rel=1e-9)


def test_kaplan_meier_finds_made_up_hazards(example):
    shares = np.concatenate(list(example("kaplan_meier").values()))
    assert shares == pytest.approx(np.exp(-1825 / np.array([2200, 3500])), abs=0.02)


def test_compounded_returns_on_stocks(example, data):
    printed = example("compounded_returns", data / "stocks.csv")
    assert {label.split()[-1]: values[0] for label, values in printed.items()} == {
        "AAPL": 8.597533,
        "AMZN": 1.995353,
        "GOOG": 5.472209,
        "IBM": 1.249005,
        "MSFT": 0.723436,
    }
    for symbol, price in pd.read_csv(data / "stocks.csv").groupby("symbol").price:
        value = (1 + price.pct_change().fillna(0)).cumprod()
        expected = value.iloc[-1], value.min(), (1 - value / value.cummax()).max()
        label = f"final value, lowest value and drawdown of {symbol}"
        assert printed[label] == pytest.approx(expected, abs=1e-6)


def test_compounded_returns_on_made_up_prices(example):
    walks = np.random.default_rng(0).normal(0.005, 0.05, (3, 120)).cumsum(axis=1)
    values = np.exp(walks - walks[:, :1])
    drawdowns = 1 - values / np.maximum.accumulate(values, axis=1)
    expected = np.stack([values[:, -1], values.min(axis=1), drawdowns.max(axis=1)], axis=1)
    np.testing.assert_allclose(list(example("compounded_returns").values()), expected, atol=1e-6)


def test_a_table_as_a_spreadsheet_saves_it(example, tmp_path):
    text = "Prices\n\nPrice; Date; Symbol;\n6;2000-03-01;A;\n;;;\n2;Jan 1 2000;A;\n1;Feb 1 2000;A;"
    (tmp_path / "a.csv").write_text(text, "utf-8-sig", newline="\r\n")
    assert list(example("compounded_returns", tmp_path / "a.csv").values()) == [[3, 0.5, 0.5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("symbol;date;price\nA;2000-01-01;1,5", "'price' in data row 1 is '1,5'"),
        ("symbol,date,price\nA,2000-01-01,1,5", "has 4 cells"),
        ("symbol,date,price\nA,01/02/2000,1", "'01/02/2000'"),
        ("symbol,date,price\n", "no rows"),
        ("A,2000-01-01,1", "add a header"),
    ],
)
def test_a_bad_table(example, tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(SystemExit, match=message):
        example("compounded_returns", tmp_path / "a.csv")


def test_quantize_model(example, tmp_path):
    from safetensors.numpy import save_file

    weights = np.random.default_rng(0).standard_normal((300, 64), "float32")
    save_file({"lm_head.weight": weights}, tmp_path / "model.safetensors")
    found = example("quantize_model", tmp_path)
    assert 0.003 < found["relative error of the logits"][0] < 0.01
    assert found["relative error of the weights"][0] == pytest.approx(0.006, abs=0.001)


@pytest.mark.integration
def test_quantize_a_public_model(example):
    pytest.importorskip("huggingface_hub")
    assert 0 < example("quantize_model")["relative error of the logits"][0] < 0.02


def test_quantized_weights(example, tmp_path):
    assert 0 < example("quantized_weights")["largest relative error"][0] < 0.01
    weights = np.random.default_rng(1).uniform(-1, 1, (30, 20)).astype("float32")
    weights.tofile(tmp_path / "w.bin")
    example("quantized_weights", tmp_path / "w.bin", "--shape", 30, 20, "-o", tmp_path / "z.zarr")
    product = oc.dequantize(oc.open(tmp_path / "z.zarr")).compute()
    np.testing.assert_allclose(product, weights * np.linspace(0.5, 1.5, 20), atol=0.015)


def test_nearest_neighbours(example, tmp_path):
    rng = np.random.default_rng(1)
    points, queries = rng.integers(0, 256, (9000, 6), "uint8"), rng.random((300, 6)) * 255
    for name, array in (("points", points), ("queries", queries)):
        np.save(tmp_path / f"{name}.npy", array)
    files = tmp_path / "points.npy", tmp_path / "queries.npy"
    printed = example("nearest_neighbours", *files, "-k", 4, "-o", tmp_path / "rows.npy")
    distances, rows = scipy.spatial.KDTree(points).query(queries, 4)
    np.testing.assert_array_equal(np.load(tmp_path / "rows.npy"), rows)
    np.testing.assert_allclose(printed["mean distance by rank"], distances.mean(0), rtol=1e-5)
    nearest, second, *_ = example("nearest_neighbours")["mean distance by rank"]
    assert nearest == pytest.approx(32**0.5 / 10, rel=0.05)
    assert second > 5 * nearest


def test_nearest_neighbours_store_no_distance(tmp_path):
    np.lib.format.open_memmap(tmp_path / "points.npy", "w+", "float32", (1_000_000, 128))
    points, queries = oc.open(tmp_path / "points.npy"), oc.asarray(np.ones((10_000, 128), "f4"))
    find_nearest = runpy.run_path(str(EXAMPLES / "nearest_neighbours.py"))["find_nearest"]
    plan = oc.plan(*find_nearest(points, queries, 10), workers=2, memory="512MiB")
    assert plan.bytes_written < 0.05 * points.nbytes


def test_genome_scan(example, tmp_path):
    rng = np.random.default_rng(1)
    bed, trait, covariates = rng.bytes(40 * 26), rng.random(101), rng.random((101, 2))
    (tmp_path / "a.bed").write_bytes(b"\x6c\x1b\x01" + bed + bytes(26))
    np.save(tmp_path / "trait.npy", trait)
    np.save(tmp_path / "covariates.npy", covariates)
    files = (tmp_path / name for name in ("a.bed", "trait.npy", "covariates.npy"))
    printed, expected = example("genome_scan", *files, "-o", tmp_path / "t.npy"), []
    bits = np.unpackbits(np.frombuffer(bed, "uint8"), bitorder="little").reshape(40, -1, 2)
    for copies in np.array([2, np.nan, 1, 0])[bits[:, :101] @ [1, 2]]:
        filled = np.nan_to_num(copies, nan=np.nanmean(copies))
        design = np.column_stack([filled, np.ones(101), covariates])
        weights, (squares,), *_ = np.linalg.lstsq(design, trait)
        expected.append(weights[0] / np.sqrt(squares / 97 * np.linalg.inv(design.T @ design)[0, 0]))
    np.testing.assert_allclose(np.load(tmp_path / "t.npy"), [*expected, np.nan])
    assert printed["strongest variants"] == np.argsort(-np.abs(expected))[:5].tolist()
    assert example("genome_scan")["strongest variants"][:2] == [1234, 77]
    with pytest.raises(SystemExit, match="not a variant-major"):
        example("genome_scan", tmp_path / "trait.npy", tmp_path / "trait.npy")


@pytest.mark.parametrize(("variants", "individuals"), [(1_000_000, 10_001), (20_000, 400_000)])
def test_a_genome_scan_reads_its_file_once(variants, individuals, tmp_path):
    script, size = runpy.run_path(str(EXAMPLES / "genome_scan.py")), variants * individuals // 4
    with open(tmp_path / "a.bed", "wb") as file:
        file.write(script["MAGIC"])
        file.truncate(3 + variants * -(-individuals // 4))
    trait, *covariates = np.random.default_rng(0).random((3, individuals))
    codes = script["read_bed"](tmp_path / "a.bed", individuals)
    t = script["scan"](codes, trait, np.transpose(covariates))
    plan = oc.plan(t, threads=2, memory="512MiB")
    assert plan.bytes_read < 1.15 * size
    assert plan.bytes_written < 0.05 * size
