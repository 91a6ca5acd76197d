"""The job that quantizes a whole model, from a safetensors file or a folder to another."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from outcore.base.errors import InvalidArgumentError, UnsupportedError
from outcore.graph.array.elementwise import cast, ufunc
from outcore.graph.core.leaves import Constant
from outcore.graph.core.node import Node
from outcore.graph.quantized.model import QuantizedModel, Recipe
from outcore.graph.quantized.ops import FLOAT32
from outcore.graph.reductions.op import reduce
from outcore.kernels.reductions.declared import MAX
from outcore.scheduling.disks import name_io_errors
from outcore.scheduling.jobs.outputs import Output
from outcore.scheduling.jobs.save import Notes, Saving
from outcore.scheduling.session import Session
from outcore.storage.files.locate import locate
from outcore.storage.files.location import Location
from outcore.storage.formats.registry import SAFETENSORS
from outcore.storage.formats.weights import compressed_tensors, model_folder, safetensors
from outcore.storage.formats.weights.model_folder import FolderWriter, ModelFolder
from outcore.storage.formats.weights.safetensors import Entry, Model
from outcore.storage.formats.weights.safetensors_writing import ModelWriter, Written

_FLOATS = "F16", "BF16", "F32", "F64"
_NOT_CODES = *_FLOATS, "BOOL", "I64", "U64", "C64"
_CODING_NAME = re.compile("scale|bias|zero")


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
    with name_io_errors():
        folder = None if safetensors.is_model(origin) else _read_folder(origin, scheme)
        model = safetensors.read_model(folder.weights if folder else origin)
        _check_output(origin, model, folder, location)
    entries = {name: entry for name, entry in model.entries.items() if entry.span}
    _check_patterns(model, scheme)
    chosen = _choose_tensors(origin, entries, scheme, folder is not None)
    written = [_describe(name, entry, scheme, name in chosen) for name, entry in entries.items()]
    tensors, peaks, recipes = list[Node](), list[Node](), list[Recipe]()
    for each, entry in zip(written, entries.values(), strict=True):
        tensor, recipe = _plan_tensor(each, entry, peaks)
        tensors.append(tensor)
        recipes.append(recipe)
    # Empty tensors have no part, and only the header lists them.
    written += [Written(n, e.kind, e.shape, 0) for n, e in model.entries.items() if not e.span]
    root = QuantizedModel(tuple(tensors), tuple(peaks), tuple(recipes))
    writer = _make_writer(tuple(written), model, folder, scheme)
    output = Output(location, None, root.shape, root.dtype, False, SAFETENSORS, writer)
    settings: tuple[Any, ...] = (writer.make_header(),)
    if isinstance(writer, FolderWriter):
        copied = tuple((path, repr(file.fingerprint())) for path, file in writer.companions.items())
        settings += repr(writer.config), copied
    return Saving(session, root, output, overwrite, Notes(settings=settings))


def _read_folder(origin: Location, scheme: Scheme) -> ModelFolder:
    if not origin.is_folder():
        raise UnsupportedError(
            f"quantize: {origin} is not a folder, and is not named as a model; give a model's "
            f"folder, or a file that ends in {' or '.join(safetensors.SUFFIXES)}"
        )
    folder = model_folder.read_folder(origin)
    if folder.config.get("quantization_config") or folder.config.get("quantization"):
        raise InvalidArgumentError(f"quantize: {origin} is quantized already; give the original")
    if (kind := folder.config.get("model_type")) not in compressed_tensors.MODEL_TYPES:
        raise UnsupportedError(
            f"quantize: the model_type of {origin} is {kind!r}, and transformers may take its "
            f"codes for weights; give {folder.weights} to get one file for oc.open. A folder is "
            f"written for {', '.join(compressed_tensors.MODEL_TYPES)}"
        )
    if scheme.axis != (-1 if scheme.block_size else 0):
        raise UnsupportedError(
            "quantize: transformers takes a scale for each row, or for blocks of a row; leave out "
            "--axis"
        )
    return folder


def _make_writer(
    written: tuple[Written, ...], model: Model, folder: ModelFolder | None, scheme: Scheme
) -> ModelWriter:
    if folder is None:
        return ModelWriter(written, model.metadata)
    coded = [each for each in written if each.axis is not None]
    common = math.gcd(*(each.shape[-1] for each in coded))
    for name, _, shape, *_ in coded:
        if shape[-1] % (scheme.block_size or 1):
            raise InvalidArgumentError(
                f"quantize: {name!r} has {shape[-1]} columns, and transformers takes only whole "
                f"blocks; give a --block-size that divides {common}"
            )
    entry = compressed_tensors.describe_quantization(
        folder.config["model_type"], (each.name for each in coded), scheme.block_size
    )
    config = folder.config | {"quantization_config": entry}
    return FolderWriter(written, {"format": "pt"} | model.metadata, config, folder.companions)


def _check_output(
    origin: Location, model: Model, folder: ModelFolder | None, location: Location
) -> None:
    is_named_as_file = location.name.lower().endswith(safetensors.SUFFIXES[0])
    if not location.is_local or is_named_as_file == (folder is not None):
        wanted = "of a folder, as the model is one" if folder else "that ends in .safetensors"
        raise UnsupportedError(
            f"quantize: the output is {location}; give a local path {wanted}"
            + ("" if folder else ", or give the model's folder to get a folder")
        )
    files = {origin, *(entry.file.location for entry in model.entries.values())}
    if folder:
        files |= {origin / model_folder.CONFIG, *(f.location for f in folder.companions.values())}
    if any(f"{each.resolve().path}/".startswith(f"{location.resolve().path}/") for each in files):
        raise InvalidArgumentError(
            f"quantize: {location} is or holds the model itself, which would be lost; use another "
            "path"
        )
    if not folder and any(map(model_folder.is_loaded_as_weights, (location, location.resolve()))):
        raise InvalidArgumentError(
            f"quantize: a library that loads models would take the codes in {location} for "
            "weights; for transformers, give folders: outcore quantize MODEL_FOLDER -o NEW_FOLDER. "
            "For one file, use a name such as model-int8.safetensors, outside any model's folder"
        )


def _choose_tensors(
    origin: Location, entries: dict[str, Entry], scheme: Scheme, is_folder: bool
) -> set[str]:
    """Return the names of the tensors to quantize."""
    if any(entry.coding for entry in entries.values()):
        raise InvalidArgumentError(f"quantize: {origin} is quantized already; give the original")
    chosen = {
        name
        for name, entry in entries.items()
        if entry.kind in _FLOATS
        and len(entry.shape) > 1
        and not any(_matches(name, pattern) for pattern in scheme.keep)
    }
    foreign = _find_foreign_layers(entries)
    if scales := sorted(name for name in chosen & foreign if _is_scale(name)):
        raise InvalidArgumentError(
            f"quantize: {origin} seems quantized already, and rounding its scales, such as "
            f"{scales[0]!r}, would spoil it; give the original, or pass --keep '*scale*' to copy "
            "those layers"
        )
    chosen -= foreign
    if is_folder:
        decoded = filter(compressed_tensors.is_decoded, chosen)
        chosen = {name for name in decoded if len(entries[name].shape) == 2}
    if not chosen:
        wanted = "the linear layers of its model_type" if is_folder else "float matrices"
        raise InvalidArgumentError(
            f"quantize: {origin} has nothing to quantize; give a model that has {wanted}, and do "
            "not keep them all"
        )
    return chosen


def _check_patterns(model: Model, scheme: Scheme) -> None:
    for pattern in scheme.keep:
        if not any(_matches(name, pattern) for name in model.entries):
            raise InvalidArgumentError(
                f"quantize: --keep {pattern} matches no tensor; `outcore info` lists their names"
            )


def _find_foreign_layers(entries: dict[str, Entry]) -> set[str]:
    """Return all tensors of the layers that hold another program's codes and scales."""
    layers = {name: name.rpartition(".")[0] for name in entries}
    coded = {layers[n] for n, e in entries.items() if e.kind not in _NOT_CODES and len(e.shape) > 1}
    coded &= {layers[name] for name in entries if _is_scale(name)}
    # Names without a dot are no layer, so there only the name tells what belongs to the codes.
    return {
        n for n, layer in layers.items() if layer in coded and (layer or _CODING_NAME.search(n))
    }


def _is_scale(name: str) -> bool:
    return "scale" in name.rpartition(".")[2]


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _describe(name: str, entry: Entry, scheme: Scheme, is_chosen: bool) -> Written:
    if not is_chosen:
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
