"""Nucleus counts of an image, accumulated over table chunks so that memory stays bounded."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ranca_jax.geometry import Box
from ranca_jax.measurement.markers import get_column_prefix
from ranca_jax.measurement.nuclei import Columns, Spacing, get_centroids, get_voxel_counts
from ranca_jax.measurement.regions import (
    OUTSIDE_REGION_ID,
    AtlasRegionMap,
    Region,
    RegionMap,
    sum_by_region,
)

# Indices into `NucleusCounts.values`. Border nuclei touch the image border; interior ones do not.
# From _FIRST_COMBINATION on, there is a count for each combination of marker calls, whose offset
# has one bit for each marker.
_INTERIOR_COUNT, _INTERIOR_VOXELS, _BORDER_VOXELS, _FIRST_COMBINATION = range(4)
_MIN_INTERIOR_COUNT = 10  # for a region to use the mean size of its own nuclei


def _compute_percent(count: float, total: float) -> float | None:
    return round(100 * count / total, 3) if total else None


def compute_marker_densities(columns: Mapping[str, Any]) -> dict[str, float | None]:
    """Return the density of each marker's positive nuclei, as `marker_<channel>_density_per_*`.

    Args:
        columns: a row with `count`, a `density_per_*` column and the markers' positive counts.
    """
    return {
        name.removesuffix("positive") + density_name: (
            None
            if positive_count is None or density is None
            else density * positive_count / max(columns["count"], 1)
        )
        for density_name, density in columns.items()
        if density_name.startswith("density_per_")
        for name, positive_count in columns.items()
        if name.startswith("marker_") and name.endswith("_positive")
    }


def find_partition_ids(columns: Columns, region_map: RegionMap | None) -> np.ndarray:
    """Return the partition of `region_map` that contains each row's centroid; 0 without a map."""
    centroids = get_centroids(columns)
    if region_map is None:
        return np.zeros(centroids.shape[1], np.int64)
    return region_map.get_partition_ids(centroids)


class NucleusCounts(NamedTuple):
    """Additive statistics of the nuclei in a partition, a region or an image."""

    values: np.ndarray

    @property
    def nucleus_count(self) -> int:
        return int(self.values[_FIRST_COMBINATION:].sum())

    @property
    def mean_voxel_count(self) -> float | None:
        """The mean size of the interior nuclei, or None if there are too few."""
        if self.values[_INTERIOR_COUNT] < _MIN_INTERIOR_COUNT:
            return None
        return self.values[_INTERIOR_VOXELS] / self.values[_INTERIOR_COUNT]

    def compute_edge_corrected_count(self, fallback_mean_voxel_count: float | None = None) -> float:
        """Return the count with each border nucleus weighted by its fraction inside the image.

        `fallback_mean_voxel_count` is the size of a complete nucleus if too few are interior.
        """
        mean_voxel_count = self.mean_voxel_count or fallback_mean_voxel_count
        if mean_voxel_count is None or not self.values[_BORDER_VOXELS]:
            return self.nucleus_count
        border_count = self.nucleus_count - self.values[_INTERIOR_COUNT]
        weighted_count = min(self.values[_BORDER_VOXELS] / mean_voxel_count, border_count)
        return float(self.values[_INTERIOR_COUNT] + weighted_count)

    def get_marker_counts(
        self, channels: Sequence[str], has_calls: Sequence[bool]
    ) -> dict[str, Any]:
        """Return the count and percentage for each marker and each combination of markers.

        A value is None if it depends on a channel for which `has_calls` is false.
        """
        combination_counts = self.values[_FIRST_COMBINATION:].astype(np.int64)
        codes = np.arange(len(combination_counts))
        columns: dict[str, Any] = {}
        for bit, (channel, is_called) in enumerate(zip(channels, has_calls, strict=True)):
            prefix = get_column_prefix(channel)
            count = int(combination_counts[codes >> bit & 1 == 1].sum())
            percent = _compute_percent(count, self.nucleus_count)
            columns[f"{prefix}_positive"] = count if is_called else None
            columns[f"{prefix}_percent"] = percent if is_called else None
        for signs in product("+-", repeat=len(channels)) if channels else ():
            name = " ".join(channel + sign for channel, sign in zip(channels, signs, strict=True))
            code = sum(1 << bit for bit, sign in enumerate(signs) if sign == "+")
            count = int(combination_counts[code])
            columns[f"count {name}"] = count if all(has_calls) else None
            if len(channels) > 1:
                percent = _compute_percent(count, self.nucleus_count)
                columns[f"percent {name}"] = percent if all(has_calls) else None
        return columns


