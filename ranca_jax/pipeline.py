"""The complete method on one window of an image: inference, then postprocessing."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ranca_jax.geometry import Box, ceil_div, get_box_shape, get_relative_box
from ranca_jax.inference.parameters import Calibration
from ranca_jax.inference.predictor import Predictions, TiledPredictor
from ranca_jax.inference.resample import Grid
from ranca_jax.model import Model, NetworkSequence
from ranca_jax.networks.outputs import CHANNEL_COUNT
from ranca_jax.networks.quantized_maps import QuantizedMaps
from ranca_jax.postprocessing.contrast_filter import measure_contrasts, remove_low_contrast
from ranca_jax.postprocessing.decode import Instances, decode_instances
from ranca_jax.run_length import encode_runs


class WindowSegmentation(NamedTuple):
    """One window's voxels, with the nuclei and the maps that were predicted from them."""

    raw: np.ndarray
    instances: Instances  # on the grid of `raw`
    from_clump: np.ndarray  # by label id: whether the centroid is in the clump region
    maps: QuantizedMaps  # on the working grid

    def restore_axis_order(self, axes: tuple[int, ...]) -> WindowSegmentation:
        """Return a copy in which `raw` and the runs are no longer transposed by `axes`."""
        if axes == (0, 1, 2):
            return self
        inverse_axes = tuple(np.argsort(axes).tolist())
        runs = encode_runs(np.ascontiguousarray(self.rasterize_labels().transpose(inverse_axes)))
        return self._replace(
            raw=self.raw.transpose(inverse_axes), instances=self.instances._replace(runs=runs)
        )

    def rasterize_labels(self) -> np.ndarray:
        """Return the int32 label image, with the shape of `raw`."""
        return self.instances.rasterize_labels(self.raw.shape)


def _get_working_window(grid: Grid, window: Box) -> tuple[range, slice, slice]:
    """Return the planes, rows and columns of the working grid that `window` covers."""
    starts_yx = (round(axis_slice.start * grid.zoom) for axis_slice in window[1:])
    starts = (window[0].start // grid.binning, *starts_yx)
    stops = grid.get_working_shape(tuple(axis_slice.stop for axis_slice in window))
    # A thin window at the far edge could round to zero working pixels, so keep at least one.
    planes, rows, columns = (
        slice(min(start, stop - 1), stop) for start, stop in zip(starts, stops, strict=True)
    )
    return range(planes.start, planes.stop), rows, columns


class _PlaneBuffer:
    """A box of raw voxels that slides along z. Planes that stay inside it are not read again."""

    def __init__(self, read: Callable[[Box], np.ndarray]) -> None:
        self._read = read
        self._box: Box = ()
        self._raw = np.empty(0)

    def move_to(self, box: Box) -> None:
        planes, *slices_yx = box
        if self._box and self._box[0].start <= planes.start < self._box[0].stop:
            chunks = [self._raw[planes.start - self._box[0].start :]]
            if self._box[0].stop < planes.stop:
                chunks.append(self._read((slice(self._box[0].stop, planes.stop), *slices_yx)))
            self._raw = np.concatenate(chunks)
        else:
            self._raw = self._read(box)
        self._box = box

    def read(self, box: Box) -> np.ndarray:
        return self._raw[get_relative_box(box, self._box)]


class SlabSegmenter:
    """Segments a series of windows with the same rows and columns, in order of increasing z.

    Windows may overlap, and must start on the working grid. No plane is read or predicted twice.
    """

    def __init__(self, predictor: TiledPredictor, read: Callable[[Box], np.ndarray]) -> None:
        self._predictor = predictor
        self._buffer = _PlaneBuffer(read)
        self._previous_planes = range(0)
        self._previous_predictions: Predictions | None = None
        self._signal_stop = 0  # the working plane after the last window in which a network ran

    def _fill_buffer(self, window: Box, planes: range, rows: slice, columns: slice) -> None:
        """Read `window`, and the input of every tile that overlaps these working voxels."""
        spans_yx = [
            list(tiling.iter_spans(axis_slice))
            for tiling, axis_slice in zip(self._predictor.tilings, (rows, columns), strict=True)
        ]
        input_box = self._predictor.get_input_box(
            planes, *(slice(spans[0].start, spans[-1].input_slice.stop) for spans in spans_yx)
        )
        union = (
            slice(min(first.start, second.start), max(first.stop, second.stop))
            for first, second in zip(input_box, window, strict=True)
        )
        self._buffer.move_to(tuple(union))

    def _predict_window(self, planes: range, rows: slice, columns: slice) -> Predictions:
        """Predict these working voxels, reusing the planes shared with the previous window."""
        step_px = self._predictor.model.config.clumps.step_px
        plane_shape = get_box_shape((rows, columns))
        predictions = Predictions(
            np.empty((len(planes), CHANNEL_COUNT, *plane_shape), np.uint8),
            np.empty((len(planes), *(ceil_div(length, step_px) for length in plane_shape)), bool),
        )
        reused_count = len(range(planes.start, self._previous_planes.stop))
        if self._previous_predictions and reused_count:
            for current, previous in zip(predictions, self._previous_predictions, strict=True):
                current[:reused_count] = previous[len(previous) - reused_count :]
        self._previous_planes = planes
        self._previous_predictions = predictions
        output = Predictions(*(array[reused_count:] for array in predictions))
        if self._predictor.predict(output, planes[reused_count:], rows, columns, self._buffer.read):
            self._signal_stop = planes.stop
        return predictions

    def segment_window(self, window: Box) -> WindowSegmentation:
        """Segment `window`, a box of image voxels with its axes in `Calibration.axes` order."""
        config = self._predictor.model.config
        calibration = self._predictor.calibration
        planes, rows, columns = _get_working_window(calibration.grid, window)
        self._fill_buffer(window, planes, rows, columns)
        maps, clump_mask = self._predict_window(planes, rows, columns)
        raw = self._buffer.read(window)
        if self._signal_stop <= planes.start:
            return WindowSegmentation(raw, Instances.create_empty(), np.zeros(1, bool), maps)
        decoding = config.get_decoding(is_2d=self._predictor.shape[0] == 1)
        instances = decode_instances(maps, decoding, calibration, raw)
        if (min_contrast := self._predictor.model.config.min_contrast) is not None:
            contrasts = measure_contrasts(raw, instances, calibration)
            instances = remove_low_contrast(instances, contrasts, min_contrast)
        z, y, x = (instances.centres.T + 0.5).astype(np.intp)
        step_px = config.clumps.step_px
        return WindowSegmentation(raw, instances, clump_mask[z, y // step_px, x // step_px], maps)


def segment_array(
    model: Model,
    volume: np.ndarray,
    calibration: Calibration,
    sequence: NetworkSequence | None = None,
) -> WindowSegmentation:
    """Segment an in-memory array as a single window.

    Args:
        model: The trained model.
        volume: The image, with axes (z, y, x).
        calibration: The image's nucleus size, working grid and intensity statistics.
        sequence: The networks to run. None runs all of them.

    Returns:
        The segmentation, with `raw` and the runs in the axis order of `volume`.
    """
    volume = np.ascontiguousarray(volume.transpose(calibration.axes))
    sequence = sequence or NetworkSequence.from_config(model.config)
    predictor = TiledPredictor(model, sequence, calibration, volume.shape)
    window = tuple(slice(0, length) for length in volume.shape)
    segmentation = SlabSegmenter(predictor, volume.__getitem__).segment_window(window)
    return segmentation.restore_axis_order(calibration.axes)
