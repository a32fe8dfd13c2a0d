"""The state of one image in a result directory, and every transition between states.

    NEW -> INCOMPLETE            set_plan
    INCOMPLETE -> PUBLISHING     begin_publishing; also from FINISHED, if an output is out of date
    PUBLISHING -> FINISHED       commit_output for each output, then finish
    PUBLISHING -> INCOMPLETE     lock, after an interrupted run
    FINISHED -> INCOMPLETE       invalidate, when the input changes; set_plan, with another plan
    FINISHED -> INCOMPLETE       commit_corrections, which replaces the blocks; archive_output
    any -> NEW                   apply_settings, with settings that give other nuclei; set_input,
                                 if a file becomes another channel, plane or time point;
                                 discard_corrections

A migrated record starts as OUTPUTS_ONLY or UNRESUMABLE, and leaves those states by set_plan.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from pathlib import Path
from typing import Any, Self

from ranca_jax.blockwise.input_image import ImageHeader
from ranca_jax.blockwise.layout import Layout
from ranca_jax.errors import RancaError
from ranca_jax.io.atomic import create_directory, describe_changes, remove_path, wrap_write_errors
from ranca_jax.io.inputs import Input
from ranca_jax.measurement.marker_thresholds import MarkerRule
from ranca_jax.options import SEGMENTATION_OPTIONS
from ranca_jax.results.directory import ResultDirectory
from ranca_jax.results.manifest import OutputChecksum, fingerprint_output, matches_checksum
from ranca_jax.results.records import BlockPlan, ImageRecord, RegionFiles, read_record, write_record

CONFLICT_ADVICE = "choose another output directory, or pass --overwrite"
# These determine the stored nuclei.
_NUCLEUS_SETTINGS = {*SEGMENTATION_OPTIONS, "model", "given_labels", "tiles"}
_INPUT_SELECTION_SETTINGS = {"recursive", "group", "pattern"}  # a record has their outcome


class ImageStatus(Enum):
    NEW = auto()  # it has a name and no block plan
    INCOMPLETE = auto()  # it has a plan, but its blocks or outputs may be missing or out of date
    PUBLISHING = auto()  # its new outputs are being moved to their final paths
    FINISHED = auto()  # its blocks, outputs and summary row are up to date
    OUTPUTS_ONLY = auto()  # it has outputs and a summary row, and no blocks
    UNRESUMABLE = auto()  # it has no summary row, and any blocks that it has are unreadable


@dataclass(frozen=True, eq=False)
class ImageState:
    """The only code that modifies an `ImageRecord`. Hold a lock for each transition; see `lock`."""

    directory: ResultDirectory
    record: ImageRecord

    @classmethod
    @contextmanager
    def lock(cls, directory: ResultDirectory, image_name: str) -> Iterator[Self]:
        """Lock an image and yield its state, with the outputs of an interrupted run adopted."""
        with directory.lock_image(image_name):
            record = read_record(directory.get_record_path(image_name))
            record.outputs |= {
                name: checksum
                for name, checksum in record.pending_outputs.items()
                if matches_checksum(directory.path / name, checksum)
            }
            record.pending_outputs = {}
            state = cls(directory, record)
            state._adopt_corrected_blocks()
            yield state

    @property
    def status(self) -> ImageStatus:
        record = self.record
        if record.summary:
            return ImageStatus.FINISHED if record.plan else ImageStatus.OUTPUTS_ONLY
        if record.plan:
            return ImageStatus.PUBLISHING if record.pending_outputs else ImageStatus.INCOMPLETE
        return ImageStatus.UNRESUMABLE if record.unresumable_reason else ImageStatus.NEW

    @property
    def has_results(self) -> bool:
        """Whether the image counts in the summary."""
        return self.status in (ImageStatus.FINISHED, ImageStatus.OUTPUTS_ONLY)

    @property
    def work_directory(self) -> Path:
        return self.directory.get_work_directory(self.record.name)

    @property
    def _corrections_directory(self) -> Path:
        return self.work_directory / "corrections"

    @property
    def correction_chunk_directory(self) -> Path:
        """The directory of the saved corrections that the blocks do not include yet."""
        return self._corrections_directory / f"chunks-{self.record.correction_count}"

    @property
    def has_correction_chunks(self) -> bool:
        return any(self.correction_chunk_directory.glob("[0-9]*"))

    def get_corrected_block_directory(self, correction_count: int) -> Path:
        """Return where the blocks are written before `commit_corrections` reaches this count."""
        return self._corrections_directory / f"blocks-{correction_count}"

    def save(self) -> None:
        write_record(self.directory.get_record_path(self.record.name), self.record)

    def invalidate(self) -> None:
        """Remove the image from the summary. Its blocks and outputs are kept."""
        self.record.summary = None
        self.save()

    def set_input(self, image_input: Input) -> None:
        """Store the path and origin of a new, moved or regrouped input."""
        record = self.record
        path = image_input.path
        is_same_drive = path.anchor == self.directory.path.anchor
        record.relative_input_path = (
            os.path.relpath(path, self.directory.path) if is_same_drive else str(path)
        )
        record.absolute_input_path = str(path)
        if record.origin.reassigns_files(image_input.origin):
            record.plan = None
            record.summary = None
        record.origin = image_input.origin
        if record.summary:
            record.summary |= {"image": path.name, "folder": str(path.parent)}
        self.save()

    def matches_input(self, fingerprint: str | None) -> bool:
        """Return whether the blocks were checked against an input with this stat fingerprint."""
        return fingerprint is not None and fingerprint == self.record.input_fingerprint

    def confirm_input(self, fingerprint: str | None) -> None:
        """Note that the blocks, if there are any, match the input with this stat fingerprint."""
        self.record.input_fingerprint = fingerprint if self.record.plan else None

    def _describe_changes(self, settings: Mapping[str, Any], names: Set[str]) -> list[str]:
        stored = self.record.settings
        names = names - _INPUT_SELECTION_SETTINGS
        if self.status is ImageStatus.OUTPUTS_ONLY:
            incomparable = self.record.incomparable_settings
            names -= {name for name in incomparable if stored.get(name) and settings.get(name)}
        return describe_changes(
            {name: stored.get(name) for name in sorted(names)},
            {name: settings.get(name) for name in sorted(names)},
        )

    def needs_restart(self, settings: Mapping[str, Any]) -> bool:
        """Return whether `settings` may give other nuclei than the stored ones."""
        return bool(self._describe_changes(settings, _NUCLEUS_SETTINGS))

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """Raise if a run with `settings` would replace results, or mix incompatible blocks."""
        record = self.record
        if not (self.has_results or (self.work_directory / "blocks").exists()):
            return
        if self.status is ImageStatus.UNRESUMABLE:
            raise RancaError(
                f"the unfinished result for {record.name} in {self.directory.path} "
                f"{record.unresumable_reason}: finish it with that release, {CONFLICT_ADVICE}"
            )
        names = {*settings, *record.settings} if self.has_results else _NUCLEUS_SETTINGS
        if changes := self._describe_changes(settings, names):
            measure_advice = "" if self.needs_restart(settings) else "use `ranca measure`, "
            raise RancaError(
                f"{self.directory.path} holds results for {record.name} made with other settings: "
                f"{', '.join(changes)}; {measure_advice}{CONFLICT_ADVICE}"
            )

    def apply_settings(self, settings: Mapping[str, Any]) -> None:
        """Start a run with `settings`. Results that are still valid keep their stored settings."""
        if self.needs_restart(settings):
            self.record.plan = None
            self.record.summary = None
        if not self.has_results:
            self.record.settings = dict(settings)

    def update_settings(self, settings: Mapping[str, Any]) -> None:
        """Replace these stored settings, without checking that the results still match them."""
        self.record.settings |= settings

    def set_plan(self, plan: BlockPlan, input_fingerprint: str | None) -> None:
        """Store `plan`, and delete any blocks that were computed under a different one."""
        record = self.record
        if not record.plan or record.plan.dump_block_settings() != plan.dump_block_settings():
            record.plan = None
            record.summary = None
            if self.work_directory.exists():
                self.save()  # first, so that a kill cannot leave a plan with half its blocks
                for name in ("blocks", "maps", "marks", "calibration.json"):
                    remove_path(self.work_directory / name)
            record.input_fingerprint = input_fingerprint
            record.listing_fingerprint = None
        record.plan = plan
        self.save()

    def commit_corrections(
        self, header: ImageHeader, layout: Layout, digest: str, keeps_edited_labels: bool
    ) -> None:
        """Replace the blocks with the corrected ones, which must be completely written.

        Args:
            header: the image's metadata.
            layout: the layout of the corrected blocks.
            digest: that of the edited label file, or any other text if no file was edited.
            keeps_edited_labels: whether the user's label file matches the corrected blocks.
        """
        record = self.record
        assert record.plan
        # As for imported labels, the method version 0 keeps `segment` from replacing the blocks.
        changes = {"header": header, "layout": layout, "label_file_digest": digest}
        record.plan = record.plan.model_copy(update=changes | {"method_version": 0})
        record.correction_count += 1
        record.keeps_edited_labels = keeps_edited_labels
        self.invalidate()
        self._adopt_corrected_blocks()

    def _adopt_corrected_blocks(self) -> None:
        """Finish `commit_corrections`, which a kill may have interrupted after its save."""
        if (path := self.get_corrected_block_directory(self.record.correction_count)).exists():
            remove_path(self.work_directory / "blocks")
            path.rename(self.work_directory / "blocks")
            remove_path(self._corrections_directory)

    def release_edited_labels(self) -> None:
        """Note that the label image is no longer the user's file, or must not remain so."""
        self.record.keeps_edited_labels = False

    def archive_output(self, name: str) -> Path:
        """Move an edited output into the work directory, and return its new path."""
        directory = self.work_directory / "edited"
        create_directory(directory)
        paths = (directory / f"{number}-{name}" for number in count(1))
        archive_path = next(path for path in paths if not path.exists())
        self.invalidate()
        with wrap_write_errors(archive_path):
            return (self.directory.path / name).rename(archive_path)

    def discard_corrections(self, overwrite: bool) -> None:
        """Prepare to find the nuclei again. Without `overwrite`, raise if they were corrected."""
        record = self.record
        if not (record.correction_count or self.has_correction_chunks):
            return
        if not overwrite:
            raise RancaError(
                f"the nuclei of {record.name} were corrected, and this run would discard the "
                f"corrections: use `ranca measure`, {CONFLICT_ADVICE}"
            )
        remove_path(self._corrections_directory)
        if record.correction_count:
            record.plan = None
            record.correction_count = 0
            record.keeps_edited_labels = False
            self.invalidate()

    def set_option_paths(self, options: Iterable[tuple[str, Any]]) -> None:
        """Note the files that the (name, value) `options` name, to measure with them again."""
        self.record.option_paths = {
            name: value.resolve() for name, value in options if isinstance(value, Path)
        }

    def begin_publishing(self, checksums: Mapping[str, OutputChecksum]) -> None:
        """Store the checksums of new outputs, by file name, before any of them is moved."""
        self.record.pending_outputs |= checksums
        self.invalidate()

    def commit_output(self, name: str) -> None:
        """Note that a pending output is now at its final path."""
        checksum = self.record.pending_outputs.pop(name)
        checksum.stat_fingerprint = fingerprint_output(self.directory.path / name)
        self.record.outputs[name] = checksum

    def forget_output(self, name: str) -> None:
        del self.record.outputs[name]

    def finish(
        self,
        *,
        summary: dict[str, Any],
        sample_columns: dict[str, str],
        report_data: dict[str, Any],
        marker_rules: Sequence[MarkerRule],
        region_files: RegionFiles | None,
    ) -> None:
        """Store the image's results, once all its outputs are committed."""
        record = self.record
        record.summary = summary
        record.sample_columns = sample_columns
        record.report_data = report_data
        record.marker_rules = list(marker_rules)
        record.region_files = region_files
        self.save()
