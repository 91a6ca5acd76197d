"""Filling in the HTML templates. Every value is escaped."""

from __future__ import annotations

from base64 import b64encode
from functools import cache
from typing import Any

from outcore.display import wording


@cache
def _load_templates() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("outcore.display"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["wording"] = wording
    environment.filters["base64"] = lambda text: b64encode(text.encode()).decode()
    return environment


def render(template: str, **values: Any) -> str:
    """Fill in the template that has the given file name."""
    return _load_templates().get_template(template).render(values)
