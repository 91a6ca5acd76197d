"""A running job's note of how far it is, which any host can read from the job's folder."""

from __future__ import annotations

import json
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from outcore.base.errors import FormatError, InputChangedError, MissingFileError
from outcore.base.hosts import is_alive
from outcore.base.redaction import without_secrets
from outcore.base.version import __version__
from outcore.scheduling.jobs.job import Job, describe_process
from outcore.scheduling.session import Session
from outcore.scheduling.workspace import STATUS
from outcore.storage.files.location import Location

FORMAT_VERSION = 1
NOTE_SECONDS = (1.0, 5.0)  # These are the waits before the first note, and before each later one.
# A job that is silent for longer is taken to be dead. This leaves room for hosts' clocks to differ.
SILENT_SECONDS = 60
_NOTHING_KNOWN = dict.fromkeys(
    ("fraction", "seconds_left", "tasks", "tasks_done", "error", "host", "pid", "updated")
)
_running: list[Job] = []


@contextmanager
def keep_status(job: Job, session: Session) -> Iterator[None]:
    """Write the job's status now and then from another thread, and once more if it fails."""
    ended = threading.Event()

    def write(error: BaseException | None = None) -> None:
        with suppress(OSError, FormatError):  # A note must never fail its job.
            if job.is_still_ours():
                note = _describe(session, error) | {"owner": job.manifest.get("owner")}
                job.folder.put(STATUS, [json.dumps(note, indent=1).encode()])

    def repeat() -> None:
        pause = NOTE_SECONDS[0]
        while not ended.wait(pause):
            write()
            pause = NOTE_SECONDS[1]

    thread, failure = threading.Thread(target=repeat, name="outcore-status", daemon=True), None
    thread.start()
    _running.append(job)
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        _running.remove(job)
        ended.set()
        thread.join()
        if failure is not None:
            write(failure)


def _describe(session: Session, error: BaseException | None) -> dict[str, Any]:
    note: dict[str, Any] = _NOTHING_KNOWN | {
        "format_version": FORMAT_VERSION,
        "status": "running" if session.progress else "planning",
        **describe_process(),
    }
    if progress := session.progress:
        note |= {
            n: getattr(progress, n) for n in ("fraction", "seconds_left", "tasks", "tasks_done")
        }
    if error is not None:
        status, text = session.describe_failure(error)
        note |= {"status": status, "error": without_secrets(text, session.options.storage_options)}
        note["is_stale"] = isinstance(error, InputChangedError)
    return note


def read_status(output: Location, storage_options: Any) -> dict[str, Any]:
    """Say how far the job for `output` is. Nothing is locked or written."""
    job = Job(output.resolve(), storage_options)
    job.manifest = manifest = job.read()
    found: dict[str, Any] = {"output": str(output), **_NOTHING_KNOWN}
    if "identity" not in manifest:
        if not output.exists() or output.is_empty_folder():
            raise MissingFileError(f"there is no job and no result at {output}; check the path")
        status = "damaged" if "damaged" in manifest else "finished"
        return found | {"status": status, "fraction": 1.0, "tiles": None, "resumable": None}
    note = _read_latest_note(job, manifest)
    found |= {name: note.get(name) for name in _NOTHING_KNOWN}
    status = note.get("status", "stopped")
    if status in ("planning", "running") and not _shows_life(note):
        status, found["seconds_left"] = "stopped", None
    is_stale = note.get("is_stale") or manifest["identity"].get("untracked")
    is_resumable = manifest.get("outcore") == __version__ and not is_stale
    return found | {"status": status, "tiles": job.count_tiles(), "resumable": is_resumable}


def is_running(job: Job) -> bool:
    """Whether a run of the job shows signs of life. Where there are no locks, only this tells."""
    note = _read_latest_note(job, manifest := job.read())
    # The storage may have failed before a run of this process could note that it had.
    if (note.get("host"), note.get("pid")) == (socket.gethostname(), os.getpid()):
        return any(each.manifest.get("owner") == manifest.get("owner") for each in _running[:])
    return note.get("status") in ("planning", "running") and _shows_life(note)


def _read_latest_note(job: Job, manifest: dict[str, Any]) -> dict[str, Any]:
    note = (job.folder / STATUS).read_json()
    if note.get("format_version", 0) > FORMAT_VERSION:
        raise FormatError(f"{job.folder} was made by a newer outcore; upgrade to use it")
    if note.get("owner") == manifest.get("owner"):
        return note
    start = manifest.get("adopted")  # An earlier run wrote the note, or none has yet.
    return {"fraction": note.get("fraction")} | ({"status": "planning", **start} if start else {})


def _shows_life(note: dict[str, Any]) -> bool:
    if note["host"] == socket.gethostname() and not is_alive(note["pid"]):
        return False
    silence = datetime.now(UTC) - datetime.fromisoformat(note["updated"])
    return silence.total_seconds() < SILENT_SECONDS
