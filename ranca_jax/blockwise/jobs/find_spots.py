"""The job that finds the candidate foci of one channel in stored nuclei."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ranca_jax.blockwise.input_image import ImageHeader
from ranca_jax.blockwise.jobs.measure_markers import iter_owned_ids, select_label_range
from ranca_jax.blockwise.labels import BlockwiseLabels
from ranca_jax.blockwise.layout import Layout
from ranca_jax.blockwise.sources import ReadRecorder, Source
from ranca_jax.blockwise.store import BlockResult
from ranca_jax.geometry import get_box_origin
from ranca_jax.inference.intensity import fill_non_finite
from ranca_jax.measurement.nuclei import Columns, concatenate_tables
from ranca_jax.measurement.spots import CROP_MARGIN, create_spot_filter, detect_spots
from ranca_jax.options import Options
from ranca_jax.run_length import RunLengthLabels

_SPOT_SOURCE = "spots"
_MAX_DIAMETER_RATIO = 2  # of a nucleus to the typical one, as far as it scales the widest focus
_SURROUNDING_PX = 8  # with a fifth of that diameter, how far beyond its nucleus a focus is compared


def get_spot_source(sources: Mapping[str, Source], options: Options, index: int) -> Source:
    """Return the channel of `options.spots[index]` from an `InputImage`'s `sources`."""
    return sources[str(len(options.markers) + index)]


@dataclass(frozen=True, eq=False)
class SpotJob:
    """Each block's result has the rows of `detect_spots`, in image coordinates, and no runs."""

    header: ImageHeader
    nuclei: BlockwiseLabels  # unfiltered, so that a change of the filters needs no new run
    diameter_px: float
    sources: Mapping[str, Source]
    progress_title = "foci"

    def with_source(self, source: Source) -> SpotJob:
        return replace(self, sources={_SPOT_SOURCE: source})

    @property
    def _margin(self) -> tuple[int, int, int]:
        """The voxels around a nucleus that its foci depend on."""
        margin_px = _SURROUNDING_PX + math.ceil(_MAX_DIAMETER_RATIO * self.diameter_px / 5)
        return CROP_MARGIN[0], margin_px, margin_px

    @property
    def layout(self) -> Layout:
        layout = self.nuclei.layout
        halo = np.add(layout.halo, layout.unit) + self._margin
        return replace(layout, halo=tuple(halo.tolist()), unit=(1, 1, 1), reach=(0, 0, 0))

    def _detect(self, image: np.ndarray, runs: RunLengthLabels, nucleus_count: int) -> Columns:
        spot_filter = create_spot_filter(self.header.is_2d, self.header.voxel_um)
        max_diameter_px = _MAX_DIAMETER_RATIO * self.diameter_px
        return detect_spots(image, runs, nucleus_count, max_diameter_px, spot_filter)

    def _process_nuclei(
        self, block_runs: RunLengthLabels, owned_ids: range, recorder: ReadRecorder
    ) -> Columns:
        runs = select_label_range(block_runs, owned_ids)
        stops = (runs.start + np.outer([0, 0, 1], runs.length - 1)).max(1) + 1
        bounds = tuple(map(slice, runs.start.min(1).tolist(), stops.tolist(), strict=True))
        window = self.layout.expand_box(bounds, self._margin)
        origin = get_box_origin(window)
        image = fill_non_finite(recorder.read(_SPOT_SOURCE, window))
        columns = self._detect(image, runs.translate(-origin), len(owned_ids))
        columns["nucleus"] += owned_ids.start - 1
        for axis, offset in zip("zyx", origin, strict=True):
            columns[f"{axis}_px"] += offset
        return columns

    def process_block(self, index: int, recorder: ReadRecorder) -> BlockResult:
        no_runs = RunLengthLabels.create_empty()
        tables = [self._detect(np.zeros((1, 1, 1)), no_runs, 0)]  # has the columns, and no rows
        if self.nuclei.block_counts[index]:
            runs = self.nuclei.store.load_runs(index)
            tables += [
                self._process_nuclei(runs, owned_ids, recorder)
                for _, owned_ids in iter_owned_ids(self.nuclei, index)
            ]
        return BlockResult(concatenate_tables(tables), no_runs, {})
