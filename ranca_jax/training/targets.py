"""Training targets and loss weights, computed from instance labels."""

from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float32, Int32

from ranca_jax.networks.outputs import (
    CHANNEL_COUNT,
    FOREGROUND,
    NUCLEUS,
    SIZE,
    SIZE_UNIT_PX,
    UNCERTAINTY,
    VECTOR,
    VECTOR_UNIT,
)
from ranca_jax.numba_jit import numba_jit

Labels = Int32[np.ndarray, "z y x"]  # 0 is background, and negative is ignored

# Targets start with the channels of the predicted maps, except that the uncertainty channel marks
# the pixels that are not near an outline. The loss weights and the vector error's metric follow.
UNAMBIGUOUS = UNCERTAINTY
CLASS_WEIGHT = CHANNEL_COUNT
VECTOR_WEIGHT = CHANNEL_COUNT + 1
# The terms zz, yy, yx and xx of a quadratic form that is 1 on the nucleus's outline.
METRIC = slice(CHANNEL_COUNT + 2, CHANNEL_COUNT + 6)
TARGET_CHANNEL_COUNT = METRIC.stop
# Numba cannot read a global slice.
_VECTOR_START = VECTOR.start
_METRIC_START = METRIC.start

# Added to each nucleus's variance, in planes squared and pixels squared.
_MIN_VARIANCE_Z = 0.35
_MIN_VARIANCE_YX = 1.2


class ClassMasks(NamedTuple):
    """Boolean masks with the shape of the labels, computed plane by plane."""

    interior: np.ndarray  # inside a nucleus, more than `edge_px` from its outline
    contact: np.ndarray  # within 2 pixels of two different nuclei
    far_background: np.ndarray  # more than 2 pixels from every nucleus

    @classmethod
    def from_labels(cls, labels: Labels, edge_px: int) -> ClassMasks:
        disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * edge_px + 1,) * 2)
        square = np.ones((5, 5), np.uint8)
        plane_masks = []
        for plane in labels.astype(np.float32):
            interior = (cv2.erode(plane, disc) == cv2.dilate(plane, disc)) & (plane > 0)
            min_ids = cv2.erode(np.where(plane > 0, plane, np.float32(np.inf)), square)
            max_ids = cv2.dilate(plane, square)
            plane_masks.append((interior, min_ids < max_ids, max_ids <= 0))
        return cls(*(np.stack(masks) for masks in zip(*plane_masks, strict=True)))


@numba_jit
def _sum_moments(labels: Labels, id_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each label's sums of 1, z, y, x, zz, yy, yx and xx, and its area in each plane."""
    sums = np.zeros((id_count, 8))
    areas = np.zeros((len(labels), id_count))
    for z in range(labels.shape[0]):
        for y in range(labels.shape[1]):
            for x in range(labels.shape[2]):
                label_id = labels[z, y, x]
                if label_id > 0:
                    areas[z, label_id] += 1
                    terms = (1, z, y, x, z * z, y * y, y * x, x * x)
                    for index in range(len(terms)):
                        sums[label_id, index] += terms[index]
    return sums, areas


class LabelGeometry(NamedTuple):
    """Arrays whose last axis is the label id. The entries of absent ids are meaningless."""

    centres: np.ndarray  # (3, id), as z, y, x
    metric: np.ndarray  # (4, id), in the order of METRIC
    diameters_px: np.ndarray  # of the largest cross-section
    voxel_counts: np.ndarray

    @classmethod
    def from_labels(cls, labels: Labels, id_count: int | None = None) -> LabelGeometry:
        """Measure the ids below `id_count`, which defaults to the largest id plus 1."""
        id_count = id_count or max(labels.max(), 0) + 1
        sums, areas = _sum_moments(np.ascontiguousarray(labels), id_count)
        voxel_counts = np.maximum(sums[:, 0], 1)
        z, y, x, zz, yy, yx, xx = sums[:, 1:].T / voxel_counts
        zz = zz - z * z + _MIN_VARIANCE_Z
        yy = yy - y * y + _MIN_VARIANCE_YX
        yx = yx - y * x
        xx = xx - x * x + _MIN_VARIANCE_YX
        # An ellipse's semi-axes are twice its standard deviations.
        metric = np.stack([1 / zz, *(np.stack([xx, -yx, yy]) / (yy * xx - yx * yx))]) / 4
        diameters_px = 2 * np.sqrt(np.maximum(areas.max(0), 1) / np.pi)
        return cls(np.stack([z, y, x]), metric, diameters_px, voxel_counts)


@numba_jit
def _fill_geometry_targets(
    targets: np.ndarray, labels: Labels, geometry: LabelGeometry, label_weights: np.ndarray
) -> None:
    """Write the vector, metric, size and weights of every foreground voxel into `targets`."""
    octaves = np.log2(geometry.diameters_px / SIZE_UNIT_PX)
    for z in range(labels.shape[0]):
        for y in range(labels.shape[1]):
            for x in range(labels.shape[2]):
                label_id = labels[z, y, x]
                if label_id > 0:
                    for axis, coordinate in enumerate((z, y, x)):
                        offset = geometry.centres[axis, label_id] - coordinate
                        targets[z, _VECTOR_START + axis, y, x] = offset / VECTOR_UNIT[axis]
                    for term in range(4):
                        targets[z, _METRIC_START + term, y, x] = geometry.metric[term, label_id]
                    targets[z, SIZE, y, x] = octaves[label_id]
                    targets[z, VECTOR_WEIGHT, y, x] = label_weights[label_id]
                    targets[z, CLASS_WEIGHT, y, x] *= np.sqrt(max(label_weights[label_id], 1))


def compute_class_targets(
    labels: Labels, coverage: Float32[np.ndarray, "z y x"], class_masks: ClassMasks
) -> Float32[np.ndarray, f"z {TARGET_CHANNEL_COUNT} y x"]:
    """Return targets for the paper's three classes, with weight 1 on every pixel not ignored."""
    targets = np.zeros((len(labels), TARGET_CHANNEL_COUNT, *labels.shape[1:]), np.float32)
    targets[:, FOREGROUND] = coverage
    targets[:, NUCLEUS] = coverage * class_masks.interior
    targets[:, CLASS_WEIGHT] = labels >= 0
    return targets


def compute_dense_targets(
    labels: Labels,
    coverage: Float32[np.ndarray, "z y x"],
    class_masks: ClassMasks,
    geometry: LabelGeometry,
) -> Float32[np.ndarray, f"z {TARGET_CHANNEL_COUNT} y x"]:
    """Compute every target channel.

    Contacts and small nuclei get larger weights, since errors there change the count.

    Args:
        labels: The instance labels.
        coverage: The fraction of each voxel that nuclei cover.
        class_masks: The masks of `labels`.
        geometry: The geometry of each label, with centres in the coordinates of `labels`.

    Returns:
        The targets and loss weights.
    """
    targets = compute_class_targets(labels, coverage, class_masks)
    targets[:, UNAMBIGUOUS] = class_masks.interior | (class_masks.far_background & (labels == 0))
    targets[:, CLASS_WEIGHT] *= 1 + class_masks.contact
    sampled_ids = labels[labels > 0][::5]
    if len(sampled_ids):
        median_voxel_count = np.median(geometry.voxel_counts[sampled_ids])
        label_weights = np.sqrt(median_voxel_count / geometry.voxel_counts).clip(0.5, 2.5)
        _fill_geometry_targets(targets, np.ascontiguousarray(labels), geometry, label_weights)
    return targets
