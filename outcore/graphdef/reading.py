"""Reading the nodes of a .pb or .pbtxt file."""

from __future__ import annotations

import textwrap
from typing import Any

from outcore.base.errors import FormatError, MissingFileError
from outcore.graphdef.schema import SKIPPED, Message, graph_class, protobuf
from outcore.scheduling.disks import name_io_errors
from outcore.storage.files.location import Location
from outcore.storage.formats.weights.tensorflow_package import GRAPH, Package, find_package

_FREEZE = "give a frozen GraphDef (a SavedModel has to be frozen first), named .pbtxt if it is text"


def read_nodes(location: Location) -> tuple[dict[str, Message], Package | None]:
    """Parse a graph's file. Return its nodes by name, and the package if the file is one."""
    with name_io_errors():
        if not location.exists():
            raise MissingFileError(f"{location} does not exist; check the path")
        if location.is_folder():
            raise FormatError(f"{location} is a folder; {_FREEZE}")
        package = None if location.is_special() else find_package(location)
        content = package.read(GRAPH) if package else location.read_bytes()
    parse = _parse_text if location.name.lower().endswith(".pbtxt") else _parse_binary
    nodes: dict[str, Message] = {}
    for node in parse(content, location).node:
        if nodes.setdefault(node.name, node) is not node:
            raise FormatError(f"{location} has two nodes named {node.name!r}; rename one")
    if not nodes:
        raise FormatError(f"{location} holds no nodes; {_FREEZE}")
    return nodes, package


def _parse_binary(content: bytes, location: Location) -> Message:
    try:
        return graph_class().FromString(content)
    except protobuf("message").DecodeError:
        raise FormatError(f"{location} is not a whole binary GraphDef; {_FREEZE}") from None


def _parse_text(content: bytes, location: Location) -> Message:
    text_format = protobuf("text_format")

    # The public switch skips every unknown field, so a misspelt `float_val` would read as zeros.
    class Parser(text_format._Parser):  # type: ignore[name-defined]
        def _MergeField(self, tokenizer: Any, message: Message) -> None:
            self.allow_unknown_field = tokenizer.token in SKIPPED.get(message.DESCRIPTOR.name, ())
            super()._MergeField(tokenizer, message)

    try:
        return Parser().ParseLines(content.decode("utf-8-sig").split("\n"), graph_class()())
    except UnicodeDecodeError:
        raise FormatError(
            f"{location} is not UTF-8 text; save it as UTF-8, or name it .pb if it is binary"
        ) from None
    except (text_format.ParseError, ValueError, RecursionError) as error:
        fault = textwrap.shorten(str(error), 300)  # The quoted line may hold a whole tensor.
        raise FormatError(f"{location} is not a text GraphDef; repair line {fault}") from None
