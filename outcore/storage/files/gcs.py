"""Objects in Google Cloud Storage."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from outcore.storage.files.remote import RemoteLocation


class GcsLocation(RemoteLocation):
    """A URL that gcsfs reaches."""

    needs = "gcsfs", "gcs"

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        with super()._translate_errors():
            try:
                yield
            except OSError as error:
                if str(error).startswith("Forbidden"):  # Only this text tells of gcsfs's 403.
                    raise PermissionError("the server denies access (HTTP 403)") from None
                raise
