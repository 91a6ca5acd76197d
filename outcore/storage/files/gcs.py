"""Objects in Google Cloud Storage."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from outcore.base.extras import require
from outcore.storage.files.remote import RemoteLocation


class GcsLocation(RemoteLocation):
    """A URL that gcsfs reaches."""

    def _open_filesystem(self) -> tuple[Any, str]:
        require("gcsfs", "gcs", f"Opening {self}")
        return super()._open_filesystem()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        with super()._translate_errors():
            try:
                yield
            except OSError as error:
                if str(error).startswith("Forbidden"):  # Only this text tells of gcsfs's 403.
                    raise PermissionError("the server denies access (HTTP 403)") from None
                raise
