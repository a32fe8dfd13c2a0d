"""Selection of a few single-plane crops of an image of any size, independently of its blocks."""

import math
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np

from ranca_jax.geometry import Box, ceil_div
from ranca_jax.inference.intensity import fill_non_finite

Reader = Callable[[Box], np.ndarray]

_CROP_PX = 1024
_MAX_UNCROPPED_PIXELS = 2**22  # a 2D image up to this size is used whole
_MIN_RELATIVE_TEXTURE = 0.3  # on a scale from the lowest crop score (0) to the highest (1)


def sample_boxes_evenly(shape: tuple[int, ...], size_px: int, count: int) -> Iterator[Box]:
    """Yield single-plane boxes that are evenly spaced over an image, in order of z.

    Args:
        shape: The image's (z, y, x) shape.
        size_px: The height and width of a box, which is clipped to the image.
        count: The approximate number of boxes.
    """
    box_counts = [ceil_div(length, size_px) for length in shape[1:]]
    plane_count = min(shape[0], max(count // math.prod(box_counts), 4))
    subsampling = max(np.sqrt(math.prod(box_counts) * plane_count / count), 1)
    starts_yx = [
        np.linspace(
            0, max(length - size_px, 0), max(round(box_count / subsampling), 1), dtype=int
        ).tolist()
        for length, box_count in zip(shape[1:], box_counts, strict=True)
    ]
    plane_indices = ((np.arange(plane_count) + 0.5) * shape[0] / plane_count).astype(int).tolist()
    for z, y, x in product(plane_indices, *starts_yx):
        rows = slice(y, min(y + size_px, shape[1]))
        columns = slice(x, min(x + size_px, shape[2]))
        yield slice(z, z + 1), rows, columns


def _score_texture(plane: np.ndarray) -> float:
    """Return a gradient score that is high for nuclei, and low for noise or one tissue edge."""
    subsampled = fill_non_finite(plane[None, ::4, ::4])[0].astype(np.float32)
    return float(np.sum(np.abs(subsampled[:, 2:] - subsampled[:, :-2]).astype(float) ** 1.5))


def select_textured_boxes(
    read: Reader, shape: tuple[int, ...], candidate_count: int, selected_count: int
) -> list[Box]:
    """Select the crops on which an image is calibrated.

    Args:
        read: Returns the image's voxels in a box.
        shape: The image's (z, y, x) shape.
        candidate_count: The approximate number of crops to read and score.
        selected_count: The maximum number of boxes to return.

    Returns:
        The box with the highest texture score, then boxes at evenly spaced ranks among those with
        enough texture. For a small 2D image, one box that covers all of it.
    """
    if shape[0] == 1 and math.prod(shape) <= _MAX_UNCROPPED_PIXELS:
        return [tuple(slice(0, length) for length in shape)]
    boxes = list(sample_boxes_evenly(shape, _CROP_PX, candidate_count))
    scores = np.array([_score_texture(read(box)[0]) for box in boxes])
    min_score = scores.min() + _MIN_RELATIVE_TEXTURE * np.ptp(scores)
    textured_count = np.count_nonzero(scores >= min_score)
    indices = np.arange(selected_count)
    ranks = np.maximum(indices * textured_count // selected_count, indices)[: len(boxes)]
    return [boxes[index] for index in np.argsort(-scores, kind="stable")[ranks]]