def _count_by_partition(
    columns: Columns, channels: Sequence[str], partition_ids: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct partition id with the `NucleusCounts.values` of its rows."""
    codes = np.zeros(len(partition_ids), np.int64)
    for bit, channel in enumerate(channels):
        is_positive = np.ma.filled(columns[f"{get_column_prefix(channel)}_positive"], False)
        codes += is_positive.astype(np.int64) << bit
    unique_ids, inverse = np.unique(partition_ids, return_inverse=True)
    is_border = columns["touches_border"]
    voxel_counts = get_voxel_counts(columns)
    sums = [
        np.bincount(inverse, weights, len(unique_ids))
        for weights in (~is_border, voxel_counts * ~is_border, voxel_counts * is_border)
    ]
    code_count = 2 ** len(channels)
    code_totals = np.bincount(inverse * code_count + codes, minlength=len(unique_ids) * code_count)
    values = np.column_stack([*sums, code_totals.reshape(-1, code_count)]).astype(float)
    return zip(unique_ids.tolist(), values, strict=True)


@dataclass(frozen=True, eq=False)
class CountSummary:
    """The nucleus counts of an image, by partition of its region map.

    Attributes:
        channels: the marker channels.
        has_calls: whether each marker has positive and negative calls.
        region_map: the image's regions. With None, all nuclei are in partition 0.
        values_by_partition: the `NucleusCounts.values` of each partition that has nuclei.
    """

    channels: Sequence[str]
    has_calls: Sequence[bool]
    region_map: RegionMap | None
    values_by_partition: dict[int, np.ndarray]

    @classmethod
    def from_table_chunks(
        cls,
        table_chunks: Iterable[Columns],
        channels: Sequence[str],
        has_calls: Sequence[bool],
        region_map: RegionMap | None,
    ) -> CountSummary:
        """Count the rows of a nucleus table, each in the partition that contains its centroid."""
        totals: dict[int, np.ndarray] = {}
        for chunk in table_chunks:
            partition_ids = find_partition_ids(chunk, region_map)
            for partition_id, values in _count_by_partition(chunk, channels, partition_ids):
                totals[partition_id] = totals.get(partition_id, 0) + values
        return cls(channels, has_calls, region_map, totals)

    def _create_zero_values(self) -> np.ndarray:
        return np.zeros(_FIRST_COMBINATION + 2 ** len(self.channels))

    @property
    def total(self) -> NucleusCounts:
        return NucleusCounts(sum(self.values_by_partition.values(), self._create_zero_values()))

    @property
    def outside_fraction(self) -> float | None:
        """The fraction of the nuclei that are in no region of the atlas; None without an atlas."""
        if not isinstance(self.region_map, AtlasRegionMap):
            return None
        totals = sum_by_region(self.region_map, self.values_by_partition)
        outside = NucleusCounts(totals.get((OUTSIDE_REGION_ID, None), self._create_zero_values()))
        return outside.nucleus_count / max(self.total.nucleus_count, 1)

    def get_marker_counts(self) -> dict[str, Any]:
        """Return the marker columns of the image's summary row."""
        return self.total.get_marker_counts(self.channels, self.has_calls)

    def build_region_rows(
        self, box: Box, is_2d: bool, voxel_um: Spacing | None
    ) -> list[dict[str, Any]]:
        """Return the rows of the region table.

        Args:
            box: the crop of the image that was segmented.
            is_2d: whether sizes are areas, not volumes.
            voxel_um: the voxel size in micrometres. With None, sizes are in pixels.

        Returns:
            One row per region. The counts are None for a region that does not intersect `box`.
        """
        region_map = self.region_map
        if region_map is None:
            return []
        ndim = 2 if is_2d else 3
        size_name = "area" if is_2d else "volume"
        unit = f"mm{ndim}" if voxel_um else "px"
        size_per_voxel = float(np.prod(np.array(voxel_um[-ndim:]) / 1000)) if voxel_um else 1.0
        image_mean_voxel_count = self.total.mean_voxel_count
        partition_sizes = region_map.compute_partition_sizes(box)
        totals = sum_by_region(region_map, self.values_by_partition)
        sizes = sum_by_region(region_map, partition_sizes)
        innermost_counts: dict[int, int] = defaultdict(int)
        for partition_id in partition_sizes.keys() | self.values_by_partition.keys():
            values = self.values_by_partition.get(partition_id, self._create_zero_values())
            innermost_id = region_map.get_partition(partition_id).region_ids[0]
            innermost_counts[innermost_id] += NucleusCounts(values).nucleus_count

        def build_columns(region_id: int, hemisphere: str | None) -> dict[str, Any]:
            counts = NucleusCounts(totals.get((region_id, hemisphere), self._create_zero_values()))
            size = sizes.get((region_id, hemisphere), 0) * size_per_voxel
            is_present = size > 0 or counts.nucleus_count > 0 or region_id == OUTSIDE_REGION_ID
            corrected_count = counts.compute_edge_corrected_count(image_mean_voxel_count)
            columns = {
                "count": counts.nucleus_count,
                f"{size_name}_{unit}": size,
                f"density_per_{unit}": corrected_count / size if size else None,
            } | counts.get_marker_counts(self.channels, self.has_calls)
            columns |= compute_marker_densities(columns)
            suffix = f"_{hemisphere}" if hemisphere else ""
            return {name + suffix: value if is_present else None for name, value in columns.items()}

        rows = []
        region_ids = sorted({*innermost_counts, *region_map.regions} - {OUTSIDE_REGION_ID})
        for region_id in [*region_ids, OUTSIDE_REGION_ID]:
            default_name = "outside" if region_id == OUTSIDE_REGION_ID else ""
            name, parent = region_map.regions.get(region_id, Region(default_name))
            columns = build_columns(region_id, None)
            for hemisphere in region_map.hemisphere_names:
                columns |= build_columns(region_id, hemisphere)
            own_count = None if columns["count"] is None else innermost_counts[region_id]
            rows.append(
                {"id": region_id, "name": name, "parent": parent, "own_count": own_count} | columns
            )
        return rows
