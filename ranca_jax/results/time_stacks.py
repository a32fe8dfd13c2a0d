"""Combine the label images of each time series into one stack, which is what trackers read."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import xxhash

from ranca_jax.io.atomic import (
    atomic_write,
    remove_path,
    wrap_write_errors,
)
from ranca_jax.io.fingerprints import compute_file_digest
from ranca_jax.io.label_files import open_label_item
from ranca_jax.io.manifest.rows import reserve_name
from ranca_jax.io.write.time_stacks import select_stack_suffix, write_label_stack
from ranca_jax.results.directory import ResultDirectory
from ranca_jax.results.manifest import OutputChecksum, OutputManifest, fingerprint_output
from ranca_jax.results.stored import StoredImage

_TIME_SUFFIX_PATTERN = re.compile(r"_t(\d+)(?=(-\d+)?$)")  # "-2" follows a name that was taken


def _find_complete_series(directory: ResultDirectory) -> dict[str, list[StoredImage]]:
    """Return the time points of each series in which all have labels, by the series' name."""
    images_by_series: dict[tuple[Path, str], dict[int, StoredImage]] = defaultdict(dict)
    failed_names = {failure.image_name for failure in directory.read_failures()}
    for record in directory.read_records():
        match = _TIME_SUFFIX_PATTERN.search(record.item_suffix)
        # A record with neither is of a time point that its input no longer has.
        if match and (record.summary or record.name in failed_names):
            key = (Path(record.relative_input_path), record.item_suffix[: match.start()])
            images_by_series[key][int(match[1])] = StoredImage(directory, record)
    series = {}
    used_names: set[str] = set()
    for images_by_time in images_by_series.values():
        images = [images_by_time[time] for time in sorted(images_by_time)]
        name = reserve_name(_TIME_SUFFIX_PATTERN.sub("", images[0].name), used_names)
        if max(images_by_time) + 1 == len(images) > 1 and all(
            image.record.summary and image.label_path and image.crop_box == images[0].crop_box
            for image in images
        ):
            series[name] = images
    return series


class _StackPublisher:
    """Writes the stacks of a result directory, and keeps their checksums."""

    def __init__(self, directory: ResultDirectory, overwrite: bool) -> None:
        self._directory = directory
        self.checksums = directory.read_stack_checksums()
        self._manifest = OutputManifest(directory.path, self.checksums, overwrite)

    def _save_checksums(self) -> None:
        self._directory.write_stack_checksums(self.checksums)

    def publish(self, series_name: str, images: Sequence[StoredImage]) -> str:
        """Write the stack of `images` unless it is up to date, and return its file name."""
        label_paths = [path for image in images if (path := image.label_path)]
        volumes = [open_label_item(path).get_channel(0) for path in label_paths]
        name = series_name + select_stack_suffix(volumes)
        path = self._directory.path / name
        time_step_s = images[1].summary.get("time_s")
        key_parts = [time_step_s, *map(fingerprint_output, label_paths)]
        key = xxhash.xxh3_64_hexdigest(str(key_parts).encode())
        previous = self.checksums.get(name, [])
        is_current = [checksum.cache_key for checksum in previous] == [key] and path.exists()
        if is_current and (not self._manifest.overwrite or self._manifest.is_unmodified(name)):
            return name
        with atomic_write(path) as temporary_path:
            write_label_stack(temporary_path, volumes, images[0].voxel_um, time_step_s)
            checksum = OutputChecksum(cache_key=key, digest=compute_file_digest(temporary_path))
            # The old checksum stays until the rename, so that a kill leaves no file unlisted.
            self.checksums[name] = [*previous, checksum]
            self._save_checksums()
            if self._manifest.is_protected(name):
                self._directory.back_up_file(name)
            remove_path(path)
        checksum.stat_fingerprint = fingerprint_output(path)
        self.checksums[name] = [checksum]
        self._save_checksums()
        return name

    def discard(self, name: str) -> None:
        """Delete an outdated stack, unless it was edited."""
        if self._manifest.is_unmodified(name):
            with wrap_write_errors(self._directory.path / name):
                remove_path(self._directory.path / name)
        del self.checksums[name]
        self._save_checksums()


def write_time_stacks(directory: ResultDirectory, overwrite: bool) -> None:
    """Bring the label stack of each time series up to date, and delete those of incomplete ones.

    Args:
        directory: A result directory whose summary has just been written.
        overwrite: Whether to replace an edited stack without a backup.
    """
    with directory.lock_image(".stacks"):
        publisher = _StackPublisher(directory, overwrite)
        names = {publisher.publish(*entry) for entry in _find_complete_series(directory).items()}
        for name in publisher.checksums.keys() - names:
            publisher.discard(name)
