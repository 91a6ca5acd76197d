import json
import os
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.request

import numpy as np
import pytest
from dask_processes import DaskProcesses
from distributed import Client
from held_runs import eventually, held_factor, interrupted_save

import outcore as oc
from helpers import local_cluster
from outcore.api.core.options import new_session
from outcore.display import tile_maps
from outcore.display.dashboard import feed, plugin
from outcore.scheduling.computing import plan_saving
from outcore.scheduling.running.progress import Progress
from outcore.scheduling.running.task import Receipt


def address(client, route):
    return f"http://127.0.0.1:{client.cluster.scheduler.http_server.port}/{route}"


def fetch(client, route, **request):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(address(client, route), **request), timeout=30) as page:
        return page.read().decode()


def runs(client):
    try:
        return json.loads(fetch(client, "outcore.json"))["runs"]
    except urllib.error.HTTPError:
        return []


def shown(client, title, status):
    def find():
        return [run for run in runs(client) if title in run["title"] and run["status"] == status]

    return eventually(find)[0]


@pytest.fixture
def plain_client():
    """A cluster in this process, with no Bokeh dashboard."""
    options = {"processes": False, "protocol": "tcp", "scheduler_kwargs": {"dashboard": False}}
    with local_cluster(1, **options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


COUNT_PIXELS = """state => {
    const wanted = getComputedStyle(document.documentElement).getPropertyValue(`--${state}`);
    const canvas = [...document.querySelectorAll(".run:first-child canvas")].at(-1);
    const bytes = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
    const colours = new DataView(bytes.buffer);
    let count = 0;
    for (let at = 0; at < bytes.length; at += 4) {
        count += colours.getUint32(at) >>> 8 === parseInt(wanted.trim().slice(1), 16);
    }
    return count;
}"""


def test_a_browser_sees_tiles_change_state(client, browser, tmp_path):
    gate, name = tmp_path / "gate", "<img src=x onerror=alert(1)>.zarr"
    page, requests, faults = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", faults.append)
    run = oc.submit(held_factor(gate), tmp_path / name, client=client, max_tile=16)
    try:
        shown(client, name, "running")
        page.goto(address(client, "outcore"))
        card = page.locator(".run").first
        card.locator("canvas").first.wait_for()
        for state in ("done", "running", "waiting", "zero"):
            eventually(lambda state=state: page.evaluate(COUNT_PIXELS, state))
        done_before = page.evaluate(COUNT_PIXELS, "done")
        assert card.locator(".worker").count() == 2
        assert "Sampled by tasks" in card.inner_text()
    finally:
        gate.touch()
        run.result()
    eventually(lambda: card.get_attribute("data-status") == "finished")
    assert page.evaluate(COUNT_PIXELS, "done") > done_before
    assert page.evaluate(COUNT_PIXELS, "running") == page.evaluate(COUNT_PIXELS, "waiting") == 0
    assert card.locator("h2").inner_text() == f"cholesky to {name}"
    assert page.locator("img").count() == 0
    assert all(url.startswith(address(client, "outcore")) for url in requests)
    assert not faults

    with pytest.raises(np.linalg.LinAlgError):
        oc.cholesky(-np.eye(3)).compute(client=client)
    eventually(lambda: "positive definite" in card.locator(".error").inner_text())


def test_the_dashboard_links_to_the_page_once(client):
    pytest.importorskip("bokeh")
    with Client(client.cluster, set_as_default=False) as other:
        for each in (client, other):
            oc.eye(3).max().compute(client=each)
            eventually(lambda each=each: each in feed._clients_with_page)
    assert fetch(client, "graph").count('href="outcore"') == 1


def test_json_counts_resumed_and_zero_tiles(client, tmp_path):
    gate, path = tmp_path / "gate", tmp_path / "resumed.zarr"
    factor = held_factor(gate)
    interrupted_save(factor, path, gate, client=client, max_tile=16)
    assert shown(client, path.name, "cancelled")["fraction"] < 1
    oc.save(factor, path, client=client, max_tile=16)
    stage = shown(client, path.name, "finished")["stages"][-1]
    tiles, letters = stage["tiles"], "".join(stage["map"])
    assert tiles["resumed"] == letters.count("s") > 0
    assert tiles["resumed"] + tiles["done"] == 10
    assert tiles["zero"] == letters.count(".") == 6


def test_tasks_are_named_for_their_op_and_a_run_is_a_span(client, tmp_path):
    oc.save(oc.cholesky(np.eye(8)), tmp_path / "span.zarr", client=client, max_tile=4)
    scheduler = client.cluster.scheduler
    assert "cholesky" in scheduler.task_prefixes
    (span,) = scheduler.extensions["spans"].spans_search_by_name[("outcore cholesky to span.zarr",)]
    assert "cholesky" in {group.prefix.name for group in span.groups}


def test_a_run_whose_client_left_is_lost(client):
    oc.eye(3).min().compute(client=client)
    run = shown(client, "min", "finished") | {"id": "x", "title": "orphan", "status": "running"}
    run["stages"][0]["map"] = ["r"]
    with Client(client.cluster, set_as_default=False) as other:
        other.sync(other.scheduler.outcore_snapshot, client=other.id, text=json.dumps(run))
        assert shown(client, "orphan", "running")
    lost = shown(client, "orphan", "lost")
    assert (lost["seconds_left"], lost["stages"][0]["map"]) == (None, ["w"])


def test_the_page_needs_no_bokeh_is_read_only_and_forgets_old_runs(plain_client):
    for _ in range(plugin.ENDED_RUNS_KEPT + 2):
        oc.eye(2).sum().compute(client=plain_client)
    oc.eye(2).max().compute(client=plain_client)
    shown(plain_client, "max", "finished")
    eventually(lambda: len(runs(plain_client)) == plugin.ENDED_RUNS_KEPT)
    assert "outcore/page.js" in fetch(plain_client, "outcore")
    assert "/outcore" in fetch(plain_client, "sitemap.json")
    for route in ("outcore", "outcore.json"):
        with pytest.raises(urllib.error.HTTPError, match="405"):
            fetch(plain_client, route, data=b"{}")


@pytest.mark.parametrize("fault", ["start", "receive", "hang"])
def test_a_broken_page_does_not_touch_the_run(plain_client, monkeypatch, tmp_path, fault):
    gate, released = tmp_path / "gate", threading.Event()

    def broken(*args, **keywords):
        gate.touch()  # so the run cannot end before the fault has happened
        if fault == "hang":
            released.wait(200)
        raise RuntimeError("broken")

    owner, name = {
        "start": (plugin.DashboardPage, "start"),
        "receive": (plugin.DashboardPage, "_receive"),
        "hang": (feed, "take_snapshot"),
    }[fault]
    monkeypatch.setattr(owner, name, broken)
    try:
        factor = oc.submit(held_factor(gate, 8), client=plain_client, max_tile=4).result(100)
    finally:
        released.set()
    assert gate.exists()
    np.testing.assert_allclose(np.diag(factor @ factor.T), 1)


@pytest.mark.integration
def test_a_snapshot_of_100_000_tiles_is_small():
    session = new_session("test", {"max_tile": 1})
    prepared = plan_saving(session, [np.exp(oc.asarray(np.ones((250, 400))))._node])
    progress = Progress("large", prepared.plan, prepared.schedule, (), None)
    for position in range(50_000):
        progress.record(position, Receipt(1, 0, 0, 0))
    progress.record(99_999, None)
    snapshot = feed.take_snapshot(progress, session.options, tile_maps.TileMaps(progress))
    (stage,) = snapshot["stages"]
    assert len(json.dumps(snapshot)) < 8_000
    assert (stage["tiles"]["done"], stage["tiles"]["waiting"]) == (50_000, 49_999)
    assert set(stage["map"][0]) == {"d"}
    assert stage["map"][-1].endswith("wr")


def test_a_snapshot_of_many_stages_shows_those_at_work():
    session, tensor = new_session("test", {}), oc.asarray(np.eye(2))
    for _ in range(40):
        tensor = tensor @ tensor
    prepared = plan_saving(session, [tensor._node])
    progress = Progress("chain", prepared.plan, prepared.schedule, (), None)
    for position in range(20):
        progress.record(position, Receipt(1, 0, 0, 0))
    numbers = [stage["number"] for stage in tile_maps.TileMaps(progress).current()]
    assert numbers == list(range(21, 21 + tile_maps.MOST_STAGES))


def test_a_browser_sees_tiles_shaded_by_rank(client, browser, tmp_path):
    kernel = oc.pairwise(lambda a, b: np.exp(-abs(a[:, None] - b)), np.linspace(0, 1, 256))
    factor = oc.cho_factor(oc.add_diagonal(kernel, 1), tolerance=1e-8)
    oc.save(factor, tmp_path / "ranks.zarr", client=client, max_tile=32)
    shown(client, "ranks.zarr", "finished")
    page = browser.new_page()
    page.goto(address(client, "outcore"))
    figure = page.locator(".run").first.locator("figure").last
    eventually(lambda: "median rank 1" in figure.inner_text())
    diagonal, corner = figure.locator("canvas").evaluate(
        """canvas => [1, canvas.height - 3].map(
            y => canvas.getContext("2d").getImageData(1, y, 1, 1).data[3])"""
    )
    assert diagonal == 255
    assert 50 < corner < 128


def test_a_long_run_that_ends_last_is_kept(plain_client):
    oc.eye(2).max().compute(client=plain_client)
    run = shown(plain_client, "max", "finished")

    def send(name, status):
        text = json.dumps(run | {"id": name, "title": name, "status": status})
        handler = plain_client.scheduler.outcore_snapshot
        plain_client.sync(handler, client=plain_client.id, text=text)

    send("long", "running")
    for number in range(plugin.ENDED_RUNS_KEPT + 1):
        send(f"short {number}", "finished")
    send("long", "failed")
    assert "long" in [each["title"] for each in runs(plain_client)]


def test_a_phone_sees_a_stall_and_which_output_it_is(client, browser, tmp_path, monkeypatch):
    monkeypatch.setattr("outcore.scheduling.running.progress.STALL_SECONDS", 0.3)
    gate, path = tmp_path / "gate", tmp_path / "stalled-factor.zarr"
    run = oc.submit(held_factor(gate), path, client=client, max_tile=16)
    try:
        shown(client, path.name, "running")
        page = browser.new_page(viewport={"width": 375, "height": 700})
        page.goto(address(client, "outcore/"))
        card = page.locator(".run").first
        eventually(lambda: "no progress for" in card.locator(".headline").inner_text())
        assert "of cholesky" in card.locator(".headline").inner_text()
        assert card.locator(".origin").inner_text().startswith(f"{path} · started")
        assert card.locator("h2").bounding_box()["width"] > 300
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    finally:
        gate.touch()
        run.result()


@pytest.mark.integration
def test_a_commands_page_is_there_at_once_and_sees_the_end(browser):
    command = [sys.executable, "-c", "import outcore.cli as c; c.main()", "demo", "--size", "1500"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        link = next(line for line in process.stdout if line.startswith("Dashboard")).split()[1]
        page = browser.new_page()
        assert page.goto(link).status == 200
        process.stdout.read()
    assert process.returncode == 0
    assert {card.get_attribute("data-status") for card in page.locator(".run").all()} == {
        "finished"
    }


@pytest.mark.integration
def test_a_lost_worker_is_told(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("outcore.scheduling.running.progress.STALL_SECONDS", 3)
    gate, report = tmp_path / "gate", tmp_path / "run.json"
    with local_cluster(1) as cluster, Client(cluster, set_as_default=False) as client:
        options = {"client": client, "max_tile": 16, "report": report}
        run = oc.submit(held_factor(gate), tmp_path / "a.zarr", **options)
        eventually(lambda: shown(client, "a.zarr", "running")["waiting"])
        (pid,) = client.run(os.getpid).values()
        os.kill(pid, signal.SIGKILL)
        page = browser.new_page()
        page.goto(address(client, "outcore"))
        eventually(lambda: "1 worker lost" in page.locator(".error").inner_text())
        assert "1 worker lost" in run._repr_html_()
        gate.touch()
        run.result()
    measured = json.loads(report.read_text())["measured"]
    assert (measured["lost_workers"], measured["restarted_tasks"]) == (1, 1)


CONTRAST_WITH_WHITE = """badge => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d");
    pen.fillStyle = getComputedStyle(badge).backgroundColor;
    pen.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(
        byte => ((byte / 255 + 0.055) / 1.055) ** 2.4);
    return 1.05 / (0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05);
}"""


def test_a_browser_sees_a_long_save_fail_to_publish_after_many_short_runs(
    plain_client, browser, tmp_path, monkeypatch
):
    path = tmp_path / "taken.zarr"

    def delay(saving):
        shown(plain_client, path.name, "running")
        for _ in range(plugin.ENDED_RUNS_KEPT + 1):
            oc.eye(2).sum().compute(client=plain_client)
        path.mkdir()
        (path / "notes.txt").touch()

    monkeypatch.setattr("outcore.scheduling.jobs.save.Saving._check_inputs", delay)
    with pytest.raises(oc.OutputExistsError):
        oc.save(oc.eye(2), path, client=plain_client)
    page = browser.new_page()
    page.goto(address(plain_client, "outcore"))
    assert str(path) in page.locator(".run[data-status=failed] .error").inner_text()
    for badge in page.locator(".status").all():
        assert badge.evaluate(CONTRAST_WITH_WHITE) >= 4.5


def test_a_browser_sees_that_a_cancelled_or_lost_save_resumes(client, browser, tmp_path):
    gate, page = tmp_path / "gate", browser.new_page()
    interrupted_save(held_factor(gate), tmp_path / "cut.zarr", gate, client=client, max_tile=16)
    run = shown(client, "cut.zarr", "cancelled") | {"id": "y", "status": "running", "error": None}
    page.goto(address(client, "outcore"))
    for status in ("cancelled", "lost"):
        card = page.locator(f".run[data-status={status}]", has_text="cut.zarr")
        assert "resumes it" in card.locator(".error").inner_text()
        assert card.locator(".status").evaluate(CONTRAST_WITH_WHITE) >= 4.5
        assert page.evaluate(COUNT_PIXELS, "running") == 0
        run["stages"][-1]["map"] = ["r"]
        client.sync(client.scheduler.outcore_snapshot, client="gone", text=json.dumps(run))


@pytest.mark.integration
def test_a_frozen_worker_and_a_frozen_scheduler_are_told(browser, tmp_path, monkeypatch):
    monkeypatch.setattr("outcore.scheduling.running.progress.STALL_SECONDS", 1)
    with DaskProcesses(tmp_path) as cluster:
        worker, page = cluster.start_worker(), browser.new_page()
        run = oc.submit(held_factor(tmp_path / "gate"), client=cluster.client, max_tile=16)
        eventually(lambda: run.progress > 0.1)
        worker.send_signal(signal.SIGSTOP)
        (tmp_path / "gate").touch()
        port = cluster.client.run_on_scheduler(
            lambda dask_scheduler: dask_scheduler.http_server.port
        )
        page.goto(f"http://127.0.0.1:{port}/outcore")
        page.get_by_text("no progress for").wait_for()
        cluster.scheduler.send_signal(signal.SIGSTOP)
        page.get_by_text("The scheduler does not answer").wait_for()
        assert "no progress for" in run._repr_html_()
        for process in (worker, cluster.scheduler):
            process.send_signal(signal.SIGCONT)
        run.result()


def test_ended_runs_leave_few_topics_and_spans_on_the_scheduler(plain_client, monkeypatch):
    monkeypatch.setattr(plugin, "ENDED_RUNS_KEPT", 2)
    scheduler = plain_client.cluster.scheduler
    for _ in range(4):
        oc.eye(2).sum().compute(client=plain_client)
    eventually(lambda: not scheduler.tasks)
    for _ in range(2):
        oc.eye(2).max().compute(client=plain_client)
    eventually(lambda: len(scheduler.extensions["spans"].root_spans) == 3)
    for worker in plain_client.cluster.workers.values():
        plain_client.sync(worker.heartbeat)
    assert sum(str(name).startswith("outcore") for name in scheduler.get_events()) <= 2
