"""What `segment-prod` and `convert` do with tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import click

import outcore as oc
from outcore.cli.settings import Settings

if TYPE_CHECKING:
    from outcore.cli.jobs import Target
    from outcore.storage.formats.tables.columns import Columns

REDUCTIONS = "prod", "sum", "mean", "min", "max"
SCANS = "cumprod", "cumsum", "cummin", "cummax"


class GroupedOp(NamedTuple):
    """A reduction or a scan of some columns of a table, by the labels in others."""

    path: str
    values: Sequence[str]
    by: Sequence[str]
    op: str
    skipna: bool
    dtype: str | None
    compare: str | None

    def describe(
        self, settings: Settings, output: str, format: str, options: dict[str, Any]
    ) -> Target:
        """Group the rows with the `options` of a run, and return the result with its labels."""
        from outcore.cli.jobs import Target

        source = _open_columns(settings, self.path, _as_key(self.values), self.skipna, self.dtype)
        data, by = _as_tensor(source), _as_key(self.by)
        ids, labels = oc.group_ids(
            self.path, by, compare=self.compare, blank_rows="skip", **options
        )
        quiet: dict[str, Any] = options | {"progress": False}
        self._tell_left_out(int((ids < 0).sum().compute(**quiet)), source)
        columns = {name: labels[name] for name in labels.dtype.names or ()} or {self.by[0]: labels}
        op = getattr(oc, f"unsorted_segment_{self.op}")
        result = op(data, ids, len(labels), skipna=self.skipna, dtype=self.dtype)
        coords = {name: (ids, each) if self.op in SCANS else each for name, each in columns.items()}
        names = [f"{name}_{self.op}" if name in coords else name for name in self.values]
        return Target(result, output, format, names, coords)

    def _tell_left_out(self, unlabelled: int, source: Columns) -> None:
        """Lost rows change the result, so this is printed even if the command is quiet."""
        if count := unlabelled + getattr(source.table, "skipped", 0):
            rows = source.shape[0] + count - unlabelled
            click.echo(f"Left out {count:,} of {rows:,} rows, which have no label", err=True)


def _as_key(names: Sequence[str]) -> Any:
    return names[0] if len(names) == 1 else list(names)


def _as_tensor(columns: Columns) -> oc.Tensor:
    from outcore.graph.core.leaves import Constant

    return oc.Tensor(Constant(columns))


def _open_columns(
    settings: Settings, path: str, key: Any, takes_nulls: bool = False, dtype: str | None = None
) -> Columns:
    from outcore.api.tables.files import open_columns
    from outcore.base.dtypes import as_dtype
    from outcore.scheduling.disks import name_io_errors
    from outcore.scheduling.options import resolve

    given = {name: getattr(settings, name) for name in ("scratch", "storage_options", "memory")}
    options = resolve("outcore", given | {"client": False})
    exact = dtype is None or as_dtype(dtype, "outcore").kind in "iub"
    with name_io_errors():
        columns = open_columns(path, key, False, options, "skip", exact)
        if takes_nulls and columns.dtype.kind != "f" and columns.table.has_nulls():
            columns = open_columns(path, key, True, options, "skip", exact)
    return columns


def save_grouped(settings: Settings, grouped: GroupedOp, output: str) -> None:
    """Save a grouped result, to a format that has a place for its labels."""
    from outcore.cli import jobs
    from outcore.storage.files.locate import locate
    from outcore.storage.formats.registry import TABLES, format_named_by

    format = format_named_by(locate(output, settings.storage_options))
    if format is None or format not in TABLES:
        raise click.UsageError(
            f"{output} has no place for labels; end it in .parquet, .csv or .tsv"
        )
    jobs.save_described(
        settings, lambda options: [grouped.describe(settings, output, format.name, options)]
    )


def open_triplets(
    settings: Settings, path: str, names: Sequence[str | None], shape: Any
) -> oc.Tensor:
    """Open the columns that hold a matrix's rows, columns and, if they are named, values."""
    if None in names[:2]:
        raise click.UsageError("a table of entries takes both --rows and --columns")
    vectors = [_as_tensor(_open_columns(settings, path, x)) for x in names if x is not None]
    options = oc.RunOptions(memory=settings.memory, client=False, progress=False, report=False)
    return oc.from_triplets(*vectors, shape=shape, **options)  # type: ignore[misc]
