"""The options that every run takes, from keywords and from `outcore.*` in Dask's config."""

from __future__ import annotations

import dataclasses
import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import dask.config
from dask.utils import parse_bytes, parse_timedelta

from outcore.base.errors import InvalidArgumentError
from outcore.base.process import IS_INSIDE_TASK, find_worker
from outcore.graph.core.lowering import SPARSE_KERNELS


@dataclass(frozen=True)
class Options:
    """The options of one call. `oc.compute` says what each means."""

    memory: int | None = None
    max_tile: int | None = None
    scratch: Any = None
    storage_options: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)
    client: Any = None  # Once the options are resolved, None means this process's threads.
    threads: int | None = None
    workers: int | None = None  # This is only for planning a cluster that is not there.
    progress: bool | None = None
    report: Any = None
    sparse_kernel: str = SPARSE_KERNELS[0]
    patience: float = 120  # A run stops after this many seconds without a working cluster.


def _positive(value: Any) -> int:
    if isinstance(value, bool) or operator.index(value) < 1:
        raise ValueError
    return operator.index(value)


def _size(value: Any) -> int:
    # parse_bytes reads a bare unit, and the empty text, as one of that unit.
    if isinstance(value, bool) or (isinstance(value, str) and not any(map(str.isdigit, value))):
        raise ValueError
    return _positive(parse_bytes(value if isinstance(value, str) else int(value)))


def _seconds(value: Any) -> float:
    if not (seconds := parse_timedelta(value)) > 0:
        raise ValueError
    return seconds


def _path(value: Any) -> Any:
    if not os.fspath(value):
        raise ValueError
    return value


def _switch(value: Any) -> bool:
    if value not in (True, False):  # The text "no" would count as true.
        raise ValueError
    return bool(value)


_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "memory": (_size, 'a size such as "512MiB", or a number of bytes'),
    "max_tile": (_positive, "a positive integer"),
    "threads": (_positive, "a positive integer"),
    "workers": (_positive, "a positive integer"),
    "patience": (_seconds, 'a time such as "10 minutes", or a number of seconds'),
    "sparse_kernel": (
        lambda name: SPARSE_KERNELS[SPARSE_KERNELS.index(name)],
        " or ".join(map(repr, SPARSE_KERNELS)),
    ),
    "storage_options": (dict, "a dict"),
    "scratch": (_path, "a folder's path or URL"),
    "report": (lambda value: None if value is False else _path(value), "the path of a JSON file"),
    "progress": (_switch, "True or False"),
}
_FOR_RUNS = [field.name for field in dataclasses.fields(Options) if field.name != "workers"]


def resolve(op: str, given: Mapping[str, Any], also: Sequence[str] = ()) -> Options:
    """Check the `given` options, and fill in the rest from Dask's config. `also` allows more."""
    names = [*_FOR_RUNS, *also]
    if unknown := sorted(set(given) - set(names)):
        raise InvalidArgumentError(f"{op}: unknown option {unknown[0]}; use {', '.join(names)}")
    configured = {name.replace("-", "_") for name in dask.config.get("outcore", None) or ()}
    if unknown := sorted(configured - {*names, "workers"}):
        raise InvalidArgumentError(
            f"{op}: unknown option outcore.{unknown[0]} in Dask's config; use {', '.join(names)}"
        )
    values = {}
    for name in names:
        value = given.get(name)
        if value is None and (value := dask.config.get(f"outcore.{name}", None)) is None:
            continue
        parse, wanted = _PARSERS.get(name, (lambda value: value, ""))
        try:
            values[name] = parse(value)
        except (TypeError, ValueError, KeyError, IndexError, OverflowError):
            shown = "not valid" if name == "storage_options" else repr(value)
            raise InvalidArgumentError(f"{op}: {name} is {shown}; give {wanted}") from None
    if op == "plan":  # Planning is no run, so it leaves the last run's report alone.
        values.pop("report", None)
    client = False if "workers" in values else values.get("client")
    return Options(**values | {"client": _client(op, client)})


def current_client() -> Any:
    """Dask's current client, or None. A task never has one, so that it cannot wait on itself."""
    distributed = sys.modules.get("distributed")  # It is slow to import, and a client needs it.
    if distributed is not None and not IS_INSIDE_TASK.get():
        with suppress(ValueError):
            return distributed.default_client()
    return None


def _client(op: str, client: Any) -> Any:
    if client is False or (client is None and find_worker() is not None):
        return None  # A call inside a task uses that task's thread.
    if client is None:
        return current_client()
    distributed = sys.modules.get("distributed")
    if distributed is None or not isinstance(client, distributed.Client):
        raise InvalidArgumentError(
            f"{op}: client is {client!r}; give a distributed.Client, or False to use no cluster"
        )
    if IS_INSIDE_TASK.get() and find_worker() is not None:
        raise InvalidArgumentError(
            f"{op}: a function that outcore runs on a worker cannot use the cluster, whose memory "
            "it holds meanwhile; leave out client="
        )
    return client
