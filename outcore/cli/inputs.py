"""An input file, and the flags that say how to read it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from outcore.cli.flags import Decorator, gather_flags, parse_shape

if TYPE_CHECKING:
    from outcore.api.tensor import Tensor


class Input(NamedTuple):
    """An input's path, with its key or, if it has no header, its dtype and shape."""

    path: str
    key: str | None = None
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    decode: bool | None = None

    def open(self, storage_options: Mapping[str, Any] | None) -> Tensor:
        """Open the input as a tensor."""
        from outcore.api import sources

        if self.dtype is None and self.shape is None:
            return sources.open(
                self.path, self.key, decode=self.decode, storage_options=storage_options
            )
        if self.dtype is None or self.shape is None or self.key is not None:
            raise click.UsageError("a headerless input takes both a dtype and a shape, and no key")
        if self.decode:
            raise click.UsageError("a headerless input has nothing to decode; leave that flag out")
        if self.path.lower().endswith(".npy"):
            raise click.UsageError("a .npy file has a header; leave out its dtype and shape")
        return sources.immutable_const(
            self.path, self.dtype, self.shape, storage_options=storage_options
        )


def open_pair(
    first: Input, second: Input, storage_options: Mapping[str, Any] | None
) -> tuple[Tensor, Tensor]:
    """Open two inputs. The same one twice is one tensor, so `x.T @ x` is seen as symmetric."""
    from outcore.storage.files.locate import locate

    tensor = first.open(storage_options)
    paths = {locate(each.path, storage_options).path for each in (first, second)}
    same = len(paths) == 1 and first._replace(path=second.path) == second
    return tensor, tensor if same else second.open(storage_options)


def input_argument(name: str, shown: str | None = None, required: bool = True) -> Decorator:
    """Add the argument `name`, with the flags `--name-key`, `--name-dtype` and so on.

    A command's only input gives the name that help shows as `shown`, and gets `--key` and so on.
    """
    prefix, label = ("--", shown) if shown else (f"--{name}-", name.upper())
    fields = {field: f"{name}_{field}" for field in Input._fields}

    def flag(field: str, text: str, **settings: Any) -> Decorator:
        return click.option(
            prefix + field, fields[field], metavar=field.upper(), help=text, **settings
        )

    flags = [
        click.argument(
            fields["path"], metavar=label if required else f"[{label}]", required=required
        ),
        flag("key", f"The array inside {label}, such as layers/counts."),
        flag("dtype", f"The dtype of a headerless {label}."),
        flag("shape", "Its shape, such as 1000x64.", type=parse_shape),
        click.option(
            f"{prefix}decode/{prefix}no-decode",
            fields["decode"],
            default=None,
            help="Make its missing integers NaN too, or read its packed numbers as stored.",
        ),
    ]
    return gather_flags(name, Input, fields, flags)
