"""Measurement of a study's images under shared settings, from their stored tables of nuclei."""

import difflib
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ranca_jax.analysis.comparability import SharedSettings
from ranca_jax.analysis.measures import extract_additive_terms
from ranca_jax.analysis.study import StudyImage
from ranca_jax.errors import RancaError
from ranca_jax.geometry import drop_z_if_2d, get_box_shape
from ranca_jax.io.atlas import RegionReader
from ranca_jax.measurement.counts import CountSummary, find_partition_ids
from ranca_jax.measurement.nuclei import Columns
from ranca_jax.measurement.regions import (
    OUTSIDE_REGION_ID,
    AtlasRegionMap,
    RegionMap,
    sum_by_region,
)
from ranca_jax.progress import ProgressCallback
from ranca_jax.results.stored import StoredImage

# The terms of a column's mean over nuclei: the sums of its finite values to the powers 0, 1 and 2.
_MOMENT_NAMES = ("denominator", "numerator", "squares")


def _compute_image_size(image: StoredImage) -> tuple[float, str]:
    """Return the segmented area or volume, and its unit: "mm2", "mm3" or "px"."""
    voxel_um = drop_z_if_2d(image.voxel_um, image.shape[0] == 1) if image.voxel_um else ()
    size_per_voxel = math.prod(length_um / 1000 for length_um in voxel_um)
    size = math.prod(get_box_shape(image.crop_box)) * size_per_voxel
    return size, f"mm{len(voxel_um)}" if voxel_um else "px"


@dataclass(eq=False)
class ImageMeasurements:
    """The values of one image that groups are compared in.

    Attributes:
        summary: its summary row, without the columns of the sample sheet.
        size: the area or volume that was segmented.
        size_unit: the unit of `size`.
        region_rows: the rows of its region table.
        moments: by (region id, hemisphere), the terms of the means of nucleus columns. The key
            of the whole image is (None, None).
        enclosed_region_ids: the atlas regions that lie wholly inside the image.
        outside_fraction: the fraction of the nuclei that are outside its atlas, if it has one.
        has_changed_regions: whether its region files give other counts than the stored ones.
    """

    summary: dict[str, Any]
    size: float
    size_unit: str
    region_rows: list[dict[str, Any]] = field(default_factory=list)
    moments: dict[tuple[int | None, str | None], dict[str, float]] = field(default_factory=dict)
    enclosed_region_ids: set[int] = field(default_factory=set)
    outside_fraction: float | None = None
    has_changed_regions: bool = False

    def iter_terms(
        self, column_names: Sequence[str]
    ) -> Iterator[tuple[dict[str, Any] | None, dict[str, Any]]]:
        """Yield a region's row (None for the whole image) with each row of its additive terms.

        `column_names` are the columns whose means are compared.
        """
        row_columns = self._list_row_columns(column_names)
        for row in (None, *self.region_rows):
            region_id = row["id"] if row else None
            if region_id == OUTSIDE_REGION_ID:
                continue
            size = None if row else self.size
            for terms in extract_additive_terms(row or self.summary, size, row_columns):
                terms["enclosed"] = int(region_id in self.enclosed_region_ids)
                yield row, terms | self.moments.get((region_id, terms["side"] or None), {})

    def _list_row_columns(self, column_names: Sequence[str]) -> list[str]:
        """Return the `column_names` that the table of nuclei lacks."""
        image_moments = self.moments.get((None, None), {})
        return [name for name in column_names if f"numerator {name}" not in image_moments]


class _MomentAccumulator:
    """Sums the moments of nucleus columns by partition, while the table is being counted."""

    def __init__(self, column_names: Sequence[str], region_map: RegionMap | None) -> None:
        self._column_names = column_names
        self._region_map = region_map
        self._sums_by_partition: dict[int, np.ndarray] = {}
        self._term_names: list[str] = []
        self.table_columns: list[str] = []

    def add_chunk(self, chunk: Columns) -> Columns:
        """Add the rows of `chunk` to the sums, and return `chunk`."""
        self.table_columns = list(chunk)
        names = [name for name in self._column_names if name in chunk]
        if not names:
            return chunk
        self._term_names = [f"{moment} {name}" for name in names for moment in _MOMENT_NAMES]
        partition_ids, inverse = np.unique_inverse(find_partition_ids(chunk, self._region_map))
        sums = []
        for name in names:
            values = np.ma.filled(chunk[name].astype(float), np.nan)
            is_finite = np.isfinite(values)
            sums += [
                np.bincount(inverse[is_finite], values[is_finite] ** power, len(partition_ids))
                for power in range(len(_MOMENT_NAMES))
            ]
        totals = self._sums_by_partition
        for partition_id, row in zip(partition_ids.tolist(), np.transpose(sums), strict=True):
            totals[partition_id] = totals.get(partition_id, 0) + row
        return chunk

    def build_moments(self) -> dict[tuple[int | None, str | None], dict[str, float]]:
        """Return the value of `ImageMeasurements.moments`."""
        totals = self._sums_by_partition
        sums: dict[Any, Any] = sum_by_region(self._region_map, totals) if self._region_map else {}
        sums[None, None] = sum(totals.values(), np.zeros(len(self._term_names)))
        return {key: dict(zip(self._term_names, row, strict=True)) for key, row in sums.items()}


