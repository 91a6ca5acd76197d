"""Showing errors, signals and warnings as plain messages, in a shell's terms."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from outcore.base.redaction import without_secrets
from outcore.cli import signals
from outcore.cli.signals import Stopped

# The library's remedies are for Python. These are the same ones in a shell.
_REMEDIES = {
    "use oc.immutable_const": "give its dtype and shape (see --help)",
    "call .todense()": "pass --dense",
    "overwrite=True (--overwrite)": "--overwrite",
    "the same call or command": "the same command",
    "scratch=": "--scratch",
    'format="anndata"': "--format anndata",
    "saving with key=": "saving with --output-key",
    "without key=": "without --output-key",
    ", or save its .codes": "",
    "use oc.dequantize, or its .codes": "give plain values",
    "pass a.conj().mT": "use `outcore factor --triangle upper`",
    "; if only the diagonal is meant, oc.tril(oc.triu(a))": "",
    "pass oc.tril(a), and": "pass --triangle lower, and",
    "oc.triu(a) with lower=False": "--triangle upper",
    ". To draw samples from it, pass allow_singular=True": "",
    "use scipy.sparse.linalg": "use Python's scipy.sparse.linalg",
    "pass oc.tril(a)": "the factor is right too",
    "convert the data with .astype to": "store the data as",
    "decode=True": "--decode",
    "decode=False": "--no-decode",
}


class PlainFailures(click.Group):
    """A group of commands that end with one message and an exit status, not a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with signals.raise_stopped(), _print_warnings_plainly():
                return super().invoke(ctx)
        except (click.exceptions.Exit, BrokenPipeError):
            raise
        except (Exception, Stopped) as error:
            if isinstance(error, click.ClickException):  # click quotes the arguments as typed.
                error.message = without_secrets(error.message)  # type: ignore[misc]
            if report_failure := ctx.meta.get("report_failure"):
                report_failure(error)
            if ctx.params["traceback"] or isinstance(error, click.ClickException):
                raise
            failure = click.ClickException(_describe(error))
            failure.exit_code = error.status if isinstance(error, Stopped) else 1  # type: ignore[misc]
            raise failure from None


@contextmanager
def _print_warnings_plainly() -> Iterator[None]:
    """Print outcore's warnings without the Python file and line, which mean nothing in a shell."""
    show_others = warnings.showwarning

    def show(message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
        from outcore.base.errors import OutcoreWarning

        if issubclass(category, OutcoreWarning):
            click.echo(f"Warning: {_translate(str(message))}", err=True)
        else:
            show_others(message, category, *where, **more)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def _describe(error: BaseException) -> str:
    from outcore.base.errors import OutcoreError, OutcoreWarning

    text = without_secrets(str(error))
    if not isinstance(error, OutcoreError | OutcoreWarning | OSError | Stopped):
        text = f"unexpected {type(error).__name__}: {text}; `outcore --traceback ...` shows where"
    unstarted = ["Run the same command again to resume"] if isinstance(error, Stopped) else []
    return _translate(". ".join([text, *getattr(error, "__notes__", unstarted)]))


def _translate(text: str) -> str:
    for python, shell in _REMEDIES.items():
        text = text.replace(python, shell)
    return text
