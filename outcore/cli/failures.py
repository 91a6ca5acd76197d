"""Errors and signals as one message and an exit status."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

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
_STOPPING = (signal.SIGINT, signal.SIGTERM)


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.status = 128 + number


class PlainFailures(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _signals_raised():
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except (Exception, Stopped) as error:
            if ctx.params["traceback"]:
                raise
            failure = click.ClickException(_message(error))
            failure.exit_code = error.status if isinstance(error, Stopped) else 1  # type: ignore[misc]
            raise failure from None


@contextmanager
def _signals_raised() -> Iterator[None]:
    def stop(number: int, frame: Any) -> None:
        for each in _STOPPING:  # a second signal does not wait for the tidying up
            signal.signal(each, signal.SIG_DFL)
        raise Stopped(number)

    before = {number: signal.signal(number, stop) for number in _STOPPING}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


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
