"""A node's attributes as Python values."""

from __future__ import annotations

from typing import Any

from outcore.base.errors import FormatError, UnsupportedError
from outcore.graphdef.schema import TYPE_NAMES, Message, protobuf

_RENAMED = {"float": "float32", "double": "float64", "half": "float16"}
_SUPPORTED_TYPES = {*range(1, 7), *range(8, 20), 22, 23}
_REQUIRED: Any = object()


class Attributes:
    """A node's attributes. Reads are recorded, so that none is ignored by accident."""

    def __init__(self, node: Message) -> None:
        self._values = {each.key: each.value for each in node.attr if not each.key.startswith("_")}
        self._unread = set(self._values)

    def get(self, name: str, kind: str, default: Any = _REQUIRED) -> Any:
        """Read an attribute. `kind` is the field of AttrValue that must hold its value."""
        if name not in self._values:
            if default is _REQUIRED:
                raise FormatError(f"the attribute {name} is missing; export the graph again")
            return default
        self._unread.discard(name)
        if self._values[name].WhichOneof("kind") != kind:
            raise FormatError(f"the attribute {name} holds no `{kind}`; export the graph again")
        value = getattr(self._values[name], kind)
        return _DECODERS[kind](value) if kind in _DECODERS else value

    def check_all_read(self) -> None:
        """Refuse attributes that nothing has read, since they might change the result."""
        if self._unread:
            raise UnsupportedError(
                f"outcore does not know the attribute {', '.join(sorted(self._unread))}; remove "
                "it, or feed this node's result as an input"
            )


def dtype_name(number: int) -> str:
    """outcore's name for one of TensorFlow's DataType numbers."""
    name = TYPE_NAMES.get(number, f"number {number}")
    if number not in _SUPPORTED_TYPES:
        raise UnsupportedError(f"the dtype {name} is not supported; use a numeric one")
    plain = name.removeprefix("DT_").lower()
    return _RENAMED.get(plain, plain)


def shape_of(shape: Message) -> tuple[int, ...] | None:
    """The sizes of a shape, with -1 for an unknown one, or None if the rank is unknown."""
    for each in (shape, *shape.dim):
        check_nothing_dropped(each)
    return None if shape.unknown_rank else tuple(dim.size for dim in shape.dim)


def check_nothing_dropped(message: Message) -> None:
    """Refuse a message that has fields outside outcore's schema."""
    if unknown := protobuf("unknown_fields").UnknownFieldSet(message):
        raise FormatError(
            f"a {message.DESCRIPTOR.name} has field {unknown[0].field_number}, which outcore does "
            "not read; feed this node's result as an input"
        )


_DECODERS: dict[str, Any] = {
    "type": dtype_name,
    "shape": shape_of,
    "s": lambda text: text.decode(errors="surrogateescape"),
}
