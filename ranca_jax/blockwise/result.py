"""The segmentation of one image, as the writers, the report and the Python API consume it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any, NamedTuple, cast

import numpy as np

from ranca_jax.blockwise.input_image import ImageHeader
from ranca_jax.blockwise.jobs.ownership import NON_FINITE_COUNT_KEY
from ranca_jax.blockwise.labels import BlockwiseLabels, iter_table_chunks
from ranca_jax.blockwise.spot_tables import StoredSpots
from ranca_jax.blockwise.store import BlockStore, MapStore
from ranca_jax.geometry import Box, get_relative_box
from ranca_jax.inference.parameters import Calibration
from ranca_jax.io.atlas import describe_unnamed_regions
from ranca_jax.measurement.counts import CountSummary
from ranca_jax.measurement.filters import find_excluded_rows
from ranca_jax.measurement.marker_thresholds import MarkerRule
from ranca_jax.measurement.markers import get_column_prefix
from ranca_jax.measurement.nuclei import (
    Columns,
    concatenate_tables,
    estimate_typical_width_px,
    get_centroids,
    sample_rows,
)
from ranca_jax.measurement.quality_flags import (
    QualityStatistics,
    find_atlas_flags,
    find_quality_flags,
)
from ranca_jax.measurement.ratios import (
    OutsideLevel,
    compute_ratio_columns,
    estimate_outside_level,
    has_ratio_measurements,
)
from ranca_jax.measurement.regions import RegionMap, get_innermost_region_ids
from ranca_jax.measurement.spot_thresholds import SpotRule
from ranca_jax.measurement.spots import get_spots_prefix
from ranca_jax.options import FILTER_OPTIONS, Marker, Options
from ranca_jax.run_length import RunLengthLabels

SAMPLE_ROW_COUNT = 200_000
_NO_THRESHOLD_NOTE = (
    "no nucleus was classified in channel {channel}, because all have a similar signal above the "
    "noise, which could be staining or background; add a negative control to the sample sheet's "
    "column `control`, or give a threshold with --marker {channel}=VALUE"
)
_NO_OUTSIDE_NOTE = (
    "channel {channel} has no nuclear to cytoplasmic ratio, because no background was found "
    "outside the cells; add an image with gaps between its cells to the run"
)
_BORROWED_OUTSIDE_NOTE = (
    "no background was found outside the cells in channel {channel}, so its nuclear to cytoplasmic "
    "ratio uses that of the run's other images"
)
_TEXTURE_NOTE = (
    "the diffuse staining in channel {channel} is uneven, so the threshold for foci was raised "
    "above its texture; to count fainter foci, give a threshold with --spots {channel}=VALUE"
)


class _ColumnSource(NamedTuple):
    """The part of a `BlockStore` that `iter_table_chunks` takes extra columns from."""

    load_columns: Callable[[int], Columns]


@dataclass(frozen=True)
class BlockwiseProbabilities:
    """An image's probability maps, loaded by slab. Its length is the number of blocks."""

    labels: BlockwiseLabels
    store: MapStore

    def __len__(self) -> int:
        return len(self.labels.layout)

    def iter_slabs(self, index: int) -> Iterator[tuple[Box, np.ndarray]]:
        """Yield the box, relative to the crop, and the maps of each slab of block `index`."""
        layout = self.labels.layout
        for slab in layout.iter_slabs(index):
            yield get_relative_box(slab, layout.crop_box), self.store.load(slab)


