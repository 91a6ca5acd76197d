"""A run as HTML."""

import html

from outcore.scheduling.progress import Progress


def run_html(status: str, progress: Progress | None) -> str:
    return html.escape(status)
