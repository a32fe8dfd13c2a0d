"""The job that segments each block with its halo, and keeps the nuclei that the block owns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ranca_jax.blockwise.input_image import NUCLEAR_SOURCE, ImageHeader, InputImage, get_crop_box
from ranca_jax.blockwise.jobs.ownership import measure_owned_nuclei
from ranca_jax.blockwise.jobs.tile_measurement import remeasure_in_tiles
from ranca_jax.blockwise.layout import Layout
from ranca_jax.blockwise.sources import ReadRecorder, Source
from ranca_jax.blockwise.store import BlockResult, MapStore, merge_slab_results
from ranca_jax.calibration.estimate import CalibrationResult, calibrate_image, transpose_reader
from ranca_jax.geometry import Box, get_box_origin, get_box_shape, get_relative_box
from ranca_jax.inference.parameters import Calibration
from ranca_jax.inference.predictor import FirstPassCache, TiledPredictor
from ranca_jax.measurement.quality_flags import compute_quality_statistics
from ranca_jax.model import Model, NetworkSequence
from ranca_jax.networks.outputs import FOREGROUND, NUCLEUS
from ranca_jax.networks.quantized_maps import QuantizedMaps
from ranca_jax.pipeline import SlabSegmenter
from ranca_jax.run_length import RunLengthLabels


def _resample_probabilities(
    calibration: Calibration, maps: QuantizedMaps, window: Box, slab: Box
) -> np.ndarray:
    """Convert the working-grid `maps` of `window` to (2, z, y, x) probabilities of `slab`."""
    shape = tuple(get_box_shape(window)[axis] for axis in calibration.axes)
    inverse_axes = np.argsort(calibration.axes)
    slab_in_window = get_relative_box(slab, window)
    channels = (
        calibration.grid.resample_to_image(maps[:, channel], shape)
        for channel in (FOREGROUND, NUCLEUS)
    )
    return np.stack([channel.transpose(inverse_axes)[slab_in_window] for channel in channels])


@dataclass(frozen=True, eq=False)
class SegmentJob:
    model: Model
    fast: bool
    header: ImageHeader
    calibration: Calibration
    layout: Layout
    sources: Mapping[str, Source]
    map_store: MapStore | None = None
    cached_predictions: FirstPassCache = field(default_factory=dict)  # from the calibration
    progress_title = "blocks"

    def process_block(self, index: int, recorder: ReadRecorder) -> BlockResult:
        axes = self.calibration.axes
        predictor = TiledPredictor(
            self.model,
            NetworkSequence.from_config(self.model.config, self.fast),
            self.calibration,
            tuple(self.layout.shape[axis] for axis in axes),
            self.cached_predictions,
        )
        read_box = transpose_reader(partial(recorder.read, NUCLEAR_SOURCE), axes)
        segmenter = SlabSegmenter(predictor, read_box)
        results = (self._process_slab(segmenter, slab) for slab in self.layout.iter_slabs(index))
        return merge_slab_results([remeasure_in_tiles(result, recorder) for result in results])

    def _process_slab(self, segmenter: SlabSegmenter, slab: Box) -> BlockResult:
        calibration = self.calibration
        axes = calibration.axes
        window = self.layout.expand_box(slab, self.layout.halo)
        segmentation = segmenter.segment_window(tuple(window[axis] for axis in axes))
        transposed_slab = tuple(get_relative_box(slab, window)[axis] for axis in axes)
        runs = RunLengthLabels.from_rows(segmentation.instances.runs)
        statistics = compute_quality_statistics(
            segmentation.raw[transposed_slab],
            runs.translate(-get_box_origin(transposed_slab)),
            calibration.typical_diameter_px,
        )
        if self.map_store:
            maps = segmentation.maps[:, : NUCLEUS + 1].copy()
            self.map_store.save(
                slab, partial(_resample_probabilities, calibration, maps, window, slab)
            )
        segmentation = segmentation.restore_axis_order(axes)
        instances = segmentation.instances
        extra_columns = {
            "confidence": instances.confidence,
            "doubt": instances.uncertainty,
            "from_clump": segmentation.from_clump,
        }
        runs = RunLengthLabels.from_rows(instances.runs)
        result = measure_owned_nuclei(
            self.header, segmentation.raw, runs, extra_columns, window, slab
        )
        return result._replace(quality_statistics=result.quality_statistics | statistics)


def calibrate_input(
    model: Model, image: InputImage, recorder: ReadRecorder, shared_diameter: float | None = None
) -> CalibrationResult:
    """Estimate the calibration from the full image, even if the options have a crop."""
    return calibrate_image(
        model,
        partial(recorder.read, NUCLEAR_SOURCE),
        image.header.shape,
        fast=image.options.fast,
        diameter=image.options.diameter,
        planes=image.options.planes,
        voxel_um=image.header.voxel_um,
        shared_diameter=shared_diameter,
    )


def create_segment_job(
    model: Model, image: InputImage, estimate: CalibrationResult, map_store: MapStore | None
) -> SegmentJob:
    """Create the job that segments `image`. It saves probabilities if `map_store` is given."""
    shape = image.header.shape
    crop_box = get_crop_box(shape, image.options)
    layout = Layout.from_calibration(
        shape, crop_box, estimate.calibration, model.config, image.options.block
    )
    # With several blocks, the calibration's tile saves little, and may be on another device.
    reuses_predictions = len(layout) == 1 and image.staging_directory is None
    return SegmentJob(
        model=model,
        fast=image.options.fast,
        header=image.header,
        calibration=estimate.calibration,
        layout=layout,
        sources={NUCLEAR_SOURCE: image.sources[NUCLEAR_SOURCE]},
        map_store=map_store,
        cached_predictions=estimate.first_pass_cache if reuses_predictions else {},
    )