@dataclass(frozen=True, eq=False)
class SegmentationResult:
    """The nuclei of one image with their measurements, loaded lazily from the block stores.

    Attributes:
        header: The image's metadata.
        options: The options that select the filters and markers.
        unfiltered_nuclei: All nuclei, before any filter.
        quality_statistics: The sums over all blocks from which quality flags are derived.
        calibration: The estimated or given scale; None for imported labels.
        marker_measurements: The marker columns and cell runs, if either was requested.
        map_store: The probability maps, if they were stored.
        regions: The region map, if one was given.
        marker_rules: One rule for each of `options.markers`.
        spots: The candidate foci of each of `options.spots`.
        spot_rules: One rule for each of `options.spots`.
        run_outside_levels: By marker channel, the background of the run's images that have one.
    """

    header: ImageHeader
    options: Options
    unfiltered_nuclei: BlockwiseLabels
    quality_statistics: QualityStatistics
    calibration: Calibration | None = None
    marker_measurements: BlockwiseLabels | None = None
    map_store: MapStore | None = None
    regions: RegionMap | None = None
    marker_rules: Sequence[MarkerRule] = ()
    spots: Sequence[StoredSpots] = ()
    spot_rules: Sequence[SpotRule] = ()
    run_outside_levels: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def nuclei(self) -> BlockwiseLabels:
        """The nuclei that pass the filters."""
        if all(getattr(self.options, name) in (None, False) for name in FILTER_OPTIONS):
            return self.unfiltered_nuclei
        return self.unfiltered_nuclei.apply_filters(
            partial(find_excluded_rows, options=self.options, voxel_um=self.header.voxel_um)
        )

    @property
    def cells(self) -> BlockwiseLabels:
        """The expanded nuclei, with the same ids as `nuclei`."""
        measurements = self.marker_measurements
        assert measurements
        return replace(self.nuclei, layout=measurements.layout, store=measurements.store)

    @property
    def probabilities(self) -> BlockwiseProbabilities:
        assert self.map_store
        return BlockwiseProbabilities(self.unfiltered_nuclei, self.map_store)

    def _iter_marker_rules(self) -> Iterator[tuple[Marker, MarkerRule]]:
        return zip(self.options.markers, self.marker_rules, strict=True)

    def _load_measured_columns(self, index: int) -> Columns:
        """Return the columns on markers, cells and foci, for all nuclei of block `index`."""
        measurements = self.marker_measurements
        columns = dict(measurements.store.load_columns(index)) if measurements else {}
        for spots, rule in zip_longest(self.spots, self.spot_rules):
            columns |= spots.load_nucleus_columns(index, rule.threshold if rule else None)
        return columns

    def _iter_measurements(self, near_box: Box | None = None) -> Iterator[Columns]:
        extra_store = cast(BlockStore, _ColumnSource(self._load_measured_columns))
        return iter_table_chunks(self.nuclei, extra_store, near_box)

    @cached_property
    def own_outside_levels(self) -> dict[str, OutsideLevel]:
        """By marker channel, the intensity outside the cells of this image."""
        if not (self.options.markers and self.marker_measurements):
            return {}
        nuclei = self.unfiltered_nuclei
        chunks = iter_table_chunks(nuclei, self.marker_measurements.store)
        sample = sample_rows(chunks, SAMPLE_ROW_COUNT / max(nuclei.count, 1))
        return {
            marker.channel: estimate_outside_level(sample, marker.channel)
            for marker in self.options.markers
            if has_ratio_measurements(sample, marker.channel)
        }

    @property
    def outside_levels(self) -> dict[str, OutsideLevel]:
        """`own_outside_levels`, with the run's level in place of a missing one."""
        return {
            channel: OutsideLevel(self.run_outside_levels.get(channel))
            if own.level is None
            else own
            for channel, own in self.own_outside_levels.items()
        }

    def _iter_measurements_with_calls(self, near_box: Box | None = None) -> Iterator[Columns]:
        for chunk in self._iter_measurements(near_box):
            yield chunk | {
                f"{get_column_prefix(marker.channel)}_positive": rule.call_positives(chunk, marker)
                for marker, rule in self._iter_marker_rules()
            }

    def iter_tables(self) -> Iterator[Columns]:
        """Yield the public table of nuclei, one chunk per block."""
        for chunk in self._iter_measurements_with_calls():
            for channel, outside in self.outside_levels.items():
                chunk.update(compute_ratio_columns(chunk, channel, outside))
            if self.regions:
                chunk["region"] = get_innermost_region_ids(self.regions, get_centroids(chunk))
            yield {name: values for name, values in chunk.items() if not name.startswith("_")}

    @property
    def spot_channels(self) -> list[str]:
        return [spots.channel for spots in self.spots]

    def iter_spot_tables(self, index: int, near_box: Box | None = None) -> Iterator[Columns]:
        """Yield the foci of `spots[index]`, for each block or for those near `near_box`."""
        nuclei = self.nuclei
        for block in nuclei.find_blocks_near(near_box) if near_box else nuclei.occupied_blocks:
            yield self.spots[index].load_spots(
                block,
                self.spot_rules[index].threshold,
                nuclei.get_ids(block),
                self.header.is_2d,
                self.header.voxel_um,
            )

    def iter_tables_with_runs(self) -> Iterator[tuple[Columns, RunLengthLabels]]:
        block_runs = map(self.nuclei.load_runs, self.nuclei.occupied_blocks)
        return zip(self.iter_tables(), block_runs, strict=True)

    def load_rows_near(self, box: Box) -> Columns:
        """Return the rows of all blocks whose nuclei may overlap `box`."""
        return concatenate_tables(list(self._iter_measurements_with_calls(box)))

    def sample_rows(self, fraction: float | None = None) -> Columns:
        """Sample `fraction` of the filtered rows, without marker calls.

        The default fraction gives about `SAMPLE_ROW_COUNT` rows.
        """
        fraction = fraction or SAMPLE_ROW_COUNT / max(self.nuclei.count, 1)
        return sample_rows(self._iter_measurements(), fraction)

    @cached_property
    def _unfiltered_sample(self) -> Columns:
        fraction = SAMPLE_ROW_COUNT / max(self.unfiltered_nuclei.count, 1)
        return sample_rows(iter_table_chunks(self.unfiltered_nuclei), fraction)

    @property
    def typical_width_px(self) -> float | None:
        """The in-plane width of a typical nucleus, measured from the labels alone."""
        return estimate_typical_width_px(self._unfiltered_sample)

    @property
    def diameter_px(self) -> float | None:
        return self.calibration.diameter_px if self.calibration else self.typical_width_px

    @cached_property
    def count_summary(self) -> CountSummary:
        return CountSummary.from_table_chunks(
            self._iter_measurements_with_calls(),
            [marker.channel for marker in self.options.markers],
            [rule.threshold is not None for rule in self.marker_rules],
            self.regions,
        )

    def get_region_rows(self) -> list[dict[str, Any]]:
        return self.count_summary.build_region_rows(
            self.unfiltered_nuclei.layout.crop_box, self.header.is_2d, self.header.voxel_um
        )

    def get_marker_summary(self) -> dict[str, Any]:
        """Return the summary's marker columns: thresholds, bleed-through and positive counts."""
        columns: dict[str, Any] = {}
        for marker, rule in self._iter_marker_rules():
            prefix = get_column_prefix(marker.channel)
            columns[f"{prefix}_threshold"] = rule.threshold and float(f"{rule.threshold:.6g}")
            columns[f"{prefix}_leak"] = float(f"{rule.bleed_through:.4g}")
        sample = self.sample_rows() if self.outside_levels else {}
        for channel, outside in self.outside_levels.items():
            prefix = get_column_prefix(channel)
            ratios = np.ma.compressed(
                compute_ratio_columns(sample, channel, outside)[f"{prefix}_ratio"]
            )
            columns[f"{prefix}_outside"] = outside.level and float(f"{outside.level:.6g}")
            columns[f"{prefix}_median_ratio"] = (
                float(f"{np.median(ratios):.4g}") if len(ratios) else None
            )
        return columns | self.count_summary.get_marker_counts()

    def get_spot_summary(self) -> dict[str, Any]:
        """Return the summary's columns on foci: each channel's threshold, total and mean count."""
        columns: dict[str, Any] = {}
        for index, (spots, rule) in enumerate(zip(self.spots, self.spot_rules, strict=True)):
            prefix = get_spots_prefix(spots.channel)
            total = sum(len(table["nucleus_id"]) for table in self.iter_spot_tables(index))
            count = self.nuclei.count
            columns[f"{prefix}_threshold"] = rule.threshold
            columns[f"{prefix}_total"] = total
            columns[f"{prefix}_per_nucleus"] = float(f"{total / count:.6g}") if count else None
        return columns

    def get_density_column(self) -> dict[str, float]:
        """Return the summary's density column. A nucleus cut by the border counts fractionally."""
        voxel_um = self.header.voxel_um
        ndim = 2 if self.header.is_2d else 3
        unit = f"mm{ndim}" if voxel_um else "px"
        voxel_size = math.prod(step_um / 1000 for step_um in voxel_um[-ndim:]) if voxel_um else 1
        image_size = math.prod(self.unfiltered_nuclei.shape) * voxel_size
        density = self.count_summary.total.compute_edge_corrected_count() / image_size
        return {f"density_per_{unit}": float(f"{density:.6g}")}

    def get_flags(self) -> list[str]:
        return find_quality_flags(
            self.calibration, self._unfiltered_sample, self.quality_statistics
        ) + find_atlas_flags(self.count_summary.outside_fraction if self.regions else None)

    def get_notes(self) -> list[str]:
        notes = list(self.header.notes)
        if self.regions:
            notes.extend(describe_unnamed_regions(self.regions))
        if self.calibration and self.calibration.has_independent_planes:
            notes.append("the planes are further apart than a nucleus, so each was counted alone")
        if non_finite_count := int(self.quality_statistics.get(NON_FINITE_COUNT_KEY, 0)):
            notes.append(f"{non_finite_count} NaN or infinite pixels were treated as missing")
        for channel, outside in self.outside_levels.items():
            if self.own_outside_levels[channel].level is None and self.nuclei.count:
                note = _NO_OUTSIDE_NOTE if outside.level is None else _BORROWED_OUTSIDE_NOTE
                notes.append(note.format(channel=channel))
        for spots, spot_rule in zip(self.spots, self.spot_rules, strict=True):
            if spot_rule.is_from_texture:
                notes.append(_TEXTURE_NOTE.format(channel=spots.channel))
        return notes + [
            _NO_THRESHOLD_NOTE.format(channel=marker.channel)
            for marker, rule in self._iter_marker_rules()
            if rule.threshold is None
        ]
