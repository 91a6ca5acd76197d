"""The commands that run one op from files to a file."""

from __future__ import annotations

import math
from typing import Any

import click

import outcore as oc
from outcore.cli import tables
from outcore.cli.flags import parse_format
from outcore.cli.inputs import Input, input_argument, open_pair
from outcore.cli.settings import Settings, settings_flags

output_flag = click.option(
    "-o",
    "--output",
    required=True,
    metavar="PATH",
    help="Zarr, or .npy, .bin, .mtx, .mtx.gz, .npz, .parquet, .csv or .tsv.",
)


def save_target(settings: Settings, *target: Any) -> list[Any]:
    """Save one result as the flags say, and return it in a list. A dry run returns nothing."""
    from outcore.cli import jobs

    return jobs.save(settings, jobs.Target(*target))


def compute_figures(settings: Settings, *scalars: oc.Tensor) -> list[float]:
    """Compute figures about a saved result in this process, outside the job's report."""
    given = {name: getattr(settings, name) for name in ("memory", "scratch", "storage_options")}
    values = oc.compute(*scalars, client=False, progress=False, report=False, **given)
    return [float(each) for each in values]


@click.command()
@output_flag
@input_argument("matrix", "INPUT")
@settings_flags
def cholesky(matrix: Input, output: str, settings: Settings) -> None:
    """Factor a positive definite matrix, or a batch.

    Writes the lower factor and prints the log-determinant. Only the lower triangle is read.
    """
    for factor in save_target(settings, oc.cholesky(matrix.open(settings.storage_options)), output):
        logs = oc.logdet(factor.real.astype("float64"))
        if not logs.ndim:
            click.echo(f"log-determinant: {compute_figures(settings, logs)[0]:.10g}")
        elif logs.size:
            low, high = compute_figures(settings, logs.min(), logs.max())
            click.echo(f"log-determinants of {logs.size:,} matrices: {low:.10g} to {high:.10g}")


@click.command()
@output_flag
@click.option("--transpose-a", is_flag=True, help="Use the transpose of A.")
@click.option("--transpose-b", is_flag=True, help="Use the transpose of B.")
@click.option("--a-is-sparse", is_flag=True, help="Zeros in A cancel NaN and infinity in B.")
@click.option("--b-is-sparse", is_flag=True, help="Zeros in B cancel NaN and infinity in A.")
@input_argument("a")
@input_argument("b")
@settings_flags
def sparse_matmul(a: Input, b: Input, output: str, settings: Settings, **switches: bool) -> None:
    """Multiply two matrices, skipping their zeros.

    For a Gram matrix, give one path twice with --transpose-a: only a triangle is computed.
    """
    operands = open_pair(a, b, settings.storage_options)
    save_target(settings, oc.sparse_matmul(*operands, **switches), output)


@click.command()
@output_flag
@click.option(
    "--num-segments",
    type=click.IntRange(min=0),
    metavar="N",
    help="The rows of the result; by default, the last id plus one.",
)
@click.option("--values", multiple=True, metavar="COLUMN", help="A table's column of numbers.")
@click.option("--by", multiple=True, metavar="COLUMN", help="A table's column of labels.")
@click.option(
    "--op",
    type=click.Choice([*tables.REDUCTIONS, *tables.SCANS]),
    default="prod",
    help="Another reduction, or a scan that gives a result for each row.",
)
@click.option(
    "--compare",
    type=click.Choice(["text", "value"]),
    help="Whether a table's labels such as 1.1 and 1.10 are two or one.",
)
@click.option("--skipna", is_flag=True, help="Leave out NaN and nulls.")
@click.option("--dtype", metavar="DTYPE", help="Convert the numbers to this dtype first.")
@input_argument("data")
@input_argument("ids", required=False)
@settings_flags
def segment_prod(
    data: Input, ids: Input, output: str, num_segments: int | None, settings: Settings, **how: Any
) -> None:
    """Multiply the rows that share an id or a label.

    IDS are sorted integers, one for each row of DATA. An id that does not occur gives 1.

    If DATA is a table, give --values and --by in place of IDS; each may be repeated. The rows may
    be in any order, and the output is a table with the labels beside the results.
    """
    values, by, op = how.pop("values"), how.pop("by"), how.pop("op")
    compare = how.pop("compare")
    if values or by:
        if not (values and by) or any((*ids, *data[1:])) or num_segments is not None:
            raise click.UsageError(
                "a table takes both --values and --by, and no IDS, --num-segments or --data-*"
            )
        grouped = tables.GroupedOp(data.path, values, by, op, compare=compare, **how)
        tables.save_grouped(settings, grouped, output)
        return
    if ids.path is None:
        raise click.UsageError("give IDS or, for a table, --values and --by")
    if compare:
        raise click.UsageError("IDS are integers, which have one spelling; leave out --compare")
    if num_segments is not None:
        if op in tables.SCANS:
            raise click.UsageError(f"{op} gives a result for each row; leave out --num-segments")
        how["num_segments"] = num_segments
    rows, labels = open_pair(data, ids, settings.storage_options)
    save_target(settings, getattr(oc, f"segment_{op}")(rows, labels, **how), output)


