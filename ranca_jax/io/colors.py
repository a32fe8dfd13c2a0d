"""Extraction of one stain from an RGB image: tinted, color-mapped or with white annotations."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from ranca_jax.errors import RancaError
from ranca_jax.io.image_source import ArrayKey, FileArray, Volume

COLOR_NAMES = ("red", "green", "blue")
_MAX_SAMPLE_SIZE_PX = 512
# A larger residual from one line or curve in RGB space, relative to the stain's standard
# deviation, indicates a second stain.
_MAX_RELATIVE_RESIDUAL = 0.12
# A pixel that is whiter than the tint by this fraction of the maximum value is an annotation,
# such as a scale bar or a caption.
_RELATIVE_ANNOTATION_THRESHOLD = 0.1
_MAX_ANNOTATION_FRACTION = 0.1  # of all pixels


@dataclass(frozen=True)
class _StainModel:
    """The conversion from RGB values to the intensity of one stain."""

    weights: tuple[float, ...]  # of red, green and blue
    min_to_max_ratio: float = 1  # the tint's weakest component divided by its strongest
    annotation_threshold: float = np.inf
    background: float = 0  # the intensity that replaces annotations

    def is_annotation(self, colors: Float[np.ndarray, "3 ..."]) -> np.ndarray:
        excess_white = colors.min(0) - self.min_to_max_ratio * colors.max(0)
        return np.asarray(excess_white > self.annotation_threshold)


def _read_stain(array: Any, color_axis: int, stain: _StainModel, key: ArrayKey) -> np.ndarray:
    colors = np.array(
        [array[(*key[:color_axis], index, *key[color_axis + 1 :])] for index in range(3)],
        np.float32,
    )
    intensity = np.tensordot(stain.weights, colors, 1)
    return np.where(stain.is_annotation(colors), stain.background, intensity)


def _deviates_from_line(colors: np.ndarray, dominant_index: int) -> bool:
    """Return whether linear regression on the dominant color leaves a large residual."""
    centred = colors - colors.mean(1, keepdims=True)
    dominant = centred[dominant_index]
    fitted = np.outer(centred @ dominant, dominant) / max(dominant @ dominant, 1e-9)
    return bool((centred - fitted).std(1).max() > _MAX_RELATIVE_RESIDUAL * dominant.std())


def _deviates_from_curve(colors: np.ndarray) -> bool:
    """Return whether color is not a function of brightness, as it is with a lookup table."""
    brightness = colors.sum(0)
    bins = ((brightness - brightness.min()) * 127 / max(np.ptp(brightness), 1e-9)).astype(int)
    bin_sums = np.array([np.bincount(bins, component) for component in colors])
    bin_means = bin_sums / np.maximum(np.bincount(bins), 1)
    residual = (colors - bin_means[:, bins]).std(1).max()
    return bool(residual > _MAX_RELATIVE_RESIDUAL / 3 * colors.std(1).max())


def _remove_annotations(colors: np.ndarray) -> tuple[np.ndarray, _StainModel | None]:
    """Return the pixels that are not white annotations, and a model if there are annotations."""
    is_tinted = colors.min(0) < 0.7 * colors.max(0)
    is_bright = is_tinted & (colors.max(0) > 0.5 * colors[:, is_tinted].max(initial=0))
    if not is_bright.any():
        return colors, None

    def compute_median_ratio(mask: np.ndarray) -> float:
        return float(np.median(colors.min(0)[mask] / colors.max(0)[mask]))

    threshold = _RELATIVE_ANNOTATION_THRESHOLD * colors.max()
    stain = _StainModel((), compute_median_ratio(is_bright), threshold)
    is_annotation = stain.is_annotation(colors)
    # Annotations are white, whereas the overlap of two stains seldom is.
    is_white = is_annotation.any() and compute_median_ratio(is_annotation) > 0.75
    if is_white and is_annotation.mean() < _MAX_ANNOTATION_FRACTION:
        return colors[:, ~is_annotation], stain
    return colors, None


def extract_single_stain(color_volumes: list[Volume], source_name: str) -> Volume | None:
    """Convert an RGB image of one stain to intensities, based on a sample of its middle plane.

    Args:
        color_volumes: The red, green and blue volumes.
        source_name: The file's path or the array's name, for error messages.

    Returns:
        The intensity volume, whose fixed index along S is the dominant color. None if the image
        has several stains.
    """
    plane_count, *plane_shape = color_volumes[0].shape
    sample_box = (
        slice(plane_count // 2, plane_count // 2 + 1),
        *(slice(0, length, length // _MAX_SAMPLE_SIZE_PX + 1) for length in plane_shape),
    )
    colors = np.nan_to_num([volume[sample_box].ravel().astype(float) for volume in color_volumes])
    if np.ptp(colors, axis=0).any() and np.median(colors, axis=1).min() > 0.4 * colors.max():
        raise RancaError(
            f"{source_name} is a color image with a bright background, as in histology; "
            "the model segments bright nuclei in fluorescence images"
        )
    stain_colors, stain = _remove_annotations(colors)
    dominant_index = int(stain_colors.std(1).argmax())
    dominant_volume = color_volumes[dominant_index]
    if not _deviates_from_line(stain_colors, dominant_index):
        if stain is None:
            return dominant_volume
        stain = replace(
            stain,
            weights=tuple(np.eye(3)[dominant_index]),
            background=float(np.median(stain_colors[dominant_index])),
        )
    elif not _deviates_from_curve(colors):
        stain = _StainModel((1.0, 1.0, 1.0))
    else:
        return None
    source = dominant_volume.source
    intensity_array = FileArray(
        source.array.shape,
        np.dtype(np.float32),
        partial(_read_stain, source.array, source.axes.index("S"), stain),
        getattr(source.array, "list_files", None),
    )
    return replace(dominant_volume, source=replace(source, array=intensity_array))
