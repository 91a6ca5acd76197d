"""The commands that make a factor, and solve with it."""

from __future__ import annotations

import click

import outcore as oc
from outcore.cli.inputs import Input, input_argument
from outcore.cli.ops import compute_figures, output_flag, save_target
from outcore.cli.settings import Settings, settings_flags


@click.command()
@click.option("-o", "--output", required=True, metavar="PATH", help="The factor's Zarr store.")
@click.option(
    "--ordering",
    type=click.Choice(["auto", "natural"]),
    default="auto",
    show_default=True,
    help="Whether to reorder a sparse matrix to reduce its fill.",
)
@click.option(
    "--tolerance",
    type=float,
    help="Keep a dense matrix's factor in low-rank tiles, to this accuracy, such as 1e-8.",
)
@click.option(
    "--triangle",
    type=click.Choice(["lower", "upper"]),
    help="Use only this triangle of the matrix, whatever the other one holds.",
)
@input_argument("matrix", "INPUT")
@settings_flags
def factor(
    matrix: Input,
    output: str,
    ordering: str,
    tolerance: float | None,
    triangle: str | None,
    settings: Settings,
) -> None:
    """Reorder and factor a matrix, for `solve`.

    The matrix is positive definite, and sparse or dense. Prints the log-determinant.
    """
    a = matrix.open(settings.storage_options)
    if triangle:
        a = oc.tril(a) if triangle == "lower" else oc.triu(a)
    lazy = oc.cho_factor(a, ordering, tolerance, lower=triangle != "upper")
    for saved in save_target(settings, lazy, output):
        click.echo(f"log-determinant: {compute_figures(settings, saved.logdet())[0]:.10g}")


@click.command()
@output_flag
@click.argument("path", metavar="FACTOR")
@input_argument("b", "B")
@settings_flags
def solve(path: str, b: Input, output: str, settings: Settings) -> None:
    """Solve A x = B, given what `factor` made of A.

    B is a vector or a matrix. Its rows and those of x are in the order of A.
    """
    saved = oc.open(path, storage_options=settings.storage_options)
    if not isinstance(saved, oc.Factor):
        raise click.UsageError(
            f"{path} holds a tensor, not a factor; run `outcore factor` on the matrix first"
        )
    save_target(settings, saved.solve(b.open(settings.storage_options)), output)
