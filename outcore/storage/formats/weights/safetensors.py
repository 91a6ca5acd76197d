"""Reading safetensors files, and the index of a model that is sharded over several."""

from __future__ import annotations

import difflib
import json
import math
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from outcore.base.dtypes import as_dtype
from outcore.base.errors import FormatError, InvalidArgumentError, UnsupportedError
from outcore.base.regions import Shape, ceil_div
from outcore.storage.files.location import Location
from outcore.storage.files.ranged_file import open_ranged
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.flat import FlatFile, record_flat, view_flat
from outcore.storage.source import check_shape

SUFFIXES = ".safetensors", ".safetensors.index.json"
METADATA = "__metadata__"
NOTES, FORMAT_VERSION = "outcore", 1  # This entry of the metadata describes quantized tensors.
SCALE_SUFFIX = "_scale"
LONGEST_HEADER = 100_000_000  # This is the format's own limit.
_DTYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool"},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "C64": "complex64",
}
_REMEDY = "download or write it again"


class Entry(NamedTuple):
    """One tensor of a file."""

    file: OpenedFile
    kind: str  # This is the format's name for the dtype.
    shape: Shape
    span: range  # These are its bytes in the file.
    coding: Mapping[str, Any] | None = None  # outcore recorded this when it quantized the tensor.

    @property
    def dtype_name(self) -> str:
        return _DTYPES.get(self.kind, self.kind)

    def view(self, shape: Shape | None = None) -> FlatFile:
        """Return the elements, in their own shape or in another of the same size."""
        dtype = as_dtype(_DTYPES[self.kind], str(self.file.location))
        return view_flat(self.file, dtype, self.shape if shape is None else shape, self.span.start)

    def view_bytes(self) -> FlatFile:
        """Return the bytes of a tensor of any dtype."""
        return view_flat(self.file, np.dtype("uint8"), (len(self.span),), self.span.start)


class Model(NamedTuple):
    """The tensors of a file or of all the shards of a model, and the text that describes them."""

    entries: dict[str, Entry]
    metadata: dict[str, str]


def is_model(location: Location) -> bool:
    """Whether this is named as a safetensors file or as an index."""
    return location.name.lower().endswith(SUFFIXES) and not location.is_folder()


def read_model(location: Location, key: str | None = None) -> Model:
    """Read the headers. With a `key`, shards that do not hold it are left alone."""
    if not location.name.lower().endswith(".json"):
        return _read_file(location)
    shards, model = _read_index(location), Model({}, {})
    if key is not None:
        key = _choose_key(location, shards, key)
        shards = {key: shards[key]}
    files = {name: _read_file(location.parent / name) for name in sorted(set(shards.values()))}
    for name, shard in shards.items():
        if name not in files[shard].entries:
            raise FormatError(f"{location} puts {name!r} in {shard}, which lacks it; {_REMEDY}")
    for shard, (entries, metadata) in files.items():
        model.entries.update({n: e for n, e in entries.items() if shards.get(n, shard) == shard})
        model.metadata.update(metadata)
    return model


def open_safetensors(location: Location, key: str | None) -> FlatFile:
    """Open one tensor in place. One that outcore has quantized carries its steps in its notes."""
    entries = read_model(location, key).entries
    key = _choose_key(location, entries, key)
    entry = entries[key]
    if entry.kind not in _DTYPES:
        raise UnsupportedError(
            f"{location}: {key!r} has the dtype {entry.kind}, which outcore does not compute "
            f"with; convert it to one of {', '.join(_DTYPES)}"
        )
    data = entry.view()
    if entry.coding is not None:
        grouping = {name: entry.coding[name] for name in ("axis", "block_size")}
        steps = entries[key + SCALE_SUFFIX].view()
        data.notes = {
            "quantized": {"mode": "SCALED", "narrow_range": True, "steps": steps, **grouping}
        }
    return data


def shape_scales(shape: Shape, axis: int, block_size: int | None) -> Shape:
    """Return the shape of a quantized tensor's scales, which have as many axes as it has."""
    if block_size is None:
        return tuple(size if at == axis else 1 for at, size in enumerate(shape))
    return (*shape[:axis], ceil_div(shape[axis], block_size), *shape[axis + 1 :])


def _choose_key(location: Location, names: Mapping[str, Any], key: str | None) -> str:
    if key is None and len(names) == 1:
        return next(iter(names))
    if key is not None and key in names:
        return key
    # A key has lost any slashes at its ends on the way here.
    if len(found := [name for name in names if name.strip("/") == key]) == 1:
        return found[0]
    near = difflib.get_close_matches(key or "", names, 3, 0) if key else list(names)[:3]
    fault = f"has no tensor {key!r}" if key else f"holds {len(names):,} tensors"
    examples = f", such as {', '.join(map(repr, near))}" if near else ""
    raise InvalidArgumentError(
        f"{location} {fault}; give a key that `outcore info` lists{examples}"
    )


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a name occurs twice")
    return found