def _check_columns_exist(
    image: StoredImage, column_names: Sequence[str], available_names: Sequence[str]
) -> None:
    for name in column_names:
        if name not in available_names:
            suggestions = difflib.get_close_matches(name, available_names, 4, 0.4)
            raise RancaError(
                f"--measure {name} is not a numeric column of the results of {image.name}: name a "
                "column of its table of nuclei, its table of regions or summary.csv"
                + (f", such as {', '.join(suggestions)}" if suggestions else "")
            )


def _drop_marker_columns(row: dict[str, Any]) -> dict[str, Any]:
    prefixes = ("marker_", "count ", "percent ")
    return {name: value for name, value in row.items() if not name.startswith(prefixes)}


def _count_again(
    image: StoredImage,
    measurements: ImageMeasurements,
    region_map: RegionMap | None,
    settings: SharedSettings,
    column_names: Sequence[str],
) -> None:
    """Update `measurements` from the table of nuclei of `image`."""
    channels = [marker.channel for marker in settings.markers]
    accumulator = _MomentAccumulator(column_names, region_map)
    counts = CountSummary.from_table_chunks(
        map(accumulator.add_chunk, settings.iter_table_chunks(image)),
        channels,
        [settings.has_calls(image, channel) for channel in channels],
        region_map,
    )
    density = counts.total.compute_edge_corrected_count() / measurements.size
    measurements.summary = _drop_marker_columns(measurements.summary) | {
        "count": counts.total.nucleus_count,
        f"density_per_{measurements.size_unit}": density,
        **counts.get_marker_counts(),
    }
    is_2d = image.shape[0] == 1
    measurements.region_rows = counts.build_region_rows(image.crop_box, is_2d, image.voxel_um)
    measurements.moments = accumulator.build_moments()
    measurements.outside_fraction = counts.outside_fraction
    if isinstance(region_map, AtlasRegionMap):
        measurements.enclosed_region_ids = region_map.find_enclosed_region_ids(image.crop_box)
    numeric_columns = dict.fromkeys(
        name
        for row in (measurements.summary, *measurements.region_rows)
        for name, value in row.items()
        if isinstance(value, int | float)
    )
    _check_columns_exist(image, column_names, [*accumulator.table_columns, *numeric_columns])


def _collect_own_counts(region_rows: Sequence[dict[str, Any]]) -> dict[int, int]:
    return {row["id"]: row["own_count"] for row in region_rows if row.get("own_count")}


def _measure_image(
    member: StudyImage, settings: SharedSettings, column_names: Sequence[str], reader: RegionReader
) -> ImageMeasurements:
    image = member.image
    record = image.record
    size, size_unit = _compute_image_size(image)
    summary = {f"density_per_{size_unit}": image.count / size} | {
        name: value for name, value in image.summary.items() if name not in record.sample_columns
    }
    measurements = ImageMeasurements(summary, size, size_unit)
    requires_recount = settings.requires_recount or bool(column_names)
    region_files = member.region_files
    missing_paths = [path for path in region_files or () if path and not path.exists()]
    # A record has no digest of its region files, so they are always read again if they exist.
    if region_files and not (missing_paths and region_files == record.region_files):
        _count_again(image, measurements, member.load_region_map(reader), settings, column_names)
        with suppress(RancaError):  # the stored table is not needed, so it may have been edited
            measurements.has_changed_regions = bool(
                not settings.filters
                and (stored_counts := _collect_own_counts(image.regions))
                and stored_counts != _collect_own_counts(measurements.region_rows)
            )
    elif not requires_recount:
        rows = [summary, *image.regions]
        measurements.summary, *measurements.region_rows = (
            rows if settings.markers else map(_drop_marker_columns, rows)
        )
    elif image.regions:
        problem = f"{missing_paths[0]} does not exist" if missing_paths else "it has no region file"
        raise RancaError(
            f"{image.name} must be counted again by region, but {problem}: "
            "name its regions in a column `atlas` of the sample sheet"
        )
    else:
        _count_again(image, measurements, None, settings, column_names)
    return measurements


def measure_images(
    members: Sequence[StudyImage],
    settings: SharedSettings,
    column_names: Sequence[str],
    progress: ProgressCallback,
) -> dict[StudyImage, ImageMeasurements]:
    """Return each image's measurements. The result directories are not modified.

    Args:
        members: the images.
        settings: the filters and markers to apply.
        column_names: the columns whose means are compared.
        progress: called after each image.
    """

    @cache
    def get_reader(names_path: Path | None) -> RegionReader:
        return RegionReader(names_path)

    measurements = {}
    for completed_count, member in enumerate(members, 1):
        reader = get_reader(member.region_files and member.region_files.names)
        measurements[member] = _measure_image(member, settings, column_names, reader)
        progress("images", completed_count, len(members))
    return measurements
