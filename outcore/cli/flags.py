"""The parsers and helpers that several commands' flags share."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import click

Decorator = Callable[[Any], Any]
POSITIVE = click.IntRange(min=1)


def gather_flags(
    name: str, build: Callable[..., Any], fields: dict[str, str], flags: Sequence[Decorator]
) -> Decorator:
    """Add `flags` to a command, which gets them as one argument: `name=build(field=flag, ...)`."""

    def decorate(command: Callable[..., None]) -> Any:
        @functools.wraps(command)
        def call(**given: Any) -> None:
            values = {field: given.pop(flag) for field, flag in fields.items()}
            command(**given, **{name: build(**values)})

        return functools.reduce(lambda inner, flag: flag(inner), reversed(flags), call)

    return decorate


def parse_size(text: str) -> int:
    """Read a size such as 512MiB as a number of bytes."""
    from dask.utils import parse_bytes

    try:
        size = parse_bytes(text) if any(map(str.isdigit, text)) else 0
    except (ValueError, OverflowError):
        size = 0
    if size < 1:
        raise click.BadParameter(f"{text!r} is not a size; give one such as 512MiB")
    return size


def parse_shape(text: str) -> tuple[int, ...]:
    """Read a shape such as 1000x64 or 1000,64."""
    sizes = [each.strip() for each in text.lower().replace("x", ",").split(",")] if text else []
    if not all(each.isdecimal() for each in sizes):
        raise click.BadParameter(f"{text!r} is not a shape; give sizes such as 1000x64")
    return tuple(map(int, sizes))


def parse_format(text: str) -> str:
    """Check the name of an output format. The registry is imported only if one is given."""
    from outcore.storage.formats.registry import WRITABLE

    return click.Choice(list(WRITABLE)).convert(text, None, None)


def _parse_storage_options(text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):  # The text may hold a secret, so it is not shown.
        raise click.BadParameter("give a JSON object, such as '{\"anon\": true}'")
    return options


storage_flag = click.option(
    "--storage-options",
    type=_parse_storage_options,
    metavar="JSON",
    envvar="OUTCORE_STORAGE_OPTIONS",
    show_envvar=True,
    help="fsspec's options for URLs. Keep secrets in the variable.",
)


json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON, for a program.")


def print_json(facts: dict[str, Any]) -> None:
    """Print what a command has found, with the version of its keys."""
    click.echo(json.dumps({"format_version": 1, **facts}, indent=2))
