"""Reading ranges of a remote file with few requests, and checking what the server sends."""

from __future__ import annotations

import errno
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from outcore.storage.files.location import RangeReader

# A batch of replies is held whole, and comes out of the margin of the budget.
_BATCH_BYTES, _BATCH_REQUESTS = 2**23 + 2**10, 32
JOINED_BYTES = 2**21 + 2**10  # Ranges that touch are joined into requests of up to this size.

Span = tuple[int, int | None]  # These are the start and the stop of a slice of the file.


class RemoteReader(RangeReader):
    """Joins ranges that touch, and sends several requests at once to a `RemoteLocation`."""

    def __init__(self, location: Any) -> None:
        self.location = location

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> Iterator[np.ndarray]:
        for batch in _batch_requests(ranges):
            spans = [(at, at + sum(lengths) if at >= 0 else None) for at, lengths in batch]
            replies: dict[Span, bytes] = {span: b"" for span in spans if span[0] == span[1]}
            self.location.request(partial(self._fetch_missing, spans, replies))
            for span, (_, lengths) in zip(spans, batch, strict=True):
                data = np.frombuffer(replies[span], np.uint8)
                yield from np.split(data, np.cumsum(lengths[:-1]))

    def _fetch_missing(
        self, spans: Sequence[Span], replies: dict[Span, bytes], fs: Any, path: str
    ) -> None:
        """Keep every good reply, so that a new attempt asks only for the others."""
        missing, faults = [span for span in spans if span not in replies], []
        starts, stops = [span[0] for span in missing], [span[1] for span in missing]
        found = self.location.fetch_ranges(fs, path, starts, stops) if missing else []
        for span, reply in zip(missing, found, strict=True):
            try:
                replies[span] = self._check_reply(reply, *span)
            except Exception as error:
                faults.append(error)
        if faults:
            raise faults[0]

    def _check_reply(self, reply: bytes | BaseException, start: int, stop: int | None) -> bytes:
        """Return the reply to a request for `file[start:stop]`, if it has the right length."""
        if isinstance(reply, BaseException):
            # Servers refuse a range that starts past the end, where a file gives no bytes.
            is_past = getattr(reply, "errno", None) == errno.EINVAL or find_status(reply) == 416
            if is_past and not self._measure(start, stop):
                return b""
            raise reply
        if len(reply) != (stop or 0) - start and len(reply) != (due := self._measure(start, stop)):
            raise OSError(f"the server sent {len(reply):,} bytes for a range of {due:,}")
        return reply

    def _measure(self, start: int, stop: int | None) -> int:
        return len(range(self.location.stat().size)[start:stop])


def find_status(error: BaseException | None) -> int | None:
    """Return the HTTP status that a client library's error carries, if any."""
    # These are aiohttp's, Azure's and gcsfs's names. aiohttp warns of the last one.
    found = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    return next((status for status in found if isinstance(status, int)), None)


def _batch_requests(ranges: Sequence[tuple[int, int]]) -> Iterator[list[tuple[int, list[int]]]]:
    """Yield batches of requests. Each request is an offset and the lengths that follow it."""
    batch: list[tuple[int, list[int]]] = []
    size, end = 0, None
    for offset, length in ranges:
        if batch and (size + length > _BATCH_BYTES or len(batch) == _BATCH_REQUESTS):
            yield batch
            batch, size, end = [], 0, None
        if offset == end and batch[-1][0] >= 0 and end - batch[-1][0] + length <= JOINED_BYTES:
            batch[-1][1].append(length)
        else:
            batch.append((offset, [length]))
        size, end = size + length, offset + length
    if batch:
        yield batch