def parse_object(text: bytes | str, what: str) -> dict[str, Any]:
    """Parse the JSON of a model's file, which `what` names."""
    try:
        if not isinstance(found := json.loads(text, object_pairs_hook=_refuse_repeats), dict):
            raise ValueError("it is not an object")
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{what} is not sound JSON ({error}); {_REMEDY}") from None
    return found


def _read_index(location: Location) -> dict[str, str]:
    if (size := record_flat(location).stat.size) > LONGEST_HEADER:
        raise FormatError(f"{location} has {size:,} bytes, too many for an index; {_REMEDY}")
    shards = parse_object(location.read_bytes(), str(location)).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(each, str) for each in shards.values()):
        raise FormatError(f"{location} has no weight_map from tensors to files; {_REMEDY}")
    for shard in set(shards.values()):
        path = PurePosixPath(shard)
        if path.is_absolute() or ".." in path.parts or not shard.isprintable():
            raise FormatError(f"{location} names {shard!r}; name only files in the index's folder")
    return shards


def _read_file(location: Location) -> Model:
    file = record_flat(location)
    with open_ranged(location, size := file.stat.size) as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > min(size - 8, LONGEST_HEADER):
            raise FormatError(
                f"{location} is not a whole safetensors file: it has {size:,} bytes, and claims a "
                f"header of {length:,}; {_REMEDY} (with Git, run `git lfs pull`)"
            )
        header = parse_object(stream.read(length), f"the header of {location}")
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise FormatError(f"{location}: {METADATA} holds something other than text; {_REMEDY}")
    entries = {name: _parse_entry(file, name, each, 8 + length) for name, each in header.items()}
    end = 8 + length
    for name, entry in sorted(entries.items(), key=lambda e: (e[1].span.start, e[1].span.stop)):
        if entry.span.start != end:
            raise FormatError(f"{location}: {name!r} overlaps a tensor or leaves a gap; {_REMEDY}")
        end = entry.span.stop
    if end != size:
        raise FormatError(
            f"{location} has {size:,} bytes, and its header claims {end:,}; {_REMEDY}"
        )
    if NOTES in metadata:
        _attach_codings(location, entries, metadata[NOTES])
    return Model(entries, metadata)


def _parse_entry(file: OpenedFile, name: str, fields: Any, base: int) -> Entry:
    where = f"{file.location}: {name!r}"
    match fields:
        case {"dtype": str(kind), "shape": list(sizes), "data_offsets": [int(start), int(stop)]}:
            shape = tuple(sizes)
        case _:
            raise FormatError(f"{where} lacks a dtype, a shape or two offsets; {_REMEDY}")
    check_shape(shape, np.dtype("uint8"), where)
    is_sound = 0 <= start <= stop
    if kind in _DTYPES:
        is_sound &= stop - start == math.prod(shape) * as_dtype(_DTYPES[kind], where).itemsize
    if not is_sound:
        raise FormatError(
            f"{where} is {kind} of shape {shape}, which does not match its bytes {start} to "
            f"{stop}; {_REMEDY}"
        )
    return Entry(file, kind, shape, range(base + start, base + stop))


def _attach_codings(location: Location, entries: dict[str, Entry], text: str) -> None:
    notes = parse_object(text, f"the {NOTES} entry of {location}")
    if notes.get("format") != FORMAT_VERSION or not isinstance(notes.get("tensors"), dict):
        raise FormatError(
            f"{location} is quantized in format {notes.get('format')!r}, and this outcore reads "
            f"format {FORMAT_VERSION}; upgrade outcore"
        )
    for name, coding in notes["tensors"].items():
        # Another program may have dropped or converted a tensor, and kept the metadata.
        if name not in entries or entries[name].kind != "I8":
            continue
        if not _has_scales(entries[name].shape, coding, entries.get(name + SCALE_SUFFIX)):
            raise FormatError(
                f"{location}: {name!r} is quantized, and {name + SCALE_SUFFIX!r} is missing or "
                "does not fit it; quantize the model again"
            )
        entries[name] = entries[name]._replace(coding=coding)


def _has_scales(shape: Shape, coding: Any, scales: Entry | None) -> bool:
    match coding:
        case {"axis": int(axis), "block_size": int() | None as size, "error": float()} if (
            scales and 0 <= axis < len(shape) and (size is None or size > 0)
        ):
            return (scales.kind, scales.shape) == ("F32", shape_scales(shape, axis, size))
    return False
