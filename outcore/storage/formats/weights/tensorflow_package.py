"""TensorFlow's memmapped packages: regions of bytes, a directory, and the directory's offset."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from outcore.base.errors import FormatError, InvalidArgumentError
from outcore.base.extras import require
from outcore.base.regions import Shape
from outcore.base.units import MiB
from outcore.storage.files.location import Location
from outcore.storage.files.ranged_file import open_ranged
from outcore.storage.files.unchanged import OpenedFile
from outcore.storage.formats.flat import FlatFile, record_flat, view_flat

PREFIX = "memmapped_package://"
GRAPH = f"{PREFIX}."
_LONGEST_DIRECTORY = 64 * MiB


class Package(NamedTuple):
    """A package's file, and the bytes of each of its regions."""

    file: OpenedFile
    regions: dict[str, range]

    def _find(self, name: str) -> range:
        if name not in self.regions:
            raise InvalidArgumentError(
                f"{self.file.location} has no region {name!r}; name one of its "
                f"{len(self.regions)}, such as {', '.join(list(self.regions)[:3])}"
            )
        return self.regions[name]

    def read(self, name: str) -> bytes:
        """Read a whole region."""
        span = self._find(name)
        with open_ranged(self.file.location, span.stop) as stream:
            stream.seek(span.start)
            return stream.read(len(span))

    def view(
        self, name: str, dtype: np.dtype, shape: Shape, offset: int = 0, fortran: bool = False
    ) -> FlatFile:
        """Return the array that starts `offset` bytes into a region."""
        span, needed = self._find(name), offset + math.prod(shape) * dtype.itemsize
        if needed > len(span):
            raise FormatError(
                f"{name} in {self.file.location} has {len(span)} bytes, but shape {shape} of "
                f"{dtype.name} needs {needed}; check the shape and the dtype"
            )
        return view_flat(self.file, dtype, shape, span.start + offset, fortran)


def _import_protobuf(module: str) -> Any:
    return require(f"google.protobuf.{module}", "graphdef", "Reading a TensorFlow package")


@cache
def _make_directory_class() -> Any:
    fields = [("offset", "TYPE_UINT64"), ("name", "TYPE_STRING"), ("length", "TYPE_UINT64")]
    element = [{"name": n, "number": at + 1, "type": kind} for at, (n, kind) in enumerate(fields)]
    listed = {"name": "element", "number": 1, "label": "LABEL_REPEATED", "type_name": ".Element"}
    messages = [{"name": "Element", "field": element}, {"name": "Directory", "field": [listed]}]
    describe_file = _import_protobuf("descriptor_pb2").FileDescriptorProto
    pool = _import_protobuf("descriptor_pool").DescriptorPool()
    pool.Add(describe_file(name="package.proto", syntax="proto3", message_type=messages))
    directory = pool.FindMessageTypeByName("Directory")
    return _import_protobuf("message_factory").GetMessageClass(directory)


def find_package(location: Location) -> Package | None:
    """Read a package's directory. Return None if the file does not end in one."""
    file = record_flat(location)
    end = file.stat.size - 8
    with open_ranged(location, file.stat.size) as stream:
        stream.seek(max(0, end))
        start = int.from_bytes(stream.read(8), "little")
        if not 0 < end - start <= _LONGEST_DIRECTORY:
            return None
        stream.seek(start)
        content = stream.read(end - start)
    try:
        elements = _make_directory_class().FromString(content).element
    except _import_protobuf("message").DecodeError:
        return None
    if not elements or not all(each.name.startswith(PREFIX) for each in elements):
        return None
    regions: dict[str, range] = {}
    for each in reversed(elements):
        # Early versions recorded no length, and let a region reach the next one.
        stop = each.offset + each.length if each.length else start
        if each.name in regions or not each.offset <= stop <= start:
            raise FormatError(
                f"{location}: the region {each.name!r} is listed twice, or overlaps what follows "
                "it; write the package again"
            )
        regions[each.name], start = range(each.offset, stop), each.offset
    return Package(file, regions)


def open_package(location: Location) -> Package:
    """Read a package's directory."""
    if (package := find_package(location)) is None:
        raise FormatError(f"{location} is not a whole memmapped package; check the path")
    return package
