"""How large the nuclei are, found by a small network that looks at a pyramid of the image.

At each level it marks the nuclei that are about `REFERENCE_DIAMETER_PX` across there, and says
how large.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Array, Bool, Float

from ranca_jax.config import BackboneConfig
from ranca_jax.geometry import round_up
from ranca_jax.inference.forward import transfer_counts
from ranca_jax.inference.intensity import Plane, estimate_noise
from ranca_jax.inference.resample import resize_plane
from ranca_jax.model import SIZE_NETWORK, Model, get_backbone_config
from ranca_jax.networks.backbone import Weights, predict_patch, vmap_patches
from ranca_jax.networks.outputs import FOREGROUND, SIZE
from ranca_jax.trace_cache import jit_with_trace_cache

WINDOW_PX = 64
REFERENCE_DIAMETER_PX = 7.0  # its size channel is in octaves above this
_LEVELS, _ENLARGED = range(7), range(-1, 0)
_TINY_PX = 5  # nuclei near this size or under are looked for in the enlarged image too
_BATCH = 4
_LEAST_SUPPORT = 0.15
_PEAK_OCTAVES = 0.6  # on each side
_CELLS_ACROSS = 3  # a nucleus; the coarsest marks lie closer than that

Places = Float[np.ndarray, "place 3"]  # the plane's index, and y and x in its pixels


class Window(NamedTuple):
    plane: int
    level: int
    corner: tuple[int, int]  # in the pixels of its level
    stands_for: float  # windows of its level, counting itself
    pixels: Plane

    @property
    def centre(self) -> np.ndarray:
        """In the plane's pixels."""
        return (np.array(self.pixels.shape) / 2 + self.corner) * 2.0**self.level


