"""The `report` option: a run's planned and measured figures, as JSON or as a page."""

from __future__ import annotations

import dataclasses
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from outcore.base.errors import InvalidArgumentError
from outcore.base.redaction import without_secrets
from outcore.base.version import __version__
from outcore.display.dashboard import standalone
from outcore.display.outcome import summarize_run, take_snapshot
from outcore.display.tile_maps import TileMaps
from outcore.scheduling.jobs.job import Job
from outcore.scheduling.jobs.status import is_running
from outcore.scheduling.options import Options
from outcore.scheduling.running.progress import Progress
from outcore.storage.files.locate import locate
from outcore.storage.files.location import ZARR_METADATA_NAMES

FORMAT_VERSION = 1


class Report:
    """Making one removes an earlier report, which could pass for this call's.

    The report of a save that is still running stays, until this call's own run begins.
    """

    def __init__(self, options: Options) -> None:
        self._options, self.location = options, locate(options.report, options.storage_options)
        self._is_page = self.location.name.lower().endswith((".html", ".htm"))
        self._is_anothers, self._mode = False, 0
        try:
            self._remove_earlier()
        except OSError as error:
            raise self._make_refusal(str(error)) from None

    def _remove_earlier(self) -> None:
        location = self.location
        if location.name in (*ZARR_METADATA_NAMES, ".zattrs", ".zmetadata"):
            raise self._make_refusal("that is the name of a Zarr store's metadata")
        if location.is_local:
            if not location.parent.is_folder():
                raise self._make_refusal(f"there is no folder {location.parent}")
            # Renaming a report into place would replace a device or a pipe.
            if os.path.exists(location.path) and not os.path.isfile(location.path):
                raise self._make_refusal("it is not a regular file")
        if location.is_folder():  # An object store may read a folder as an empty file.
            raise self._make_refusal("it is a folder")
        if location.exists():
            with location.open() as file:
                start = file.read(len(standalone.START))
            if start[:1] not in (b"", b"{") and start != standalone.START.encode():
                raise self._make_refusal("it holds something other than JSON or a report")
            self._mode = os.stat(location.path).st_mode if location.is_local else 0
            self._is_anothers = self._tells_of_running_job()
            if not self._is_anothers:
                location.remove()

    def _tells_of_running_job(self) -> bool:
        with suppress(ValueError, LookupError, TypeError, OSError):
            text = self.location.read_bytes().decode()
            run = _read_state(text)["runs"][0] if self._is_page else json.loads(text)
            if run["status"] == "running":
                return is_running(
                    Job(locate(run["output"], self._options.storage_options).resolve())
                )
        return False

    def _make_refusal(self, cause: str) -> InvalidArgumentError:
        cause = without_secrets(cause, self._options.storage_options)
        return InvalidArgumentError(
            f"report: cannot write {self.location}: {cause}; give another path"
        )

    @contextmanager
    def watch(self, progress: Progress) -> Iterator[None]:
        """Write the report at the start too, to test the path and in case the driver dies."""
        self._is_anothers = self._is_anothers and progress.is_probe
        self._write(progress)
        try:
            yield
        finally:
            self._write_end(progress)

    def write_failure(self, progress: Progress) -> None:
        """Record a failure, whether it came before, during or after the run."""
        if not self._is_anothers:
            self._write_end(progress)

    def _write_end(self, progress: Progress) -> None:
        """Write the report, and only warn if that fails: the run's own outcome matters more."""
        try:
            self._write(progress)
        except InvalidArgumentError as refusal:
            warnings.warn(str(refusal), RuntimeWarning, stacklevel=1)

    def _write(self, progress: Progress) -> None:
        if progress.is_probe:
            return
        text = self._format(progress)
        try:
            self.location.parent.put(self.location.name, [text.encode(), b"\n"])
            if self._mode and self._mode != os.stat(self.location.path).st_mode:
                os.chmod(self.location.path, self._mode)
        except Exception as error:  # Each object store has errors of its own.
            raise self._make_refusal(str(error)) from None

    def _format(self, progress: Progress) -> str:
        head = {"format_version": FORMAT_VERSION, "outcore": __version__}
        if self._is_page:
            run = take_snapshot(progress, self._options, TileMaps(progress))
            return standalone.write_page(head | {"runs": [run], "workers": []})
        stages = [
            dataclasses.asdict(stage) | {"measured_seconds": times._asdict()}
            for stage, times in zip(progress.plan.stages, progress.list_times(), strict=True)
        ]
        facts = summarize_run(progress, self._options)
        return json.dumps(head | facts | {"stages": stages}, indent=2)


def _read_state(page: str) -> Any:
    return json.loads(page.partition('id="state">')[2].partition("</script>")[0])
