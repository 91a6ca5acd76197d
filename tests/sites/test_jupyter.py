"""JupyterLab in a browser: a notebook that is not trusted, and the page behind its proxy."""

import os
import secrets
import shutil
import sys

import pytest
from held_runs import eventually
from programs import listens, running
from s3_server import free_ports

import outcore as oc
from helpers import ROOT

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    """Give a page that is logged in, and the server's address."""
    pytest.importorskip("jupyterlab")
    pytest.importorskip("jupyter_server_proxy")
    folder, (port,), token = tmp_path_factory.mktemp("lab"), free_ports(1), secrets.token_hex()
    shutil.copy(ROOT / "notebooks" / "1-tour.ipynb", folder)
    command = [sys.executable, "-m", "jupyterlab", "--ip=127.0.0.1", f"--port={port}"]
    command += ["--no-browser", "--allow-root", "--ServerApp.base_url=/user/a/"]
    # With these, the server asks nobody for news, updates or extensions.
    command += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    environment = os.environ | {"HOME": str(folder), "JUPYTER_TOKEN": token}
    with running(command, folder / "log", lambda: listens(port), cwd=folder, env=environment):
        page = browser.new_page(viewport={"width": 1200, "height": 4000})
        page.goto(f"http://127.0.0.1:{port}/user/a/lab?token={token}")
        yield page, f"http://127.0.0.1:{port}/user/a"


def test_a_notebook_that_is_not_trusted_is_readable(lab):
    page, address = lab
    page.goto(f"{address}/lab/tree/1-tour.ipynb")
    picture = page.get_by_alt_text("stage diagram").first
    eventually(lambda: picture.evaluate("image => image.naturalWidth") > 50)
    assert page.locator(".jp-OutputArea-output.jp-mod-trusted").count() == 0
    cell = page.locator(".outcore td").first
    assert cell.evaluate("cell => getComputedStyle(cell).textAlign") == "left"
    totals = [page.get_by_text(name, exact=True).first for name in ("time", "arithmetic")]
    time, arithmetic = (each.bounding_box() for each in totals)
    assert time["y"] == arithmetic["y"]
    assert time["x"] + time["width"] + 20 < arithmetic["x"]


@pytest.mark.parametrize("route", ["outcore", "outcore/"])
def test_the_page_works_behind_the_proxy(lab, client, route):
    page, address = lab
    oc.eye(3).sum().compute(client=client)
    url = f"{address}/proxy/{client.cluster.scheduler.http_server.port}/{route}"
    eventually(lambda: page.goto(url).ok)
    page.locator(".run[data-status=finished]").first.wait_for()
    assert page.evaluate("getComputedStyle(document.body).margin") == "0px"
