"""A result directory, which concurrent runs may share: its records, its locks and its summary."""

import logging
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Self

import xxhash
from filelock import FileLock, Timeout
from natsort import natsorted

from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.io.atomic import atomic_write, create_directory, read_versioned_json, write_json
from ranca_jax.io.text import encode_csv
from ranca_jax.io.urls import is_url, parse_location
from ranca_jax.results.failures import Attempt, Failure, read_failures, update_failures
from ranca_jax.results.manifest import FORMAT_VERSION, OutputChecksum, OutputManifest
from ranca_jax.results.records import RECORD_SUFFIX, ImageRecord, read_record

SUMMARY_FILENAME = "summary.csv"
REPORT_FILENAME = "report.html"
_STATE_DIRECTORY_NAME = ".ranca"
_LEADING_COLUMNS = ("image", "count")
_LOCK_WARNING_DELAY_S = 1
_MISSING_INPUT_NOTE = "the input no longer exists, and its count is from an earlier run"
StackChecksums = dict[str, list[OutputChecksum]]  # by file name
log = logging.getLogger(__name__)


class ResultDirectory:
    def __init__(self, path: str | Path) -> None:
        if not isinstance(path, str | Path):
            raise RancaError(f"a result directory must be a path, not a {type(path).__name__}")
        if is_url(path):
            raise RancaError(
                f"a result directory cannot be the URL {parse_location(path)}: give a local path"
            )
        self.path = Path(path).expanduser().resolve()
        self._state_path = self.path / _STATE_DIRECTORY_NAME
        self._manifest_path = self._state_path / "digests.json"
        self.shared_diameters_path = self._state_path / "diameters.json"
        self._failures_path = self._state_path / "failures.json"
        self._stack_manifest_path = self._state_path / "stacks.json"

    @classmethod
    def open_existing(cls, path: str | Path) -> Self:
        directory = cls(path)
        if not directory._state_path.is_dir():
            raise RancaError(
                f"{path} is not a result directory, since it has no {_STATE_DIRECTORY_NAME}: "
                "give the output directory of `ranca segment`"
            )
        return directory

    def create(self) -> None:
        if stores := [path for path in (self.path, *self.path.parents) if path.suffix == ".zarr"]:
            raise RancaError(
                f"the output directory {self.path} cannot be inside the Zarr store {stores[0]}"
            )
        create_directory(self.path)
        create_directory(self._state_path)

    def get_record_path(self, image_name: str) -> Path:
        return self._state_path / f"{image_name}{RECORD_SUFFIX}"

    def get_work_directory(self, image_name: str) -> Path:
        """Return the directory of an image's blocks and temporary files."""
        return self._state_path / f"{image_name}.work"

    def read_records(self) -> list[ImageRecord]:
        """Return all records, in the natural order of their names."""
        with wrap_read_errors(self._state_path):
            records = map(read_record, self._state_path.glob(f"*{RECORD_SUFFIX}"))
            return natsorted(records, key=lambda record: record.name)

    def read_stack_checksums(self) -> StackChecksums:
        """Return the checksums of the label stacks of time series, which no one record owns."""
        path = self._stack_manifest_path
        with wrap_read_errors(path):
            files = read_versioned_json(path, FORMAT_VERSION)["files"] if path.exists() else {}
            return {
                name: [OutputChecksum(**entry) for entry in entries]
                for name, entries in files.items()
            }

    def write_stack_checksums(self, checksums: StackChecksums) -> None:
        files = {
            name: [checksum.model_dump() for checksum in versions]
            for name, versions in checksums.items()
        }
        write_json(self._stack_manifest_path, {"format_version": FORMAT_VERSION, "files": files})

    def read_failures(self) -> Iterable[Failure]:
        return read_failures(self._failures_path)

    def list_unfinished_names(self) -> list[str]:
        """Return the images that have no results, and the inputs that could not be opened."""
        failures = self.read_failures()
        return [
            *(record.name for record in self.read_records() if not record.summary),
            *(Path(failure.file).name for failure in failures if not failure.image_name),
        ]

    def lock_directory(self) -> FileLock:
        """Return the lock for assigning names and writing the summary. It is held only briefly."""
        return FileLock(self._state_path / "lock")

    @contextmanager
    def lock_image(self, image_name: str) -> Iterator[None]:
        """Keep every other run from modifying this image's record, blocks and outputs."""
        lock = FileLock(self._state_path / f"{image_name}.lock")
        try:
            lock.acquire(timeout=_LOCK_WARNING_DELAY_S)
        except Timeout:
            log.warning("waiting for another run to finish %s", image_name)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def save_input_manifest(self, content: bytes) -> Path:
        """Keep a run's input manifest, a CSV file, beside those of other runs. Return its path."""
        path = self._state_path / "manifests" / f"{xxhash.xxh3_64_hexdigest(content)}.csv"
        if not path.exists():
            create_directory(path.parent)
            with atomic_write(path) as temporary_path:
                temporary_path.write_bytes(content)
        return path

    def _note_missing_input(self, record: ImageRecord) -> ImageRecord:
        """Return `record`, or a copy whose summary row says that its input no longer exists."""
        if record.is_array or record.has_input_at(record.find_input_path(self.path)):
            return record
        row = record.summary or {}
        notes = "; ".join(filter(None, [row.get("notes"), _MISSING_INPUT_NOTE]))
        return record.model_copy(update={"summary": row | {"notes": notes, "input_missing": True}})

    def check_summary_replaceable(self, overwrite: bool) -> None:
        """Raise if the directory is read-only, or the user made or edited its summary or report."""
        if self.path.exists() and not os.access(self.path, os.W_OK):
            raise RancaError(f"{self.path} is read-only: use a copy that you can write to")
        # With records but no manifest, an edit cannot be detected. `write_summary` keeps a backup.
        if self._manifest_path.exists() or not any(self._state_path.glob(f"*{RECORD_SUFFIX}")):
            manifest = OutputManifest.for_summary(self.path, self._manifest_path, overwrite)
            for name in (SUMMARY_FILENAME, REPORT_FILENAME):
                manifest.check_replaceable(name)

    def back_up_file(self, name: str) -> None:
        """Rename an output that the user may have edited, before a new version is written."""
        path = self.path / name
        backup = path.rename(path.with_stem(f"{path.stem}-earlier-{uuid.uuid4().hex[:4]}"))
        log.warning("%s may have been edited, so it is kept as %s", name, backup.name)

    def write_summary(
        self,
        render_report: Callable[[Sequence[ImageRecord], Sequence[str]], bytes],
        attempt: Attempt,
        overwrite: bool,
    ) -> None:
        """Write the summary and the report from all finished records, whichever run wrote them.

        Args:
            render_report: returns the page for the records and the messages of all failures.
            attempt: what this run processed, and its failures.
            overwrite: whether to replace an edited summary or report without a backup.
        """
        with self.lock_directory():
            failures = update_failures(self._failures_path, attempt)
            messages = list(dict.fromkeys(failure.message for failure in failures))
            finished_records = (record for record in self.read_records() if record.summary)
            records = list(map(self._note_missing_input, finished_records))
            rows = [record.summary or {} for record in records]
            contents = {
                SUMMARY_FILENAME: encode_csv(rows, _LEADING_COLUMNS),
                REPORT_FILENAME: render_report(records, messages),
            }
            manifest = OutputManifest.for_summary(self.path, self._manifest_path, overwrite)
            for name in filter(manifest.is_protected, contents):
                self.back_up_file(name)
            manifest.write_files(contents)


def make_output_predicate() -> Callable[[Path], bool]:
    """Return a function that tells whether the records in a file's directory list it as an output.

    The function reads each directory's records once.
    """

    @cache
    def list_output_names(directory: str) -> set[str]:
        results = ResultDirectory(directory)
        image_outputs = (name for record in results.read_records() for name in record.checksums)
        return {*image_outputs, *results.read_stack_checksums()}

    def is_output(path: Path) -> bool:
        directory, name = os.path.split(path)  # faster than `path.parent` for 100,000 files
        return not is_url(directory) and name in list_output_names(directory)

    return is_output
