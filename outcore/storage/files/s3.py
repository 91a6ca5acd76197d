"""Objects on S3, where each request has a price and a deletion can be denied for one key alone."""

from __future__ import annotations

import base64
import hashlib
import tempfile
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

import dask.config

from outcore.storage.files.remote import PART_BYTES, RemoteLocation

_LARGEST_REQUEST = 5 * 10**9  # S3 puts or copies a larger object only in parts.
_KEYS_PER_DELETION = 1000


class S3Location(RemoteLocation):
    """A URL that s3fs reaches."""

    needs = "s3fs", "s3"

    def _list_backend_options(self) -> dict[str, Any]:
        # With more concurrency, s3fs asks for a file's size before reading it.
        return {"max_concurrency": 1} | super()._list_backend_options()

    def _put_parts(self, parts: Iterable[Any]) -> None:
        """Gather the parts in a temporary file, so that they take one request and no memory."""
        digest = hashlib.md5(usedforsecurity=False)
        with tempfile.TemporaryFile(dir=dask.config.get("temporary-directory", None)) as file:
            for part in parts:
                digest.update(part)
                file.write(part)

            def send(fs: Any, path: str) -> None:
                # s3fs repeats a failed request without rewinding the file. The digest makes the
                # server refuse what is left of it.
                checks = {"ContentMD5": base64.b64encode(digest.digest()).decode()}
                file.seek(0)
                _call(fs, "put_object", path, Body=file, **checks)

            if file.tell() <= _LARGEST_REQUEST:
                self.request(send)
            else:
                file.seek(0)
                super()._put_parts(iter(partial(file.read, PART_BYTES), b""))

    def _copy(self, target: Self, size: int) -> None:
        def copy(fs: Any, path: str) -> None:  # s3fs would first ask for the size.
            bucket, key, _ = fs.split_path(path)
            source = {"Bucket": bucket, "Key": key}
            _call(fs, "copy_object", target._connect()[1], CopySource=source)

        if size <= _LARGEST_REQUEST:
            self.request(copy)
        else:
            super()._copy(target, size)

    def _remove(self, fs: Any, path: str) -> None:
        # s3fs's own `rm` drops the list of the keys that were not deleted.
        keys = [{"Key": name.partition("/")[2]} for name in fs.find(path)]
        for first in range(0, len(keys), _KEYS_PER_DELETION):
            batch = {"Objects": keys[first : first + _KEYS_PER_DELETION], "Quiet": True}
            reply = fs.call_s3("delete_objects", Bucket=fs.split_path(path)[0], Delete=batch)
            if codes := sorted({each.get("Code", "") for each in reply.get("Errors", ())}):
                kind = PermissionError if "AccessDenied" in codes else ConnectionError
                raise kind(f"objects could not be deleted ({', '.join(codes)}); allow deleting")


def _call(fs: Any, method: str, path: str, **arguments: Any) -> None:
    bucket, key, _ = fs.split_path(path)
    fs.call_s3(method, Bucket=bucket, Key=key, **fs.req_kw, **arguments)
