"""Keeping credentials out of the messages that are stored or shown."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

# pathlib leaves one slash of the two. The punctuation that follows a URL is not part of it.
_URL = re.compile(r"\b\w\w+:/\S*[^\s'\")\],;:.]")
_LOGIN = re.compile(
    r"""(?<=\w\w)(?<!abfs)(?<!abfss)(?<!\baz)  # Azure puts a container's name before the @.
    (://?)
    (?: [^/?]* | [^/?:@[]+ : (?!\d+[/?]|:) [^@]* ) @  # A password may hold a slash.
    """,
    re.VERBOSE,
)
_SHORTEST_SECRET = 6


def redact_url(url: str) -> str:
    """Return a URL without its login and its query."""
    return _LOGIN.sub(r"\1", url).partition("?")[0]


def without_secrets(text: str, storage_options: Mapping[str, Any] | None = None) -> str:
    """Hide the logins and queries of the URLs in a text, and the storage options that it quotes."""
    text = _URL.sub(lambda url: redact_url(url[0]), text) if ":/" in text else text
    for secret in _list_texts(storage_options):
        text = text.replace(secret, "***")
    return text


def _list_texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _list_texts(each)
