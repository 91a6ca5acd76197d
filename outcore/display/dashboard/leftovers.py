"""Removing what ended runs leave on a scheduler, where Dask would keep it for ever."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from distributed.metrics import time

# A worker reports on a span for a little while after its last task, and must still find it.
SPAN_SECONDS = 600


def forget_ended_runs(scheduler: Any, spans_kept: int) -> None:
    """Dask has no public call for this. If its insides differ, the leftovers stay."""
    with suppress(AttributeError, KeyError, ValueError):
        topics = scheduler._broker._topics
        for name in [name for name in topics if str(name).startswith("outcore-0x")]:
            if not topics[name].subscribers:
                del topics[name]
        spans = scheduler.extensions["spans"]
        ours = [span for span in spans.root_spans if span.name[0].startswith("outcore ")]
        for span in ours[:-spans_kept]:
            is_forgotten = not any(group.name in scheduler.task_groups for group in span.groups)
            if is_forgotten and not span.children and time() - span.stop > SPAN_SECONDS:
                _forget_span(spans, span)


def _forget_span(spans: Any, span: Any) -> None:
    del spans.spans[span.id]
    spans.root_spans.remove(span)
    for index, key in [
        (spans.spans_search_by_name, span.name),
        (spans.spans_search_by_tag, span.name[0]),
    ]:
        index[key].remove(span)
        if not index[key]:
            del index[key]