def _range_flag(name: str) -> Any:
    text = f"The values that codes 0 and 255 of a plain uint8 {name.upper()} stand for."
    return click.option(f"--{name}-range", type=(float, float), metavar="LO HI", help=text)


def _attach_range(tensor: oc.Tensor, bounds: tuple[float, float] | None, name: str) -> Any:
    flag, has_range = f"--{name}-range", isinstance(tensor, oc.QuantizedTensor)
    if tensor.dtype != "uint8":
        raise click.UsageError(
            f"{name.upper()} holds {tensor.dtype}; give quint8 codes, as oc.quantize makes them"
        )
    if has_range and bounds:
        raise click.UsageError(f"{name.upper()} carries its own range; leave out {flag}")
    if has_range:
        return tensor
    if not bounds or not all(map(math.isfinite, bounds)):
        raise click.UsageError(f"{name.upper()} has no range; give a finite {flag} LO HI")
    return oc.QuantizedTensor(tensor, *bounds)


@click.command()
@output_flag
@_range_flag("x")
@_range_flag("y")
@input_argument("x")
@input_argument("y")
@settings_flags
def quantized_mul(
    x: Input, y: Input, output: str, x_range: Any, y_range: Any, settings: Settings
) -> None:
    """Multiply two quint8 tensors into a qint32 one.

    Prints the result's range. Zarr also stores it; other formats hold the codes alone.
    """
    from outcore.scheduling.jobs.outputs import output_for
    from outcore.storage.files.locate import locate

    left, right = open_pair(x, y, settings.storage_options)
    product = oc.quantized_mul(
        _attach_range(left, x_range, "x"), _attach_range(right, y_range, "y")
    )
    place = output_for(product._node, locate(output, settings.storage_options), None, None)
    if save_target(settings, product if place.writer.is_store else product.codes, output):
        low, high = compute_figures(settings, product.min_range, product.max_range)
        click.echo(f"range: {low:.9g} {high:.9g}")


@click.command()
@input_argument("source", "IN")
@click.argument("output", metavar="OUT")
@click.option(
    "--format",
    type=parse_format,
    metavar="[zarr|npy|bin|mtx|anndata|npz|parquet|csv|tsv]",
    help="The output's format; by default, the one that its name says.",
)
@click.option("--output-key", metavar="NAME", help="Write a Zarr group with this one array.")
@click.option("--rows", metavar="COLUMN", help="In a table of entries, their rows, from 0.")
@click.option("--columns", metavar="COLUMN", help="Their columns. --shape may give the matrix's.")
@click.option("--values", metavar="COLUMN", help="Their values; by default, 1.")
@settings_flags
def convert(
    source: Input,
    output: str,
    format: str | None,
    output_key: str | None,
    settings: Settings,
    **entries: str | None,
) -> None:
    """Copy a tensor into another format, or make a sparse matrix from a table of its entries."""
    names = [entries[name] for name in ("rows", "columns", "values")]
    if not any(names):
        tensor = source.open(settings.storage_options)
    elif source.key or source.dtype or source.decode:
        raise click.UsageError("a table of entries takes no --key, --dtype or --decode")
    else:
        tensor = tables.open_triplets(settings, source.path, names, source.shape)
    save_target(settings, tensor, output, format, output_key)
