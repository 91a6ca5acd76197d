"""Keeping credentials out of the messages that are stored or shown."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

_URL_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_URL_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\")]*")
_SHORTEST_SECRET = 6


def without_secrets(text: str, storage_options: Mapping[str, Any] | None) -> str:
    """Hide the logins, queries and storage options that other libraries' errors may quote."""
    text = _URL_QUERY.sub(r"\1", _URL_LOGIN.sub("", text))
    for secret in _list_texts(storage_options):
        text = text.replace(secret, "***")
    return text


def _list_texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _list_texts(each)
