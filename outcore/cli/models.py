"""The command that quantizes a model, and the list of a model's tensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from outcore.cli.flags import POSITIVE
from outcore.cli.settings import Settings, settings_flags

if TYPE_CHECKING:
    from outcore.storage.files.location import Location


@click.command()
@click.argument("model")
@click.option(
    "-o", "--output", required=True, metavar="PATH", help="A folder, or a .safetensors file."
)
@click.option(
    "--axis",
    type=click.Choice([0, -1]),
    help="The axis whose slices or blocks get a scale each; by default 0, and -1 for blocks.",
)
@click.option("--block-size", type=POSITIVE, metavar="N", help="A scale for every N elements.")
@click.option(
    "--keep", multiple=True, metavar="PATTERN", help="Copy these tensors, such as '*embed*'."
)
@settings_flags
def quantize(
    model: str,
    output: str,
    axis: int | None,
    block_size: int | None,
    keep: tuple[str, ...],
    settings: Settings,
) -> None:
    """Quantize a model to symmetric int8, and print each tensor's error.

    From a model's folder, this writes a folder that transformers loads through compressed-tensors,
    with its linear layers quantized. From a safetensors file or index, it writes one file for
    oc.open, in which every float tensor with two axes or more is codes beside a NAME_scale.
    """
    from outcore.api.quantized.models import Scheme, quantizing
    from outcore.cli import jobs
    from outcore.storage.formats.weights.model_folder import WEIGHTS

    if settings.dense:
        raise click.UsageError("a model has no sparse tensor; leave out --dense")
    scheme = Scheme((-1 if block_size else 0) if axis is None else axis, block_size, keep)

    def make_job(options: dict[str, Any]) -> Any:
        session = jobs.make_session(settings, options)
        return quantizing(session, model, output, scheme, settings.overwrite)

    make_job({"client": False})  # This checks the arguments, so that no cluster starts in vain.
    with jobs.connect(settings) as options:
        job = make_job(options | {"report": not settings.dry_run and (settings.report or False)})
        if settings.dry_run:
            jobs.print_plans(settings, [job])
            return
        job.run()
    settings.say(f"Saved {(saved := job.output.location)}")
    list_tensors(saved / WEIGHTS if saved.is_folder() else saved)


def describe_tensors(location: Location) -> list[dict[str, Any]]:
    """Return the facts of every tensor of a model, its scales included."""
    from outcore.storage.formats.weights.safetensors import read_model

    return [
        {"name": name, "dtype": entry.dtype_name, "shape": entry.shape, "bytes": len(entry.span)}
        | ({"relative_error": entry.coding["error"]} if entry.coding else {})
        for name, entry in sorted(read_model(location).entries.items())
    ]


def list_tensors(location: Location) -> None:
    """Print a line for each tensor of a model, with its error if outcore has quantized it."""
    from outcore.base.units import format_bytes
    from outcore.storage.formats.weights.safetensors import SCALE_SUFFIX, read_model

    entries = read_model(location).entries
    scales = {name + SCALE_SUFFIX for name, entry in entries.items() if entry.coding}
    lines = [["tensor", "dtype", "shape", "size", "relative error" if scales else ""]]
    for name, entry in sorted(entries.items()):
        if name not in scales:
            shown = name if name.isprintable() else repr(name)
            error = f"{entry.coding['error']:.3g}" if entry.coding else ""
            size = format_bytes(len(entry.span))
            lines.append([shown, entry.dtype_name, str(entry.shape), size, error])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())
    total = format_bytes(sum(len(entry.span) for entry in entries.values()))
    click.echo(f"{total} in all{', with the scales' if scales else ''}")
