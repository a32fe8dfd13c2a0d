"""Decoding of quantized maps to labelled nuclei, in 2D and 3D."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ranca_jax.config import Decoding
from ranca_jax.inference.parameters import Calibration
from ranca_jax.inference.resample import Grid
from ranca_jax.networks.outputs import FOREGROUND, NUCLEUS, SIZE_UNIT_PX
from ranca_jax.networks.quantized_maps import PROBABILITY_SCALE, QuantizedMaps
from ranca_jax.postprocessing.background_filter import is_background_texture
from ranca_jax.postprocessing.flow_clustering import (
    CENTRE_SUM,
    CONFIDENT_VOXEL_COUNT,
    DIAMETER_SUM,
    FOREGROUND_SUM,
    POSITION_SUM,
    SQUARED_CENTRE_SUM,
    UNCERTAINTY_SUM,
    VOXEL_COUNT,
    Labels,
    LabelSums,
    find_adjacent_labels,
    label_basins,
    sum_by_label,
)
from ranca_jax.postprocessing.label_refinement import (
    dilate_labels,
    is_in_largest_component,
    relabel_and_smooth,
    resample_labels,
)
from ranca_jax.postprocessing.merge import MergeRules, merge_basins
from ranca_jax.run_length import encode_runs, rasterize_runs

_SEED_DILATION_PX = 5
_MIN_TEXTURE_UNCERTAINTY = 0.12  # only instances above this are tested for background texture


class Instances(NamedTuple):
    """Decoded nuclei. All arrays but `runs` are indexed by label id, and ids may have gaps."""

    runs: np.ndarray  # as `encode_runs` returns them
    confidence: np.ndarray
    uncertainty: np.ndarray
    centres: np.ndarray  # (z, y, x) centroids, on the working grid

    def rasterize_labels(self, shape: tuple[int, ...]) -> Labels:
        """Return the label image, with this (z, y, x) `shape`."""
        labels = np.zeros(shape, np.int32)
        columns = np.ascontiguousarray(self.runs.T)
        rasterize_runs(columns[0].astype(np.int64), columns[1:4], columns[4], labels)
        return labels

    @classmethod
    def create_empty(cls) -> Instances:
        return cls(np.zeros((0, 5), np.int32), np.zeros(1), np.zeros(1), np.zeros((1, 3)))

    @classmethod
    def stack_planes(cls, planes: Iterable[Instances]) -> Instances:
        """Return the nuclei of consecutive single planes as those of one volume."""
        id_offset = 0
        shifted = []
        for z, plane in enumerate(planes):
            runs = plane.runs + np.array([id_offset, z, 0, 0, 0], np.int32)
            shifted.append(plane._replace(runs=runs, centres=plane.centres + np.array([z, 0, 0])))
            id_offset += len(plane.confidence)
        return cls(*map(np.concatenate, zip(*shifted, strict=True)))


def _compute_means(sums: LabelSums) -> LabelSums:
    return sums / np.maximum(sums[:, VOXEL_COUNT, None], 1)


def _is_probable(sums: LabelSums, decoding: Decoding) -> np.ndarray:
    """Return whether each label's foreground probability meets `min_presence` and `min_peak`."""
    mean_foreground = sums[:, FOREGROUND_SUM] / np.maximum(sums[:, VOXEL_COUNT], 1)
    has_peak = sums[:, CONFIDENT_VOXEL_COUNT] > 0
    return (mean_foreground >= PROBABILITY_SCALE * decoding.min_presence) & has_peak


def _decode_by_trimming(
    maps: QuantizedMaps, decoding: Decoding, foreground_threshold: int
) -> tuple[Labels, LabelSums]:
    """Apply the paper's method: label where P(nucleus) - P(edge) > 0.5, then dilate the labels."""
    from skimage.measure import label

    foreground = maps[:, FOREGROUND]
    is_foreground = foreground > foreground_threshold
    is_seed = 2 * maps[:, NUCLEUS].astype(np.int16) - foreground > PROBABILITY_SCALE // 2
    seeds, label_count = label(is_seed & is_foreground, connectivity=1, return_num=True)
    labels = seeds.astype(np.int32)
    sums = sum_by_label(maps, labels, label_count, PROBABILITY_SCALE * decoding.min_peak)
    is_large = sums[:, VOXEL_COUNT] >= decoding.min_area_px
    labels *= (_is_probable(sums, decoding) & is_large)[labels]
    dilate_labels(labels, np.flatnonzero(is_foreground & (labels == 0)), _SEED_DILATION_PX)
    return labels, sums


