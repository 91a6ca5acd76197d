"""The manual's code runs, its links lead somewhere, and the public names are documented."""

import inspect
import pkgutil
import re
import subprocess
import sys

import pytest

import outcore as oc
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    """Blocks fenced as `py` need another machine or service, and are left out."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_on_a_page_runs_in_order(page, tmp_path):
    # Given with -c, as if typed, so that spawned workers do not run it again.
    done = subprocess.run(
        [sys.executable, "-c", code_of(page)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "OutcoreWarning" not in done.stderr


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    assert [
        page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()
    ] == []


def test_the_architecture_page_names_real_code():
    text = (ROOT / "docs" / "architecture.md").read_text()
    places = re.findall(r"`([\w/]+\.py)(?:: ([\w.]+))?`", text)
    assert any(name for _, name in places)
    for path, name in places:
        assert (ROOT / "outcore" / path).exists() or (ROOT / path).exists(), path
        if name:
            pkgutil.resolve_name(f"outcore.{path.removesuffix('.py').replace('/', '.')}:{name}")
    source = "".join(path.read_text() for path in (ROOT / "outcore").rglob("*.py"))
    classes = set(re.findall(r"`([A-Z][a-z]\w+)[`.]", text))
    assert [name for name in classes if not re.search(rf"class {name}\b", source)] == []


def public_objects():
    for module in (oc, oc.raw_ops):
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value):
                yield name, value
            if inspect.isclass(value):
                methods = inspect.getmembers(value, inspect.isfunction)
                yield from ((f"{name}.{key}", each) for key, each in methods if key[0] != "_")


def test_every_public_name_has_an_example():
    assert [name for name, value in public_objects() if ">>>" not in (value.__doc__ or "")] == []


def test_the_reference_names_every_function():
    text = "".join(page.read_text() for page in PAGES)
    names = [name for name, _ in public_objects() if "." not in name]
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", text)] == []
