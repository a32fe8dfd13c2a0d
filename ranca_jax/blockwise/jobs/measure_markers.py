"""The job that measures marker channels around stored nuclei, and expands the nuclei to cells."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ranca_jax.blockwise.input_image import NUCLEAR_SOURCE, ImageHeader
from ranca_jax.blockwise.jobs.tile_measurement import measure_in_tiles
from ranca_jax.blockwise.labels import BlockwiseLabels
from ranca_jax.blockwise.layout import Layout
from ranca_jax.blockwise.sources import ReadRecorder, Source
from ranca_jax.blockwise.store import BlockResult, merge_slab_results
from ranca_jax.errors import RancaError
from ranca_jax.geometry import Box, get_box_origin, get_box_shape
from ranca_jax.inference.intensity import fill_non_finite
from ranca_jax.measurement.cells import expand_nuclei
from ranca_jax.measurement.dark_levels import (
    DARK_RADIUS_DIAMETERS,
    compute_patch_px,
    find_dark_levels,
)
from ranca_jax.measurement.markers import (
    NUCLEAR_SIGNAL,
    compute_mean_intensities,
    compute_ring_width_px,
    get_column_prefix,
    measure_nuclear_contrast,
)
from ranca_jax.measurement.nuclei import (
    Columns,
    RegionProperties,
    build_size_columns,
    convert_to_table_units,
    get_centroids,
)
from ranca_jax.measurement.ratios import (
    compute_cytoplasm_radius_px,
    compute_midmeans,
    find_ratio_compartments,
)
from ranca_jax.options import Options
from ranca_jax.run_length import RunLengthLabels

_MAX_EXPANSION_DIAMETERS = 8
# Zeros are padding, and no background, if the nuclear channel's own background is this many
# standard deviations above zero.
_MIN_PADDING_SNR = 5


def select_label_range(runs: RunLengthLabels, label_range: range) -> RunLengthLabels:
    """Return the runs whose label ids are in `label_range`, renumbered from 1."""
    runs = runs.select_runs(
        (runs.label_ids >= label_range.start) & (runs.label_ids < label_range.stop)
    )
    return runs._replace(label_ids=runs.label_ids - (label_range.start - 1))


def iter_owned_ids(nuclei: BlockwiseLabels, index: int) -> Iterator[tuple[Box, range]]:
    """Yield each slab of block `index` that has nuclei, with the label ids of those nuclei."""
    axis = nuclei.layout.depth_axis
    centroid_planes = np.floor(get_centroids(nuclei.store.load_columns(index))[axis] + 0.5)
    owned_ids = range(1, 1)
    # The rows are ordered by slab, so each slab owns a contiguous range of ids.
    for slab in nuclei.layout.iter_slabs(index):
        is_owned = (centroid_planes >= slab[axis].start) & (centroid_planes < slab[axis].stop)
        owned_ids = range(owned_ids.stop, owned_ids.stop + np.count_nonzero(is_owned))
        if owned_ids:
            yield slab, owned_ids


@dataclass(frozen=True, eq=False)
class MarkerJob:
    """Each block's result has one row per row of `nuclei`, and the runs of the expanded cells."""

    header: ImageHeader
    nuclei: BlockwiseLabels  # unfiltered, because an excluded nucleus is still not background
    channels: tuple[str, ...]
    diameter_px: float
    expansion: float  # in the table's unit: micrometres if the voxel size is known, else pixels
    layout: Layout
    sources: Mapping[str, Source]
    progress_title = "markers"

    @classmethod
    def from_options(
        cls,
        header: ImageHeader,
        nuclei: BlockwiseLabels,
        diameter_px: float,
        options: Options,
        sources: Mapping[str, Source],
    ) -> MarkerJob:
        """Create the job on the blocks of `nuclei`, with a halo that fits the rings and cells."""
        voxel_size = np.array(header.voxel_um or (1, 1, 1))
        expansion = convert_to_table_units(options.expand, header.voxel_um) if options.expand else 0
        expansion_px = expansion / voxel_size[2]
        if expansion_px > max(_MAX_EXPANSION_DIAMETERS * diameter_px, 100):
            raise RancaError(
                f"--expand is {expansion_px:.0f} px, over {_MAX_EXPANSION_DIAMETERS} times the "
                f"nucleus width of {diameter_px:.0f} px: check its value and unit (um or px)"
            )
        # Doubled, because a neighbour that competes for a cell's outermost voxel can be as far
        # from that voxel as the cell's own nucleus.
        ring_px = compute_cytoplasm_radius_px(diameter_px)  # at least the width of the ring
        extra_halo = np.ceil(2 * expansion / voxel_size + [1, 2 * ring_px, 2 * ring_px])
        background_px = math.ceil(DARK_RADIUS_DIAMETERS * diameter_px)
        background_px += compute_patch_px(diameter_px) + ring_px
        halo = np.maximum(nuclei.layout.halo + extra_halo, [0, background_px, background_px])
        layout = replace(
            nuclei.layout, halo=tuple(halo.astype(int).tolist()), unit=(1, 1, 1), reach=(0, 0, 0)
        )
        channels = tuple(marker.channel for marker in options.markers)
        return cls(
            header, nuclei, channels, diameter_px, expansion, layout, sources if channels else {}
        )

    def _measure_channels(
        self,
        runs: RunLengthLabels,
        owned_ids: range,
        cells: RunLengthLabels,
        window: Box,
        recorder: ReadRecorder,
    ) -> Columns:
        """Return the intensity columns. `runs` and `cells` are relative to `window`."""
        shape = get_box_shape(window)
        ring_width_px = compute_ring_width_px(self.diameter_px)
        ring_labels = expand_nuclei(runs, shape, ring_width_px, (np.inf, 1, 1))
        occupied_mask = ring_labels > 0
        # Erase the nuclei, which leaves the rings.
        runs._replace(label_ids=np.zeros_like(runs.label_ids)).rasterize(ring_labels)
        nuclei = RegionProperties.from_runs(select_label_range(runs, owned_ids))
        rings = select_label_range(RunLengthLabels.from_labels(ring_labels), owned_ids)
        compartments = {"ring": rings} | ({"cell": cells} if self.expansion else {})
        # The ratio is measured in the plane of the centroid, where axial blur mixes in the least.
        centre_planes = np.floor(nuclei.centroids[0] + 0.5)
        core, cytoplasm = (
            owned.select_runs(owned.start[0] == centre_planes[owned.label_ids - 1])
            for compartment in find_ratio_compartments(runs, shape, self.diameter_px)
            for owned in [select_label_range(compartment, owned_ids)]
        )

        def read_source(name: str) -> np.ndarray:
            if not owned_ids:
                return np.zeros(shape, np.uint8)
            return fill_non_finite(recorder.read(name, window))

        nuclear_image = read_source(NUCLEAR_SOURCE)
        nuclear = measure_nuclear_contrast(nuclear_image, occupied_mask, nuclei, self.diameter_px)
        has_offset = nuclear["background"] > _MIN_PADDING_SNR * nuclear["noise"]
        is_zero = nuclear_image == 0
        columns = {NUCLEAR_SIGNAL: nuclear["nucleus"]}
        for index, channel in enumerate(self.channels):
            image = read_source(str(index))
            contrast = measure_nuclear_contrast(image, occupied_mask, nuclei, self.diameter_px)
            measure = partial(compute_mean_intensities, image, count=len(owned_ids))
            find_levels = partial(
                find_dark_levels,
                image,
                origin=get_box_origin(window),
                centroids=nuclei.centroids,
                diameter_px=self.diameter_px,
            )
            dark = np.array(find_levels(occupied_mask))
            if has_offset.any() and is_zero.any():
                dark = np.where(has_offset, find_levels(occupied_mask | is_zero), dark)
            fallback = [contrast["background"], contrast["noise"], np.zeros(len(owned_ids))]
            level, noise, fraction = np.where(np.isnan(dark), fallback, dark)
            core_means = compute_midmeans(image, core, len(owned_ids))
            whole_means = contrast["nucleus"] + contrast["background"]
            prefix = get_column_prefix(channel)
            columns |= {
                f"{prefix}_nucleus": contrast.pop("nucleus"),
                **{
                    f"{prefix}_{name}": measure(area) - level for name, area in compartments.items()
                },
                **{f"{prefix}_{name}": values for name, values in contrast.items()},
                f"{prefix}_dark_level": level,
                f"_{prefix}_dark_noise": noise,
                f"_{prefix}_dark_fraction": fraction,
                f"_{prefix}_core": np.where(np.isnan(core_means), whole_means, core_means),
                f"_{prefix}_cytoplasm": compute_midmeans(image, cytoplasm, len(owned_ids)),
            }
        return columns

    def _process_window(
        self, runs: RunLengthLabels, owned_ids: range, window: Box, recorder: ReadRecorder
    ) -> BlockResult:
        """Measure the nuclei `owned_ids`. `runs` has their neighbours too, in image coordinates."""
        origin = get_box_origin(window)
        shape = get_box_shape(window)
        voxel_um = self.header.voxel_um
        runs = runs.translate(-origin).clip_to_shape(shape).sort_in_raster_order()
        columns: Columns = {}
        cells = RunLengthLabels.create_empty()
        if self.expansion:
            cells = RunLengthLabels.from_labels(
                expand_nuclei(runs, shape, self.expansion, voxel_um or (1, 1, 1))
            )
            cells = select_label_range(cells, owned_ids)
            voxel_counts = np.bincount(cells.label_ids, cells.length, len(owned_ids) + 1)[1:]
            size_columns = build_size_columns(voxel_counts, self.header.is_2d, voxel_um)
            columns |= {f"cell_{name}": values for name, values in size_columns.items()}
        if self.channels:
            columns |= measure_in_tiles(
                self._measure_channels, runs, owned_ids, cells, window, recorder
            )
        return BlockResult(columns, cells.translate(origin), {})

    def _load_neighbourhood_runs(self, index: int) -> RunLengthLabels:
        """Return the runs of block `index` and of the nuclei in its halo, with distinct ids."""
        window = self.layout.expand_box(self.layout.get_block_box(index), self.layout.halo)
        # The block itself comes first, so that its label ids still match its rows.
        indices = [index, *(k for k in self.nuclei.find_blocks_near(window) if k != index)]
        id_offsets = np.cumsum([0, *self.nuclei.block_counts[indices[:-1]]])
        block_runs = (self.nuclei.store.load_runs(k, window) for k in indices)
        return RunLengthLabels.concatenate(
            [
                runs._replace(label_ids=runs.label_ids + offset)
                for runs, offset in zip(block_runs, id_offsets, strict=True)
            ]
        )

    def process_block(self, index: int, recorder: ReadRecorder) -> BlockResult:
        if not self.nuclei.block_counts[index]:  # an empty result must still have the columns
            no_runs = RunLengthLabels.create_empty()
            return self._process_window(no_runs, range(1, 1), (slice(0, 1),) * 3, recorder)
        runs = self._load_neighbourhood_runs(index)
        layout = self.layout
        return merge_slab_results(
            [
                self._process_window(
                    runs, owned_ids, layout.expand_box(slab, layout.halo), recorder
                )
                for slab, owned_ids in iter_owned_ids(self.nuclei, index)
            ]
        )
