"""Estimation of an image's depth axis, and of the number of planes that a nucleus spans."""

import cv2
import numpy as np
from jaxtyping import Bool, Float32

VoxelSize = tuple[float, float, float]

_MIN_ANISOTROPY = 1.3  # the depth axis's spacing must exceed both others by this factor
# The range of a nucleus's depth divided by its width. Culture flattens it, and optics stretch it.
_ASPECT_RATIO_RANGE = (0.25, 6.0)
_MIN_VALLEY_DEPTH = 0.1  # between two nuclei in a z profile, as a fraction of their contrast
_DEPTH_PER_FWHM = 1.2  # a nucleus tapers, so it is deeper than its profile at half maximum
# Depth corrections, interpolated by the foreground fraction of the plane. The profiles of isolated
# nuclei decay slowly, and those of packed nuclei overlap.
_AREA_FRACTIONS = (0.05, 0.5)
_DEPTH_CORRECTIONS = (1.35, 0.85)


def find_depth_axis(shape: tuple[int, ...], voxel_um: VoxelSize | None) -> int:
    """Return the axis with clearly the coarsest spacing, or 0. It is 0 unless z was resliced."""
    if voxel_um is None or shape[0] == 1:
        return 0
    axis = int(np.argmax(voxel_um))
    return axis if voxel_um[axis] > _MIN_ANISOTROPY * sorted(voxel_um)[1] else 0


def get_sphere_depth(diameter_px: float, voxel_um: VoxelSize | None) -> float | None:
    """Return the planes that a sphere spans, if the voxel size (depth axis first) is known."""
    return voxel_um and float(diameter_px * np.sqrt(voxel_um[1] * voxel_um[2]) / voxel_um[0])


def clip_depth(depth_planes: float, sphere_depth: float | None) -> float:
    """Clip a nucleus depth in planes to the plausible ratios to `sphere_depth`, if it is known."""
    if sphere_depth is None:
        return depth_planes
    min_ratio, max_ratio = _ASPECT_RATIO_RANGE
    return float(np.clip(depth_planes, min_ratio * sphere_depth, max(max_ratio * sphere_depth, 1)))


def _measure_half_width(profile: np.ndarray) -> float | None:
    """Return where a `profile` that starts at 1 falls to 0.5, or has a valley between two nuclei.

    The result is in planes, or None if the profile does neither.
    """
    low_indices = np.flatnonzero(profile < 0.5)
    prefix = profile[: low_indices[0] if len(low_indices) else None]
    envelope = np.minimum(np.maximum.accumulate(prefix), np.maximum.accumulate(prefix[::-1])[::-1])
    if (envelope - prefix).max() > _MIN_VALLEY_DEPTH:
        return float(np.argmax(envelope - prefix)) / _DEPTH_PER_FWHM
    if not len(low_indices):
        return None
    index = int(low_indices[0])
    return index - float((0.5 - profile[index]) / (profile[index - 1] - profile[index]))


def measure_depth(
    volume: Float32[np.ndarray, "z y x"],
    z: int,
    nucleus_mask: Bool[np.ndarray, "y x"],
    diameter_px: float,
) -> float | None:
    """Measure the depth of one plane's nuclei from the z profile of their local contrast.

    Args:
        volume: The planes around the nuclei.
        z: The index of the plane in which they were detected.
        nucleus_mask: Their pixels in that plane.
        diameter_px: Their diameter, in the pixels of `volume`.

    Returns:
        The depth in planes, or None if no nucleus pixel is brighter than its surroundings.
    """
    if not nucleus_mask.any():
        return None

    def compute_local_contrast(plane: np.ndarray) -> np.ndarray:
        fine = cv2.GaussianBlur(plane, (0, 0), 0.15 * diameter_px)
        coarse = cv2.GaussianBlur(plane, (0, 0), 0.5 * diameter_px)
        return (fine - coarse)[nucleus_mask]

    contrasts = np.stack([compute_local_contrast(plane) for plane in volume])
    has_contrast = contrasts[z] > 0.5 * max(np.median(contrasts[z]), 0)
    if not has_contrast.any():
        return None
    # Each pixel's profile is normalized, so that a bright tissue edge cannot outweigh the nuclei.
    profile = np.median(contrasts[:, has_contrast] / contrasts[z, has_contrast], axis=1)
    half_widths = [
        width for step in (1, -1) if (width := _measure_half_width(profile[z::step])) is not None
    ]
    if not half_widths:
        return float(len(volume))
    correction = np.interp(nucleus_mask.mean(), _AREA_FRACTIONS, _DEPTH_CORRECTIONS)
    return 2 * _DEPTH_PER_FWHM * float(correction * np.mean(half_widths))
