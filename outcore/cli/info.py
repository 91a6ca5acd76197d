"""The command that describes a file."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from outcore.cli.flags import json_flag, print_json, storage_flag
from outcore.cli.inputs import Input, input_argument
from outcore.cli.models import describe_tensors, list_tensors

if TYPE_CHECKING:
    from outcore.storage.source import Data


class _Fact(NamedTuple):
    """One line for people, and the same as `values` for programs."""

    name: str
    text: object
    values: dict[str, Any]


@click.command()
@input_argument("source", "PATH")
@storage_flag
@json_flag
def info(source: Input, storage_options: Any, as_json: bool) -> None:
    """Describe a file from its metadata, or list the tensors of a model."""
    from outcore.scheduling.identity.identify import inputs_of
    from outcore.storage.files.locate import locate
    from outcore.storage.formats.weights.safetensors import is_model

    if source == Input(source.path) and is_model(location := locate(source.path, storage_options)):
        print_json({"tensors": describe_tensors(location)}) if as_json else list_tensors(location)
        return
    found = [list(_list_facts(data)) for data in inputs_of([source.open(storage_options)._node])]
    if as_json:
        tensors = [{k: v for fact in facts for k, v in fact.values.items()} for facts in found]
        print_json({"tensors": tensors})
    else:
        click.echo("\n".join(f"{name:<12}{text}" for facts in found for name, text, _ in facts))


def _list_facts(data: Data) -> Iterator[_Fact]:
    from outcore.base.units import format_bytes
    from outcore.graph.linalg.cholesky.low_rank.records import is_low_rank, read_ranks
    from outcore.storage.source import Entries
    from outcore.storage.tiles.packed import RecordStore
    from outcore.storage.tiles.sparse import SparseStore
    from outcore.storage.tiles.store import TileStore

    yield _Fact("path", data.label, {"path": data.label})
    factor, is_records = data.notes.get("factor"), isinstance(data, RecordStore)
    shape = (factor["size"],) * 2 if factor else data.shape
    yield _Fact("shape", shape, {"shape": list(map(int, shape))})
    yield _Fact("dtype", data.dtype.name, {"dtype": data.dtype.name})
    has_ranks = isinstance(data, RecordStore) and is_low_rank(data.fields)
    layout = "low-rank" if has_ranks else "sparse" if data.sparse or is_records else "dense"
    text = f"{layout} Cholesky factor" if factor else layout
    yield _Fact("layout", text, {"layout": layout, "is_factor": bool(factor)})
    size = int(math.prod(shape)) * data.dtype.itemsize
    yield _Fact("dense size", format_bytes(size), {"dense_bytes": size})
    if has_ranks and (ranks := read_ranks(data)).size:
        text = f"{ranks.mean():.1f} on average below the diagonal, at most {ranks.max()}"
        yield _Fact("ranks", text, {"mean_rank": ranks.mean(), "highest_rank": int(ranks.max())})
    if isinstance(data, RecordStore) and not has_ranks:
        yield _count_entries(data.fields.bounds_of("values").sum())
    if isinstance(data, Entries) and data.sparse:
        yield _Fact("entries", f"at most {data.count:,}", {"most_entries": int(data.count)})
    if isinstance(data, SparseStore):
        yield _count_entries(sum(map(data.entries_in, data.layout.tiles())))
    if isinstance(data, TileStore):
        grid, stored = data.layout.grid, sum(1 for _ in data.layout.tiles())
        text = f"{stored:,} stored of {math.prod(grid.counts):,}, up to {grid.tile}"
        yield _Fact("tiles", f"{stored:,} records" if is_records else text, {"tiles": stored})
        if size := sum(stat.size for stat in data.location.files().values()):
            yield _Fact("on disk", format_bytes(size), {"stored_bytes": size})
    if scale := data.notes.get("quantized"):
        yield _describe_range(scale)
    if job := data.notes.get("job"):
        yield _Fact("written by", f"outcore {job['outcore']}", {"outcore": job["outcore"]})


def _count_entries(count: int) -> _Fact:
    return _Fact("entries", f"{count:,}", {"entries": int(count)})


def _describe_range(scale: dict[str, Any]) -> _Fact:
    if "axis" in scale:
        group = f"block of {scale['block_size']}" if scale["block_size"] else "slice"
        text = f"one for each {group} along axis {scale['axis']}, {scale['mode']}"
        return _Fact("ranges", text, {name: scale[name] for name in ("axis", "block_size", "mode")})
    text = f"{scale['min']} to {scale['max']}, {scale['mode']}"
    return _Fact("range", text, {name: scale[name] for name in ("min", "max", "mode")})
