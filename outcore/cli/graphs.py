"""The command that runs a TensorFlow graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

import outcore as oc
from outcore.cli.flags import parse_shape
from outcore.cli.inputs import Input
from outcore.cli.settings import Settings, settings_flags


def _parse_pairs(context: Any, flag: click.Option, pairs: Sequence[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for name, equals, value in (pair.partition("=") for pair in pairs):
        if not name or not equals or not (value or flag.name == "shapes"):
            raise click.BadParameter(f"give {flag.metavar}")
        if name.removesuffix(":0") in values:
            raise click.BadParameter(f"{name} is given twice; leave one out")
        values[name.removesuffix(":0")] = value
    return values


def _pair_flag(flag: str, name: str, value: str, text: str, **settings: Any) -> Any:
    return click.option(
        flag,
        name,
        multiple=True,
        callback=_parse_pairs,
        metavar=f"NAME={value}",
        help=text,
        **settings,
    )


@click.command()
@click.argument("graph")
@_pair_flag("--input", "inputs", "PATH", "The file for a placeholder.")
@_pair_flag("--output", "outputs", "PATH", "A tensor to compute, and where it goes.", required=True)
@_pair_flag("--key", "keys", "KEY", "The array inside an input's file.")
@_pair_flag("--dtype", "dtypes", "DTYPE", "The dtype of a headerless input.")
@_pair_flag("--shape", "shapes", "SHAPE", "Its shape, such as x=1000x64.")
@settings_flags
def run(
    graph: str,
    inputs: dict[str, str],
    outputs: dict[str, str],
    keys: dict[str, str],
    dtypes: dict[str, str],
    shapes: dict[str, str],
    settings: Settings,
) -> None:
    """Run a frozen TensorFlow graph (.pb or .pbtxt).

    Repeat --input and --output for each tensor. To compute costly work that several outputs share
    only once, make it an output too.
    """
    from outcore.cli import jobs

    settings.clear_reports(len(outputs))
    if stray := sorted({*keys, *dtypes, *shapes} - set(inputs)):
        raise click.UsageError(f"{stray[0]} is not an input; add --input {stray[0]}=PATH")
    fed = {}
    for name, path in inputs.items():
        shape = parse_shape(shapes[name]) if name in shapes else None
        tensor = Input(path, keys.get(name), dtypes.get(name), shape).open(settings.storage_options)
        fed[name] = tensor.codes if isinstance(tensor, oc.QuantizedTensor) else tensor
    tensors = oc.import_graphdef(
        graph, fed, list(outputs), storage_options=settings.storage_options
    )
    jobs.save(settings, *map(jobs.Target, tensors, outputs.values()))
