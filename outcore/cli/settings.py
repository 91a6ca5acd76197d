"""The flags of every command that computes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from pathlib import PurePath
from typing import Any

import click

from outcore.cli.flags import POSITIVE, gather_flags, json_flag, parse_size, storage_flag


@dataclass(frozen=True)
class Settings:
    """The values of the shared flags."""

    memory: int | None
    workers: int | None
    scheduler: str | None
    threads: int | None
    scratch: str | None
    max_tile: int | None
    storage_options: dict[str, Any] | None
    dense: bool
    overwrite: bool
    dry_run: bool
    report: str | None
    quiet: bool
    as_json: bool

    def __post_init__(self) -> None:
        if self.as_json and not self.dry_run:
            raise click.UsageError("--json goes with --dry-run; for a run, use --report FILE")
        if self.scheduler and (self.workers or self.threads):
            other = "--workers" if self.workers else "--threads"
            raise click.UsageError(f"--scheduler uses a cluster as it is; leave out {other}")

    def reports(self, count: int) -> list[str | None]:
        """Return the path of the report for each of `count` outputs."""
        if not self.report or count == 1:
            return [self.report] * count
        suffix = PurePath(self.report).suffix
        return [f"{self.report.removesuffix(suffix)}-{at + 1}{suffix}" for at in range(count)]

    def clear_reports(self, count: int) -> None:
        """Remove earlier reports, which would pass for this command's if it failed."""
        from outcore.display.report import Report
        from outcore.scheduling.options import Options

        for report in filter(None, () if self.dry_run else self.reports(count)):
            Report(Options(report=report, storage_options=self.storage_options))

    def report_failure(self, error: BaseException, arguments: Mapping[str, Any]) -> None:
        """Leave a report of a failure that came before any job, such as a missing input."""
        from outcore.display.watching import start_session
        from outcore.scheduling.jobs.outputs import check_report_outside
        from outcore.scheduling.options import Options
        from outcore.storage.files.locate import locate

        if not self.report or self.dry_run:
            return
        with suppress(Exception, type(error)):  # The error itself is about to be shown.
            report, first = (
                locate(p, self.storage_options) for p in (self.report, self.reports(2)[0])
            )
            # The report must not take the place of an input or an output, whichever was meant.
            for name, value in arguments.items():
                for text in value if isinstance(value, tuple) else [value]:
                    if isinstance(text, str) and text and name not in ("report", "scratch"):
                        check_report_outside(report, locate(text.rpartition("=")[2] or text))
            if not report.exists() and not first.exists():
                session = start_session(
                    Options(report=self.report, storage_options=self.storage_options)
                )
                session.is_resumable, output = None, arguments.get("output")
                with session.tell_failure(str(locate(output)) if isinstance(output, str) else None):
                    raise error

    def say(self, text: str) -> None:
        """Print a line on stderr, unless the command is quiet."""
        if not self.quiet:
            click.echo(text, err=True)


def _make_settings(**flags: Any) -> Settings:
    settings = Settings(**flags)
    settings.clear_reports(1)
    context = click.get_current_context()
    context.meta["report_failure"] = partial(settings.report_failure, arguments=context.params)
    return settings


def _count_flag(name: str, text: str) -> Any:
    return click.option(name, type=POSITIVE, metavar="N", help=text)


_FLAGS = [
    click.option(
        "--memory",
        type=parse_size,
        metavar="SIZE",
        help="The peak size of each worker or, with none, how far this process may grow.",
    ),
    _count_flag("--workers", "Start this many worker processes on this machine."),
    click.option("--scheduler", metavar="ADDRESS", help="Use a running Dask cluster."),
    _count_flag(
        "--threads", "Tasks at once in a process: one a core, or one in each of --workers."
    ),
    click.option("--scratch", metavar="PATH", help="Where intermediates go; beside the output."),
    _count_flag("--max-tile", "A cap on a tile's edge."),
    storage_flag,
    click.option("--dense", is_flag=True, help="Write a sparse result with its zeros."),
    click.option("--overwrite", is_flag=True, help="Replace the output, even if it is finished."),
    click.option("--dry-run", is_flag=True, help="Print the plan, and write nothing."),
    json_flag,
    click.option("--report", metavar="FILE", help="Write the run's figures as JSON, or as .html."),
    click.option("-q", "--quiet", is_flag=True, help="Print only results, warnings and errors."),
]
settings_flags = gather_flags(
    "settings", _make_settings, {f.name: f.name for f in fields(Settings)}, _FLAGS
)