def _decode_by_centres(
    maps: QuantizedMaps,
    decoding: Decoding,
    foreground_threshold: int,
    calibration: Calibration,
    raw: np.ndarray,
) -> tuple[Labels, LabelSums]:
    """Cluster voxels by their vectors, merge the clusters, and remove implausible instances."""
    # Allocated here because NumPy requests huge pages, and Numba does not.
    labels = np.zeros(maps[:, FOREGROUND].shape, np.int32)
    basin_count = label_basins(maps, foreground_threshold, labels)
    sums = sum_by_label(maps, labels, basin_count, PROBABILITY_SCALE * decoding.min_peak)
    # Sorted and deduplicated by hand, because `np.unique` hashes and is 8 times as slow.
    codes = np.sort(find_adjacent_labels(labels, basin_count))
    pairs = np.column_stack(np.divmod(codes[np.diff(codes, prepend=0) > 0], basin_count + 1))
    rules = MergeRules(*(float(getattr(decoding, name)) for name in MergeRules._fields))
    root_ids = merge_basins(sums, pairs, rules)
    means = _compute_means(sums)
    # The minimum area follows the locally predicted diameter, since all nuclei there may be tiny.
    min_areas = decoding.min_area_px * np.minimum(means[:, DIAMETER_SUM] / SIZE_UNIT_PX, 1) ** 2
    voxel_counts = sums[:, VOXEL_COUNT]
    grid = calibration.grid
    mean_depth = max(2 / 3 * (calibration.planes or 1) / grid.binning, 1)  # of an ellipsoid
    working_diameter_px = calibration.typical_diameter_px * grid.zoom
    relative_widths = np.sqrt(4 / np.pi * voxel_counts / mean_depth) / working_diameter_px
    is_large = (voxel_counts >= min_areas) & (relative_widths >= decoding.speck_share)
    is_valid = _is_probable(sums, decoding) & is_large
    uncertainty = means[:, UNCERTAINTY_SUM]
    if decoding.max_doubt < 1:
        max_uncertainty = PROBABILITY_SCALE * decoding.max_doubt * np.minimum(relative_widths, 1)
        is_valid &= uncertainty <= max_uncertainty
    relabel_and_smooth(labels, (root_ids * is_valid[root_ids]).astype(np.int32))
    is_uncertain = is_valid & (uncertainty > PROBABILITY_SCALE * _MIN_TEXTURE_UNCERTAINTY)
    if decoding.faint_share and len(ids := np.flatnonzero(is_uncertain)):
        centroids = means[ids, POSITION_SUM : POSITION_SUM + 3]
        is_valid[ids] = ~is_background_texture(
            raw, labels, ids, centroids, relative_widths[ids], calibration, decoding.faint_share
        )
        if not is_valid[ids].all():
            labels *= is_valid[labels]
    return labels, sums


def _compute_confidence(means: LabelSums, decoding: Decoding) -> np.ndarray:
    """Return each label's mean foreground probability, reduced by its predicted centres' variance.

    Voxels that point to different centres indicate a wrong merge or split.
    """
    probability = means[:, FOREGROUND_SUM] / PROBABILITY_SCALE
    if decoding.seeds == "trim":
        return probability
    centres_yx = means[:, CENTRE_SUM + 1 : CENTRE_SUM + 3]
    variance = means[:, SQUARED_CENTRE_SUM] - (centres_yx**2).sum(1)
    return probability / (1 + variance.clip(0) / np.maximum(means[:, DIAMETER_SUM] / 4, 1) ** 2)


def decode_instances(
    maps: QuantizedMaps, decoding: Decoding, calibration: Calibration, raw: np.ndarray
) -> Instances:
    """Convert one window's maps to nuclei.

    Args:
        maps: The networks' predictions, on the working grid.
        decoding: The method and its thresholds.
        calibration: The image's working grid, nucleus size and intensity statistics.
        raw: The window's (z, y, x) voxels, on the image's grid.

    Returns:
        The nuclei, with their runs on the grid of `raw`. Each is one connected component.
    """
    if calibration.has_independent_planes and len(maps) > 1:
        return Instances.stack_planes(
            decode_instances(maps[z : z + 1], decoding, calibration, raw[z : z + 1])
            for z in range(len(maps))
        )
    threshold = int(PROBABILITY_SCALE * decoding.foreground)
    grid = calibration.grid
    if decoding.seeds == "trim":
        labels, sums = _decode_by_trimming(maps, decoding, threshold)
    else:
        labels, sums = _decode_by_centres(maps, decoding, threshold, calibration, raw)
    if grid != Grid():
        foreground = grid.resample_to_image(maps[:, FOREGROUND], raw.shape)
        zooms = (1 / grid.binning, grid.zoom, grid.zoom)
        labels = resample_labels(labels, foreground, threshold, zooms)
    runs = encode_runs(labels)
    means = _compute_means(sums)
    return Instances(
        runs[is_in_largest_component(runs, len(sums))],
        _compute_confidence(means, decoding),
        means[:, UNCERTAINTY_SUM] / PROBABILITY_SCALE,
        means[:, POSITION_SUM : POSITION_SUM + 3],
    )
