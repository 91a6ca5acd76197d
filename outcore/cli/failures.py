"""Errors and signals as one message and an exit status."""

from __future__ import annotations

from typing import Any

import click

from outcore.cli import signals
from outcore.cli.signals import Stopped

# The library's remedies are for Python. These are the same ones in a shell.
_REMEDIES = {
    "use oc.immutable_const": "give its dtype and shape (see --help)",
    "call .todense()": "pass --dense",
    "overwrite=True (--overwrite)": "--overwrite",
    "the same call or command": "the same command",
    "the same save": "the same command",
    "scratch=": "--scratch",
    ", or save its .codes": "",
    "use oc.dequantize, or its .codes": "give plain values",
}


class PlainFailures(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with signals.raised():
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except (Exception, Stopped) as error:
            if ctx.params["traceback"]:
                raise
            failure = click.ClickException(_message(error))
            failure.exit_code = error.status if isinstance(error, Stopped) else 1  # type: ignore[misc]
            raise failure from None


def _message(error: BaseException) -> str:
    from outcore.base.errors import OutcoreError

    text = str(error)
    if not isinstance(error, OutcoreError | OSError | Stopped):
        text = f"unexpected {type(error).__name__}: {text}; `outcore --traceback ...` shows where"
    unstarted = ["Run the same command again to resume"] if isinstance(error, Stopped) else []
    text = ". ".join([text, *getattr(error, "__notes__", unstarted)])
    for python, shell in _REMEDIES.items():
        text = text.replace(python, shell)
    return text
