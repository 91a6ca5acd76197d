"""The commands that look after files: info, verify and clean."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from outcore.cli.flags import storage_flag
from outcore.cli.inputs import Input, input_argument
from outcore.cli.models import list_tensors

if TYPE_CHECKING:
    from outcore.storage.files.location import Location
    from outcore.storage.source import Data
    from outcore.storage.tiles.store import TileStore


@click.command()
@input_argument("source", "PATH")
@storage_flag
def info(source: Input, storage_options: Any) -> None:
    """Describe a file from its metadata, or list the tensors of a model."""
    from outcore.scheduling.identity.identify import inputs_of
    from outcore.storage.files.locate import locate
    from outcore.storage.formats.safetensors import is_model

    if source == Input(source.path) and is_model(location := locate(source.path, storage_options)):
        list_tensors(location)
        return
    for data in inputs_of([source.open(storage_options)._node]):
        for name, value in _list_facts(data):
            click.echo(f"{name:<12}{value}")


def _list_facts(data: Data) -> Iterator[tuple[str, Any]]:
    import math

    from outcore.base.units import format_bytes
    from outcore.graph.linalg.cholesky.low_rank.records import is_low_rank, read_ranks
    from outcore.storage.source import Entries
    from outcore.storage.tiles.packed import RecordStore
    from outcore.storage.tiles.sparse import SparseStore
    from outcore.storage.tiles.store import TileStore

    yield "path", data.label
    factor, is_records = data.notes.get("factor"), isinstance(data, RecordStore)
    shape = (factor["size"],) * 2 if factor else data.shape
    yield "shape", shape
    yield "dtype", data.dtype.name
    has_ranks = isinstance(data, RecordStore) and is_low_rank(data.fields)
    layout = "low-rank" if has_ranks else "sparse" if data.sparse or is_records else "dense"
    yield "layout", f"{layout} Cholesky factor" if factor else layout
    yield "dense size", format_bytes(math.prod(shape) * data.dtype.itemsize)
    if has_ranks and (ranks := read_ranks(data)).size:
        yield "ranks", f"{ranks.mean():.1f} on average below the diagonal, at most {ranks.max()}"
    if isinstance(data, RecordStore) and not has_ranks:
        yield "entries", f"{data.fields.bounds_of('values').sum():,}"
    if isinstance(data, Entries) and data.sparse:
        yield "entries", f"at most {data.count:,}"
    if isinstance(data, SparseStore):
        yield "entries", f"{sum(map(data.entries_in, data.layout.tiles())):,}"
    if isinstance(data, TileStore):
        grid, stored = data.layout.grid, sum(1 for _ in data.layout.tiles())
        tiles = f"{stored:,} stored of {math.prod(grid.counts):,}, up to {grid.tile}"
        yield "tiles", f"{stored:,} records" if is_records else tiles
        yield "on disk", format_bytes(sum(stat.size for stat in data.location.files().values()))
    if scale := data.notes.get("quantized"):
        if "axis" in scale:
            group = f"block of {scale['block_size']}" if scale["block_size"] else "slice"
            yield "ranges", f"one for each {group} along axis {scale['axis']}, {scale['mode']}"
        else:
            yield "range", f"{scale['min']} to {scale['max']}, {scale['mode']}"
    if job := data.notes.get("job"):
        yield "written by", f"outcore {job['outcore']}"


@click.command()
@click.argument("path")
@storage_flag
def verify(path: str, storage_options: Any) -> None:
    """Check every chunk of a store that outcore wrote.

    Names each damaged chunk. The command that wrote the store then mends only those.
    """
    from outcore.scheduling.jobs import upkeep
    from outcore.storage.files.locate import locate

    location = locate(path, storage_options)
    store = _open_finished_store(location)
    faults, count = upkeep.verify(store, location), sum(1 for _ in store.layout.tiles())
    for fault in faults.values():
        click.echo(fault.partition(". Run `outcore verify`")[0])
    if faults:
        raise click.ClickException(
            f"{location} has damage in {len(faults):,} of {count:,} chunks; run the job that "
            "wrote it again to mend them"
        )
    click.echo(f"{location} is sound: {count:,} of {count:,} chunks pass their checksums")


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
def clean(path: str | None, dry_run: bool, storage_options: Any) -> None:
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
    found = False
    for place in {each.path: each for each in places}.values():
        for folder, size, outcome in upkeep.clean(place, options.storage_options, dry_run):
            click.echo(f"{folder} ({format_bytes(size)}): {outcome}")
            found = True
    if not found and not places[0].exists():
        raise click.ClickException(f"{places[0]} does not exist; check the path")
    if not found:
        click.echo("Nothing to clean")
