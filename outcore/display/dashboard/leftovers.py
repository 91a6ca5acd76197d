"""Removing what ended runs leave on a scheduler, where Dask would keep it for ever."""

from __future__ import annotations

from contextlib import suppress
from typing import Any


def forget_ended_runs(scheduler: Any, spans_kept: int) -> None:
    """Dask has no public call for this. If its insides differ, the leftovers stay."""
    with suppress(AttributeError, KeyError, ValueError):
        topics = scheduler._broker._topics
        for name in [name for name in topics if str(name).startswith("outcore-0x")]:
            if not topics[name].subscribers:
                del topics[name]
        spans = scheduler.extensions["spans"]
        ours = [span for span in spans.root_spans if span.name[0].startswith("outcore ")]
        for span in ours[1:-spans_kept]:
            if not span.children and not any(g.name in scheduler.task_groups for g in span.groups):
                _fold_span(spans, span, ours[0])


def _fold_span(spans: Any, span: Any, first: Any) -> None:
    # A worker may still report on the span, and would close if the scheduler did not know its id.
    spans.spans[span.id] = first
    spans.root_spans.remove(span)
    for index, key in [
        (spans.spans_search_by_name, span.name),
        (spans.spans_search_by_tag, span.name[0]),
    ]:
        index[key].remove(span)
        if not index[key]:
            del index[key]
