"""The options that every run takes, and the session that they start."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from typing import Any, Literal, TypedDict

from outcore.base.errors import InvalidArgumentError
from outcore.display.watching import start_session
from outcore.scheduling.options import resolve
from outcore.scheduling.session import Session


class RunOptions(TypedDict, total=False):
    """The keywords of every call that runs. `oc.compute` says what each means.

    >>> options = oc.RunOptions(memory="64MiB", threads=1)
    >>> oc.eye(1).compute(**options)
    array([[1.]])
    """

    memory: float | str | None
    client: Any
    scratch: str | PathLike[str] | None
    storage_options: Mapping[str, Any] | None
    progress: bool | None
    report: str | PathLike[str] | Literal[False] | None
    threads: int | None
    patience: float | str | None
    max_tile: int | None
    sparse_kernel: Literal["compiled", "pydata"] | None


def new_session(op: str, given: Mapping[str, Any], also: tuple[str, ...] = ()) -> Session:
    """Check the options `given` to `op`, and start a session. `also` names more that it takes."""
    options = resolve(op, given, also)
    if options.client is not None and given.get("threads"):
        raise InvalidArgumentError(
            f"{op}: threads is {options.threads}, but a cluster's workers keep their own threads; "
            "leave it out, or pass client=False to run in this process"
        )
    if given.get("workers") and given.get("client"):
        raise InvalidArgumentError(f"{op}: workers stands in for a cluster; leave out it or client")
    return start_session(options)
