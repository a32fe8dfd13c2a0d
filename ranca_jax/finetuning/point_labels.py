"""Instance labels derived from point annotations of the nuclei's centres.

An extent is the size of a typical nucleus along z, y and x, in voxels.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, spatial

from ranca_jax.geometry import Box
from ranca_jax.measurement.boxes import are_points_in_box, round_to_voxels
from ranca_jax.measurement.metrics import compute_label_centroids, renumber_labels
from ranca_jax.measurement.regions import Points

_PROFILE_RADIUS_PX = 100
_MAX_PROFILE_COUNT = 400  # per image
_EXTENT_PER_FWHM = 1.15  # a nucleus's extent over its profile's full width at half maximum
_MAX_RADIUS_EXTENTS = 0.7  # of a region that is grown around a point
# A predicted nucleus is used if its volume per point is in this range, relative to a typical one.
_MIN_RELATIVE_VOLUME = 0.25
_MAX_RELATIVE_VOLUME = 3
# This close to the annotated box's border, a nucleus may have its centre outside the box.
_BORDER_MARGIN_EXTENTS = 0.4


def get_voxel_indices(points: Points, shape: tuple[int, ...]) -> np.ndarray:
    """Return the nearest voxel to each point within an image of `shape`, as (3, point)."""
    return round_to_voxels(points).clip(0, np.array(shape)[:, None] - 1)


def _measure_extent_along_axis(
    annotated_images: Sequence[tuple[np.ndarray, Points]], axis: int
) -> float:
    """Return the extent along `axis`, from the median intensity profile through the points."""
    offsets = np.arange(-_PROFILE_RADIUS_PX, _PROFILE_RADIUS_PX + 1)
    profiles = []
    for image, points in annotated_images:
        indices = get_voxel_indices(points, image.shape)[:, :_MAX_PROFILE_COUNT, None]
        indices = indices.repeat(len(offsets), 2)
        indices[axis] = (indices[axis] + offsets).clip(0, image.shape[axis] - 1)
        intensities = image[tuple(indices)].astype(np.float32)
        profiles.append(intensities - intensities[:, [_PROFILE_RADIUS_PX]])
    two_sided = np.median(np.vstack(profiles), axis=0)
    profile = (two_sided[_PROFILE_RADIUS_PX:] + two_sided[_PROFILE_RADIUS_PX::-1]) / 2
    # The profile has reached the background where doubling the radius lowers it little further.
    radii = np.arange(1, _PROFILE_RADIUS_PX // 2)
    plateau_radii = radii[
        (profile[2 * radii] > 1.25 * profile[radii]) & (profile[radii] < 0.3 * profile.min())
    ]
    drop = -np.minimum.accumulate(profile)
    contrast = drop[2 * plateau_radii[0] if len(plateau_radii) else -1]
    half_width = np.interp(contrast / 2, drop, offsets[_PROFILE_RADIUS_PX:])
    return max(2 * _EXTENT_PER_FWHM * half_width, 1) if drop[-1] else 1


def estimate_nucleus_extent(annotated_images: Sequence[tuple[np.ndarray, Points]]) -> np.ndarray:
    """Return the extent, from the intensity around the points of these (image, points) pairs."""
    depth, *widths = (_measure_extent_along_axis(annotated_images, axis) for axis in range(3))
    return np.array([depth, *[max(np.mean(widths), 3)] * 2])


def _grow_region(image: np.ndarray, centre: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Return the voxels connected to `centre` with at least half its contrast, as (3, voxel)."""
    radii = np.ceil(extent).astype(int)
    origin = np.maximum(centre - radii, 0)
    box = tuple(map(slice, origin, centre + radii + 1, strict=True))
    smoothed = ndimage.gaussian_filter(image[box].astype(np.float32), extent / 10)
    offsets = np.indices(smoothed.shape).T + origin - centre
    distances = np.linalg.norm(offsets / extent, axis=-1).T
    is_core = distances < 0.3
    threshold = (smoothed[is_core].mean() + np.quantile(smoothed, 0.3)) / 2
    mask = ((smoothed > threshold) & (distances < _MAX_RADIUS_EXTENTS)) | is_core
    components, _ = ndimage.label(mask)
    return np.argwhere(components == components[tuple(centre - origin)]).T + origin[:, None]


