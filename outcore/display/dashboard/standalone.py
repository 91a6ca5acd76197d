"""The page as one file that holds a run's last snapshot, and needs no server."""

from __future__ import annotations

from pathlib import Path
from typing import Any

START = "<!doctype html>\n<!-- A report by outcore. -->"

_STATIC = Path(__file__).with_name("static")


def write_page(state: dict[str, Any]) -> str:
    """Return the page, with its style, its script and `state` inside it."""
    from jinja2.utils import htmlsafe_json_dumps

    page, style, script = (
        (_STATIC / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    data = f'<script type="application/json" id="state">{htmlsafe_json_dumps(state)}</script>'
    # The state goes in last, so that nothing in it is taken for a part of the page.
    return (
        page.replace("<!doctype html>", START)
        .replace('<link rel="stylesheet" href="outcore/page.css">', f"<style>\n{style}</style>")
        .replace(' src="outcore/page.js">', f">\n{script}")
        .replace("</head>", f"{data}\n</head>")
    )
