"""Saving a command's results as its flags say."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

import click

from outcore.api.core.options import new_session
from outcore.api.factor.factor import Factor
from outcore.api.running.calls import Plan, save_in, saving
from outcore.api.tensor import Tensor
from outcore.base.traversal import ancestors
from outcore.cli import clusters
from outcore.cli.flags import print_json
from outcore.cli.settings import Settings
from outcore.graph.core.node import Node
from outcore.graph.core.substitution import substitute
from outcore.scheduling.identity.identify import inputs_of
from outcore.scheduling.jobs.save import Saving
from outcore.scheduling.planning.budget import free_memory
from outcore.scheduling.session import Session


class Target(NamedTuple):
    """A tensor, and where and how it is to be saved."""

    tensor: Tensor
    path: str
    format: str | None = None
    key: str | Sequence[str] | None = None
    coords: Mapping[str, Any] | None = None


def save(settings: Settings, *targets: Target) -> list[Tensor]:
    """Save the targets and return the stored tensors, or print their plans and return none."""
    if settings.dense:
        if any(isinstance(each.tensor, Factor) for each in targets):
            raise click.UsageError("a factor is stored as it is; leave out --dense")
        targets = tuple(each._replace(tensor=each.tensor.todense()) for each in targets)
    # The targets are checked first, so that no cluster starts in vain.
    _check_paths([_make_job(settings, each, {"client": False}) for each in targets])
    return save_described(settings, lambda _: targets)


def save_described(
    settings: Settings, describe: Callable[[dict[str, Any]], Sequence[Target]]
) -> list[Tensor]:
    """As `save`, for targets whose description takes a run, with the options that it is given."""
    with connect(settings) as options:
        real = {name: options[name] for name in ("client", "threads") if name in options}
        targets = describe(_list_options(settings) | real)
        if not settings.dry_run:
            return _save_in_order(settings, targets, options)
        print_plans(settings, (_make_job(settings, target, options) for target in targets))
        return []


def print_plans(settings: Settings, jobs: Iterable[Saving]) -> None:
    """Print what each job would take."""
    plans = ((str(job.output.location), job.dry_run()) for job in jobs)
    if settings.as_json:
        print_json({"plans": [{"output": output, **asdict(plan)} for output, plan in plans]})
        return
    for output, plan in plans:
        click.echo(f"Output: {output}\n{Plan(**vars(plan))!r}")


def _list_options(settings: Settings) -> dict[str, Any]:
    names = ("memory", "threads", "scratch", "max_tile", "storage_options")
    given = {name: getattr(settings, name) for name in names}
    return given | {"progress": not settings.quiet, "report": False}


def make_session(settings: Settings, options: dict[str, Any]) -> Session:
    """Start a session with the flags' options, and those that `connect` gave."""
    imagined = ("workers",) if "workers" in options else ()
    return new_session("outcore", _list_options(settings) | options, also=imagined)


def _make_job(settings: Settings, target: Target, options: dict[str, Any]) -> Saving:
    session = make_session(settings, options)
    tensor, path, format, key, coords = target
    return saving(session, tensor, path, settings.overwrite, format, key, coords=coords)


def _check_paths(jobs: Sequence[Saving]) -> None:
    if len(jobs) == 1:
        return
    # Outputs are written one after another, so one could replace what a later one reads.
    taken = {data.location.path for data in inputs_of([j.root for j in jobs]) if data.location}
    for location in (job.output.location for job in jobs):
        if any(f"{path}/".startswith(f"{location.path}/") for path in taken):
            raise click.UsageError(f"{location} is an input or another output; use another path")
        taken.add(location.path)


@contextmanager
def connect(settings: Settings) -> Iterator[dict[str, Any]]:
    """Start or join the cluster that the flags ask for, and give the options that use it."""
    options: dict[str, Any] = {"client": False}
    with ExitStack() as stack:
        if settings.scheduler:
            options["client"] = stack.enter_context(clusters.join_cluster(settings.scheduler))
        elif workers := settings.workers:
            options["memory"] = memory = settings.memory or free_memory() // workers
            size = workers, settings.threads or 1, memory
            clusters.check_room(*size)
            if settings.dry_run:
                options["workers"] = workers
            else:
                options["client"] = stack.enter_context(clusters.local_cluster(*size))
                options["threads"] = None  # The workers have them now.
        if options["client"] and not settings.dry_run:
            settings.say(clusters.open_dashboard(options["client"]))
        yield options


def _save_in_order(
    settings: Settings, targets: Sequence[Target], options: dict[str, Any]
) -> list[Tensor]:
    """Save each target before those that are made from it, which then read it from its file."""
    order = {node: at for at, node in enumerate(ancestors(t.tensor._node for t in targets))}
    saved: dict[Node, Node] = {}
    results: dict[int, Tensor] = {}
    for at, target in sorted(enumerate(targets), key=lambda pair: order[pair[1].tensor._node]):
        root = target.tensor._node
        if saved:
            target = target._replace(tensor=Tensor(substitute([root], saved)[0]))
        job = _make_job(settings, target, options | {"report": settings.reports(len(targets))[at]})
        results[at] = save_in(job)
        if job.output.writer.keeps_dtype:
            saved[root] = results[at]._node
        settings.say(f"Saved {job.output.location}")
    return [results[at] for at in range(len(targets))]
