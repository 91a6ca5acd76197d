"""The command that tells how far a job is."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

from outcore.cli.flags import json_flag, print_json, storage_flag


@click.command()
@click.argument("output")
@storage_flag
@json_flag
def status(output: str, storage_options: Any, as_json: bool) -> None:
    """Tell how far the job that writes OUTPUT is.

    It reads the job's folder, and so works on any host that sees it, with no cluster.
    """
    from outcore.display.wording import printable
    from outcore.scheduling.jobs.status import read_status
    from outcore.storage.files.locate import locate
    from outcore.storage.files.location import JOB_SUFFIX

    location = locate(output.rstrip("/").removesuffix(JOB_SUFFIX), storage_options)
    found = read_status(location, storage_options)
    if as_json:
        print_json(found)
        return
    for name, value in _list_lines(found):
        click.echo(f"{name:<12}{printable(value)}")


def _list_lines(found: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from outcore.display import wording

    yield "output", found["output"]
    yield "status", found["status"]
    if found["tiles"] is None:
        return
    if found["fraction"] is not None:
        left = found["seconds_left"]
        rest = f", about {wording.duration(left)} left" if left else ""
        yield "done", f"{int(100 * found['fraction'])}%{rest}"
    yield "tiles", f"{found['tiles']:,} committed"
    if found["updated"]:
        yield "last heard", f"{found['updated']}, from process {found['pid']} on {found['host']}"
    if found["error"]:
        yield "error", found["error"]
    if found["status"] not in ("planning", "running"):
        effect = "resumes it" if found["resumable"] else "cannot use these tiles"
        yield "rerun", f"the same call or command {effect}"