def _ignore_unannotated_voxels(
    labels: np.ndarray, predicted_labels: np.ndarray, extent: np.ndarray, annotated_box: Box
) -> np.ndarray:
    """Return `labels` with -1 wherever the annotation does not show that a voxel is background."""
    margins = np.round(_BORDER_MARGIN_EXTENTS * extent).astype(int)
    inner_box = tuple(
        slice(span.start + margin * (span.start > 0), span.stop - margin * (span.stop < length))
        for span, margin, length in zip(annotated_box, margins, labels.shape, strict=True)
    )
    is_annotated = np.zeros(labels.shape, bool)
    is_annotated[inner_box] = True
    is_annotated |= ndimage.maximum_filter(labels > 0, (1, 3, 3))
    # A predicted nucleus without a point is a false positive if its centroid is in the box.
    # Otherwise it was not checked.
    centroids = compute_label_centroids(predicted_labels).T
    is_in_box = np.r_[False, are_points_in_box(centroids, annotated_box)]
    is_annotated = np.where(predicted_labels > 0, is_in_box[predicted_labels], is_annotated)
    return np.where((labels > 0) | is_annotated, labels, -1)


def build_labels_from_centres(
    image: np.ndarray,
    points: Points,
    predicted_labels: np.ndarray,
    extent: np.ndarray,
    annotated_box: Box | None = None,
) -> np.ndarray:
    """Build one nucleus for each point.

    A predicted nucleus of plausible size is kept if it contains one point, and is split if it
    contains several. Around any other point, a region is grown by thresholding.

    Args:
        image: The intensities, as (z, y, x).
        points: The annotated centres, as (3, point), in voxels.
        predicted_labels: The starting model's labels for `image`.
        extent: The size of a typical nucleus along z, y and x, in voxels.
        annotated_box: If set, only this box was annotated.

    Returns:
        Labels in which point i has id i + 1, and voxels that were not annotated are -1.
    """
    predicted_labels = renumber_labels(predicted_labels)
    voxel_indices = get_voxel_indices(points, image.shape)
    predicted_ids = predicted_labels[tuple(voxel_indices)]
    point_counts = np.bincount(predicted_ids, minlength=predicted_labels.max() + 1)
    volumes = (np.bincount(predicted_labels.ravel()) / point_counts.clip(1))[predicted_ids]
    typical_volume = np.prod(extent) * (np.pi / 4 if len(image) == 1 else np.pi / 6)
    is_plausible = (
        (predicted_ids > 0)
        & (volumes > _MIN_RELATIVE_VOLUME * typical_volume)
        & (volumes < _MAX_RELATIVE_VOLUME * typical_volume)
    )
    foreground = np.isin(predicted_labels, predicted_ids[is_plausible])
    for point_index in np.flatnonzero(~is_plausible):
        foreground[tuple(_grow_region(image, voxel_indices[:, point_index], extent))] = True
    labels = np.zeros(image.shape, np.int32)
    if len(coordinates := np.argwhere(foreground)):
        labels[foreground] = spatial.KDTree(points.T / extent).query(coordinates / extent)[1] + 1
    # A predicted nucleus with exactly one point keeps its outline, even where another is nearer.
    is_unique = is_plausible & (point_counts[predicted_ids] == 1)
    id_map = np.zeros(len(point_counts), np.int32)
    id_map[predicted_ids[is_unique]] = np.flatnonzero(is_unique) + 1
    labels = np.where(id_map[predicted_labels] > 0, id_map[predicted_labels], labels)
    if annotated_box is None:
        return labels
    return _ignore_unannotated_voxels(labels, predicted_labels, extent, annotated_box)
