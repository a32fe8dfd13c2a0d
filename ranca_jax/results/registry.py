"""Assign each image item of a run its existing record, even after a move, or a new one."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ranca_jax.errors import RancaError
from ranca_jax.io.image_selection import ImageItem
from ranca_jax.io.inputs import Input
from ranca_jax.io.manifest.rows import reserve_name
from ranca_jax.results.directory import ResultDirectory
from ranca_jax.results.image_state import CONFLICT_ADVICE, ImageState
from ranca_jax.results.records import ImageRecord

# Records whose input no longer exists, by item suffix and image shape (None with no plan).
_Orphans = dict[tuple[str, tuple[int, ...] | None], list[ImageRecord]]


class RecordAssignment(NamedTuple):
    input: Input
    image_item: ImageItem
    name: str  # of the record, and the prefix of its outputs


@dataclass(frozen=True)
class RecordRegistry:
    """Assigns records for one run. The caller holds the directory's lock."""

    directory: ResultDirectory
    settings: dict[str, Any]
    overwrite: bool
    is_same_image: Callable[[ImageState, RecordAssignment], bool]  # for an input that has moved

    def assign_records(
        self, items: Sequence[tuple[Input, ImageItem]], inputs: Sequence[Input]
    ) -> tuple[list[RecordAssignment], list[str]]:
        """Find or create each item's record. Nothing is saved if the run conflicts with any record.

        Args:
            items: each readable image item, with its input.
            inputs: all inputs of the run, including unreadable ones.

        Returns:
            Each item's assignment, and the names of the stale records that must leave the summary.
        """
        records = self.directory.read_records()
        by_item = {(self._get_input_key(record), record.item_suffix): record for record in records}
        used_names = {record.name.casefold() for record in records}
        orphans = self._find_orphans(records)
        assignments = []
        relocated: list[tuple[ImageRecord, Input]] = []
        for image_input, item in items:
            record = by_item.get((str(image_input.path), item.suffix))
            is_relocated = record is None
            if record is None and image_input.files:
                record = self._pop_orphan(orphans, image_input, item)
            if record is None:
                record = ImageRecord(
                    name=reserve_name(image_input.name + item.suffix, used_names),
                    relative_input_path="",
                    item_suffix=item.suffix,
                    settings=self.settings,
                )
            else:
                self._check_settings(record)
            if is_relocated or record.origin != image_input.origin:
                relocated.append((record, image_input))
            assignments.append(RecordAssignment(image_input, item, record.name))
        assigned_names = {assignment.name for assignment in assignments}
        others = [
            record for record in records if record.summary and record.name not in assigned_names
        ]
        stale_names = list(self._iter_stale_names(others, inputs))
        for record, image_input in relocated:
            ImageState(self.directory, record).set_input(image_input)
        return assignments, stale_names

    def _check_settings(self, record: ImageRecord) -> None:
        if not self.overwrite:
            ImageState(self.directory, record).check_settings(self.settings)

    def _get_input_key(self, record: ImageRecord) -> str:
        if record.is_array:
            return record.relative_input_path
        return str(record.find_input_path(self.directory.path))

    def _find_orphans(self, records: Sequence[ImageRecord]) -> _Orphans:
        orphans: _Orphans = defaultdict(list)
        for record in records:
            path = record.find_input_path(self.directory.path)
            if not (record.is_array or record.has_input_at(path)):
                shape = record.plan.header.shape if record.plan else None
                orphans[record.item_suffix, shape].append(record)
        return orphans

    def _pop_orphan(
        self, orphans: _Orphans, image_input: Input, item: ImageItem
    ) -> ImageRecord | None:
        """Remove and return the record of this image at an earlier path, if there is one."""
        candidates = [*orphans[item.suffix, item.shape], *orphans[item.suffix, None]]
        candidates.sort(key=lambda record: record.input_filename != image_input.path.name)
        for record in candidates:
            assignment = RecordAssignment(image_input, item, record.name)
            if self.is_same_image(ImageState(self.directory, record), assignment):
                orphans[item.suffix, item.shape if record.plan else None].remove(record)
                return record
        return None

    def _iter_stale_names(
        self, unassigned: Sequence[ImageRecord], inputs: Sequence[Input]
    ) -> Iterator[str]:
        """Yield the records whose item has left its input, or that group its files differently."""
        input_keys = {str(image_input.path) for image_input in inputs}
        files = {file for image_input in inputs for file in image_input.files}
        directories = {file.parent for file in files}
        for record in unassigned:
            path = record.find_input_path(self.directory.path)
            if self._get_input_key(record) in input_keys:
                self._check_settings(record)
                yield record.name
            elif not record.is_array and (
                files.intersection(record.origin.list_files(path))
                or (record.origin.kind == "stack" and path in directories)
            ):
                if not self.overwrite:
                    raise RancaError(
                        f"{self.directory.path} already counts some of the input files, as the "
                        f"image {record.name}: {CONFLICT_ADVICE}"
                    )
                yield record.name
