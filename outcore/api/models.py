"""The job that quantizes a whole safetensors model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.graph.array.elementwise import cast, ufunc
from outcore.graph.array.model import QuantizedModel, Recipe
from outcore.graph.array.quantized import FLOAT32
from outcore.graph.array.reduce import reduce
from outcore.graph.core.leaves import Constant
from outcore.graph.core.node import Node
from outcore.kernels.reductions.declared import MAX
from outcore.scheduling.disks import name_io_errors
from outcore.scheduling.jobs.outputs import Output
from outcore.scheduling.jobs.save import Notes, Saving
from outcore.scheduling.session import Session
from outcore.storage.files.locate import locate
from outcore.storage.files.location import Location
from outcore.storage.formats import safetensors
from outcore.storage.formats.registry import SAFETENSORS
from outcore.storage.formats.safetensors import Entry, Model
from outcore.storage.formats.safetensors_writing import ModelWriter, Written

_FLOATS = "F16", "BF16", "F32", "F64"
_NOT_CODES = *_FLOATS, "BOOL", "I64", "U64", "C64"


class Scheme(NamedTuple):
    """How a model is quantized. `axis` is 0 or -1, and `keep` has patterns of names to copy."""

    axis: int = 0
    block_size: int | None = None
    keep: Sequence[str] = ()


def quantizing(session: Session, source: Any, path: Any, scheme: Scheme, overwrite: bool) -> Saving:
    """Check the arguments, and return the job, which has not started."""
    origin, location = (
        locate(p, session.options.storage_options, "quantize") for p in (source, path)
    )
    if not safetensors.is_model(origin):
        raise UnsupportedError(
            f"quantize: {origin} is not named as a model; give a file that ends in "
            f"{' or '.join(safetensors.SUFFIXES)}"
        )
    with name_io_errors():
        model = safetensors.read_model(origin)
    _check_output(model, location)
    entries = {name: entry for name, entry in model.entries.items() if entry.span}
    written = [_describe(name, entry, scheme) for name, entry in entries.items()]
    _check_choice(origin, model, written, scheme)
    tensors, peaks, recipes = list[Node](), list[Node](), list[Recipe]()
    for each, entry in zip(written, entries.values(), strict=True):
        tensor, recipe = _plan_tensor(each, entry, peaks)
        tensors.append(tensor)
        recipes.append(recipe)
    # Empty tensors have no part, and only the header lists them.
    written += [Written(n, e.kind, e.shape, 0) for n, e in model.entries.items() if not e.span]
    root = QuantizedModel(tuple(tensors), tuple(peaks), tuple(recipes))
    writer = ModelWriter(tuple(written), model.metadata)
    output = Output(location, None, root.shape, root.dtype, False, SAFETENSORS, writer)
    return Saving(session, root, output, overwrite, Notes(settings=(writer.make_header(),)))


def _check_output(model: Model, location: Location) -> None:
    if not location.is_local or not location.name.lower().endswith(safetensors.SUFFIXES[0]):
        raise UnsupportedError(
            f"quantize: the output is {location}; give a local path that ends in .safetensors"
        )
    files = {entry.file.location for entry in model.entries.values()}
    if location.resolve().path in {each.resolve().path for each in files}:
        raise InvalidArgumentError(
            f"quantize: {location} is the model itself, which would be lost; use another path"
        )


def _check_choice(origin: Location, model: Model, written: list[Written], scheme: Scheme) -> None:
    if any(entry.coding for entry in model.entries.values()):
        raise InvalidArgumentError(f"quantize: {origin} is quantized already; give the original")
    if scales := _find_foreign_scales(model, written):
        raise InvalidArgumentError(
            f"quantize: {origin} seems quantized already, and rounding its scales, such as "
            f"{scales[0]!r}, would spoil it; give the original, or pass --keep '*scale*'"
        )
    for pattern in scheme.keep:
        if not any(_matches(name, pattern) for name in model.entries):
            raise InvalidArgumentError(
                f"quantize: --keep {pattern} matches no tensor; `outcore info` lists their names"
            )
    if all(each.axis is None for each in written):
        raise InvalidArgumentError(
            f"quantize: {origin} has nothing to quantize; give a model that has float tensors "
            "with two axes or more, and do not keep them all"
        )


def _find_foreign_scales(model: Model, written: list[Written]) -> list[str]:
    """Return the tensors to be quantized that are named as scales, in a layer that holds codes."""
    layers = {
        name.rpartition(".")[0]
        for name, entry in model.entries.items()
        if entry.kind not in _NOT_CODES and len(entry.shape) > 1
    }
    names = (each.name.rpartition(".") for each in written if each.axis is not None)
    return [layer + dot + own for layer, dot, own in names if layer in layers and "scale" in own]


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _describe(name: str, entry: Entry, scheme: Scheme) -> Written:
    is_kept = any(_matches(name, pattern) for pattern in scheme.keep)
    if is_kept or entry.kind not in _FLOATS or len(entry.shape) < 2:
        return Written(name, entry.kind, entry.shape, len(entry.span))
    axis = scheme.axis % len(entry.shape)
    return Written(name, "I8", entry.shape, math.prod(entry.shape), axis, scheme.block_size)


def _plan_tensor(written: Written, entry: Entry, peaks: list[Node]) -> tuple[Node, Recipe]:
    """Return a tensor as a matrix or as bytes, and its recipe. Add to `peaks` if it needs them."""
    name, _, shape, size, axis, block_size = written
    if axis is None:
        return Constant(entry.view_bytes()), Recipe(name)
    rows, columns = (size // shape[-1], shape[-1]) if axis else (shape[0], size // shape[0])
    matrix: Node = Constant(entry.view((rows, columns)))
    matrix = cast(matrix, FLOAT32) if entry.kind == "F64" else matrix
    if block_size is not None:
        groups = (1, min(block_size, columns)) if axis else (min(block_size, rows), 1)
        return matrix, Recipe(name, groups)
    if axis == 0:
        return matrix, Recipe(name, (1, columns))
    peaks.append(reduce(ufunc(np.absolute, cast(matrix, FLOAT32)), MAX, 0))
    return matrix, Recipe(name, (rows, 1), len(peaks) - 1)
