"""The commands that look after files: verify and clean."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from outcore.cli.flags import json_flag, print_json, storage_flag

if TYPE_CHECKING:
    from outcore.storage.files.location import Location
    from outcore.storage.tiles.store import TileStore


@click.command()
@click.argument("path")
@storage_flag
@json_flag
def verify(path: str, storage_options: Any, as_json: bool) -> None:
    """Check every chunk of a store that outcore wrote.

    Names each damaged chunk. The command that wrote the store then repairs only those.
    """
    from outcore.scheduling.jobs import upkeep
    from outcore.storage.files.locate import locate

    location = locate(path, storage_options)
    store = _open_finished_store(location)
    faults, count = upkeep.verify(store, location), sum(1 for _ in store.layout.tiles())
    texts = {store.name(at): t.partition(". Run `outcore verify`")[0] for at, t in faults.items()}
    if as_json:
        print_json({"path": str(location), "chunks": count, "damaged": texts})
    elif faults:
        click.echo("\n".join(texts.values()))
    else:
        click.echo(f"{location} is sound: {count:,} of {count:,} chunks pass their checksums")
    if faults:
        raise click.ClickException(
            f"{location} has damage in {len(faults):,} of {count:,} chunks; run the job that "
            "wrote it again to repair them"
        )


def _open_finished_store(location: Location) -> TileStore:
    from outcore.storage.files.location import JOB_SUFFIX
    from outcore.storage.tiles.metadata import open_store, read_document

    if location.is_folder():
        # Saving with a key makes a group around one array.
        is_group = (read_document(location) or {}).get("node_type") == "group"
        names = location.children() if is_group else []
        stores = list(filter(None, map(open_store, [location, *(location / n for n in names)])))
        if len(stores) == 1:
            return stores[0]
        if stores:
            raise click.ClickException(f"{location} holds {len(stores)} stores; verify each")
    if location.with_suffix(JOB_SUFFIX).exists() or location.name.endswith(JOB_SUFFIX):
        raise click.ClickException(
            f"{location} is unfinished; run the job that writes it again to resume it"
        )
    if not location.exists():
        raise click.ClickException(f"{location} does not exist; check the path")
    raise click.ClickException(
        f"{location} is not a finished Zarr store that outcore wrote, so it has no checksums to "
        "verify; `outcore convert` makes a copy that has"
    )


@click.command()
@click.argument("path", required=False)
@click.option("--dry-run", is_flag=True, help="List what would go, and remove nothing.")
@storage_flag
@json_flag
def clean(path: str | None, dry_run: bool, storage_options: Any, as_json: bool) -> None:
    """Remove what unfinished jobs left behind.

    PATH is a job's output, or a folder to look in: by default this one and the scratch folder.
    Running jobs, finished results and other files are left alone.
    """
    from outcore.base.units import format_bytes
    from outcore.scheduling.jobs import upkeep
    from outcore.scheduling.options import resolve
    from outcore.scheduling.workspace import scratch_root
    from outcore.storage.files.locate import locate

    options = resolve("clean", {"storage_options": storage_options, "client": False})
    places = [
        locate(path or ".", options.storage_options),
        *([] if path else [scratch_root(options)]),
    ]
    found = []
    for place in {each.path: each for each in places}.values():
        for folder, size, outcome in upkeep.clean(place, options.storage_options, dry_run):
            found.append({"path": str(folder), "bytes": size, "outcome": outcome})
            if not as_json:
                click.echo(f"{folder} ({format_bytes(size)}): {outcome}")
    if not found and not places[0].exists():
        raise click.ClickException(f"{places[0]} does not exist; check the path")
    if as_json:
        print_json({"folders": found})
    elif not found:
        click.echo("Nothing to clean")