class Peak(NamedTuple):
    """One population of nuclei."""

    diameter_px: float
    support: float  # roughly, how many nuclei it rests on
    area_px: float  # that they cover, in all the planes
    window: Window  # where most were seen
    detections: Places

    def contains(self, places: Places) -> Bool[np.ndarray, " place"]:
        """Which of these places lie in its nuclei, roughly."""
        cell = np.array([1, *[self.diameter_px / _CELLS_ACROSS] * 2])
        own, asked = ((each // cell) @ [2**40, 2**20, 1] for each in (self.detections, places))
        return np.isin(asked, own)


def stretch_contrast(window: Plane) -> Plane:
    """A window as the sizer sees it. A margin of zeros may take only half of the range."""
    low, high, _, _ = cv2.minMaxLoc(window)
    if low == 0 < high:
        imaged = cv2.erode((window != 0).view(np.uint8), np.ones((3, 3), np.uint8))
        ground = cv2.minMaxLoc(window, imaged)[0]
        low = max(0, ground - max(high - ground, 0.05 * ground))
    span = np.float32(max(high - low, 1e-4 * abs(high), 1e-30))
    return np.maximum(window - np.float32(low), 0) / span


def _corners(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    rows, columns = (
        [index * (side - WINDOW_PX) // (count - 1) for index in range(count)]
        if (count := round(side / WINDOW_PX + 0.2)) > 1
        else [max(side - WINDOW_PX, 0) // 2]
        for side in shape
    )
    return [(y, x) for y in rows for x in columns]


def _chosen_corners(
    plane: Plane, smaller: Plane, count: int, varied: bool
) -> tuple[list[tuple[int, int]], float]:
    """The busiest window and some quieter ones, or an edge would have them all to itself."""
    corners, half = _corners(plane.shape), WINDOW_PX // 2
    if len(corners) <= count:
        return corners, 1
    crops = (smaller[y // 2 : y // 2 + half, x // 2 : x // 2 + half] for y, x in corners)
    spreads = np.array([cv2.meanStdDev(crop)[1].item() for crop in crops])
    order = np.argsort(-spreads)
    if not varied:
        return [corners[index] for index in order[:count]], 1
    imaged = spreads[spreads > 0]
    quiet = min(1.5 * imaged.min(initial=np.inf), spreads.max() / 3)
    busy = max(int(np.count_nonzero(spreads > quiet)), count)
    ranks = np.maximum(np.arange(count) * busy * 3 // (4 * count), np.arange(count))
    return [corners[index] for index in order[ranks]], busy / count


def _pyramid_windows(
    index: int, plane: np.ndarray, levels: range, count: int, varied: bool
) -> Iterator[Window]:
    noise, zoom = estimate_noise([plane]), 2.0 ** -levels[0]
    plane = resize_plane(plane.astype(np.float32, copy=False), zoom, zoom)
    for level in levels:
        if min(plane.shape) < 6:
            return
        smaller = resize_plane(plane, 0.5, 0.5)
        corners, stands_for = _chosen_corners(plane, smaller, count, varied)
        for y, x in corners:
            pixels = plane[y : y + WINDOW_PX, x : x + WINDOW_PX]
            low, high, _, _ = cv2.minMaxLoc(pixels)
            # Stretched, a few pixels of mere noise would look like nuclei.
            if high - low > 9 * noise / 2 ** max(level, 0):
                yield Window(index, level, (y, x), stands_for, stretch_contrast(pixels))
        plane = smaller


@jit_with_trace_cache(static_argument_count=1)
def _marks(
    config: BackboneConfig, weights: Weights, windows: Float[Array, "window 1 y x"]
) -> Float[Array, "window 2 _y _x"]:
    maps = vmap_patches(partial(predict_patch, config, weights))(windows)
    return maps[:, 0, [FOREGROUND, SIZE], ::2, ::2]


def _look(model: Model, windows: Sequence[Window]) -> np.ndarray:
    canvas = np.zeros((round_up(len(windows), _BATCH), 1, WINDOW_PX, WINDOW_PX), np.float32)
    for slot, window in zip(canvas, windows, strict=False):
        slot[0, : window.pixels.shape[0], : window.pixels.shape[1]] = window.pixels
    config = get_backbone_config(model.config, SIZE_NETWORK)
    weights = model.get_weights(SIZE_NETWORK)
    transfer_counts.update(("up", "down"))
    answers = [_marks(config, weights, batch) for batch in np.split(canvas, len(canvas) // _BATCH)]
    return np.concatenate(answers)[: len(windows)]


def _peaks(windows: list[Window], marks: np.ndarray, varied: bool) -> list[Peak]:
    owners, rows, columns = marked = np.nonzero(marks[:, 0] > 0.5)
    facts = np.array([(w.plane, w.level, w.stands_for, *w.corner) for w in windows])
    indices, levels, shares, tops, lefts = facts[owners].T
    across = (np.array([tops + 2 * rows, lefts + 2 * columns]) + 0.5) * 2.0**levels
    places = np.column_stack([indices, *across])
    pixels, within_level = 4 * (2 * marks[:, 0][marked] - 1), marks[:, 1][marked]
    octaves, nuclei = levels + within_level, pixels / (REFERENCE_DIAMETER_PX * 2**within_level) ** 2
    areas = pixels * 4.0**levels * shares
    # Between counting nuclei and summing their areas.
    weights = areas / 2**octaves if varied else nuclei * 2 ** (octaves / 2)
    peaks: list[Peak] = []
    while weights.any() and len(peaks) < 3:
        bins = np.arange(octaves.min(), octaves.max() + 0.1, 0.1)
        masses = np.histogram(octaves, np.r_[bins, np.inf], weights=weights)[0]
        nearness = np.exp(-2 * ((bins[:, None] - bins) / _PEAK_OCTAVES) ** 2)
        apart = np.abs(octaves - bins[(nearness @ masses).argmax()])
        near = (apart < _PEAK_OCTAVES) & (weights > 0)
        if (support := float(nuclei[near].sum())) >= _LEAST_SUPPORT:
            diameter = REFERENCE_DIAMETER_PX * 2 ** float(
                np.average(octaves[near], weights=weights[near])
            )
            window = windows[np.bincount(owners[near], nuclei[near]).argmax()]
            peaks.append(Peak(diameter, support, float(areas[near].sum()), window, places[near]))
        weights[apart < 2 * _PEAK_OCTAVES] = 0
    return peaks


def find_diameter_peaks(model: Model, planes: Sequence[np.ndarray]) -> list[Peak]:
    """The populations in these planes, or crops of planes; the one that weighs the most first."""
    count = 3 if sum(plane.size for plane in planes) < 1e6 else 5
    # A sizer whose model checks nothing has never seen tissue, and finds specks in quiet places.
    varied = bool(model.config.sizing and model.config.sizing.checked)
    windows: list[Window] = []
    marks, peaks = [], []
    for levels in (_LEVELS, _ENLARGED)[: 1 + varied]:
        pyramids = (_pyramid_windows(*each, levels, count, varied) for each in enumerate(planes))
        if more := list(chain.from_iterable(pyramids)):
            windows += more
            marks.append(_look(model, more))
            peaks = _peaks(windows, np.concatenate(marks), varied)
        if peaks and peaks[0].diameter_px > _TINY_PX:
            break
    return peaks
