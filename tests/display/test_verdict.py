"""Why a job is slow, and the report as a page."""

import json
import re
import time

import numpy as np
import pytest
from dask.utils import parse_bytes

import outcore as oc
from outcore.display import progress_bars
from outcore.storage.formats.flat import FlatFile
from outcore.storage.tiles.dense import DenseStore


@pytest.fixture
def report_on(tmp_path):
    def run(tensor, **options):
        oc.save(tensor, tmp_path / "out.zarr", report=tmp_path / "run.json", **options)
        return json.loads((tmp_path / "run.json").read_text())

    return run


def throttle(monkeypatch, owner, name, seconds):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: time.sleep(seconds) or real(*given))


def slowly(block):
    time.sleep(0.1)
    return block


def test_a_throttled_input_is_named_and_the_advised_budget_halves_the_reads(
    report_on, tmp_path, monkeypatch
):
    np.save(tmp_path / "a.npy", np.ones((2048, 2048), "float32"))
    np.save(tmp_path / "b.npy", np.ones((2048, 2048), "float32"))
    product = oc.open(tmp_path / "a.npy") @ oc.open(tmp_path / "b.npy")
    throttle(monkeypatch, FlatFile, "read", 0.005)
    report = report_on(product, memory="4MiB", threads=1)
    assert report["verdict"]["limit"] == "reading"
    advice = re.fullmatch(
        r"Waiting for reads \d+% .* budget of (.*) should halve that\.", report["verdict"]["text"]
    )
    better = oc.plan(product, memory=parse_bytes(advice[1]), threads=1)
    assert better.bytes_read < 0.6 * report["planned"]["bytes_read"]


def test_data_that_is_read_once_is_not_told_to_get_more_memory(report_on, tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.ones(10))
    throttle(monkeypatch, FlatFile, "read", 0.2)
    report = report_on(oc.open(tmp_path / "a.npy") + 1, threads=1)
    assert "faster storage" in report["verdict"]["text"]
    assert report["stages"][0]["measured_seconds"]["reading"] >= 0.2


def test_a_throttled_output_is_named(report_on, monkeypatch):
    throttle(monkeypatch, DenseStore, "write", 0.2)
    assert report_on(oc.eye(4) + 1, threads=1)["verdict"]["limit"] == "committing"


def test_commits_beside_the_next_task_count_only_while_they_hold_it_up(report_on, monkeypatch):
    throttle(monkeypatch, DenseStore, "write", 0.08)
    tensor = oc.map_blocks(slowly, oc.eye(1024), dtype="float64")
    report = report_on(tensor, threads=1, max_tile=512)
    spent = report["stages"][-1]["measured_seconds"]
    assert sum(spent.values()) <= report["measured"]["seconds"]


def test_too_few_tiles_for_the_workers_are_named(report_on, client):
    tensor = oc.map_blocks(slowly, oc.eye(4), dtype="float64")
    for _ in range(4):
        tensor = oc.map_blocks(slowly, tensor, dtype="float64")
    verdict = report_on(tensor, client=client)["verdict"]
    assert verdict["limit"] == "idle"
    assert "has only 1 task for 2 threads" in verdict["text"]


def test_a_busy_run_is_told_so_in_the_log(report_on, monkeypatch, capsys):
    monkeypatch.setattr(progress_bars, "VERDICT_SECONDS", 0)
    tensor = oc.map_blocks(slowly, oc.eye(4), dtype="float64")
    verdict = report_on(tensor, threads=1, max_tile=2, progress=True)["verdict"]
    assert verdict["limit"] == "computing"
    assert verdict["text"] in capsys.readouterr().err


def test_a_report_is_a_page_that_needs_nothing_else(browser, tmp_path):
    report, name = tmp_path / "run.html", "<!--<script><img src=x>.zarr"
    oc.save(oc.cholesky(np.eye(64)), tmp_path / name, max_tile=16, report=report)
    page, requests, faults = browser.new_page(viewport={"width": 375, "height": 700}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", faults.append)
    page.goto(report.as_uri())
    assert page.locator(".run[data-status=finished] h2").inner_text() == f"cholesky to {name}"
    assert "of the time" in page.locator(".verdict").inner_text()
    assert page.locator("tbody tr").count() == page.locator("canvas").count() > 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert requests == [report.as_uri()]

    with pytest.raises(oc.BudgetError):
        oc.eye(10**6).compute(report=report)
    page.reload()
    assert "oc.save" in page.locator(".run[data-status=failed] .error").inner_text()
    assert not faults

    report.write_text("<!doctype html><title>A thesis</title>")
    with pytest.raises(oc.OutcoreError, match="other than JSON or a report"):
        oc.eye(2).compute(report=report)
