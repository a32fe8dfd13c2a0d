"""Compare methods of building 3D instances with the shipped networks, on simulated volumes.

python -m eval.linking
"""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from scipy import ndimage
from skimage.measure import label
from skimage.segmentation import watershed

import ranca_jax
from eval.tables import format_table
from ranca_jax.measurement.metrics import find_touching_nuclei
from ranca_jax.simulate import CORTEX, CROWDED, simulate

SHAPE = (32, 160, 160)
SEEDS = (9001, 9002, 9003)
_DIAMETER_PX = CORTEX.diameter_px


def link_planes(image: np.ndarray, split_at_minima: bool) -> np.ndarray:
    """Segment each plane, and link each nucleus to the one it overlaps most in the previous plane.

    With `split_at_minima`, a new instance starts after each local intensity minimum along z.
    """
    labels = np.zeros(image.shape, np.int32)
    new_ids = itertools.count(1)
    intensities_by_id: dict[int, list[float]] = {}
    for z, plane in enumerate(image):
        plane_labels = ranca_jax.segment(plane, diameter=_DIAMETER_PX).labels
        for plane_label_id, box in enumerate(ndimage.find_objects(plane_labels), 1):
            mask = plane_labels[box] == plane_label_id
            overlaps = np.bincount(labels[z - 1][box][mask] if z else [0])
            overlaps[0] = 0
            label_id = int(overlaps.argmax())
            intensity = float(plane[box][mask].mean())
            previous = intensities_by_id.get(label_id, [])
            follows_minimum = len(previous) > 1 and previous[-2] > previous[-1] < intensity
            if overlaps[label_id] < 0.4 * mask.sum() or (split_at_minima and follows_minimum):
                label_id = next(new_ids)
            labels[z][box][mask] = label_id
            intensities_by_id.setdefault(label_id, []).append(intensity)
    return labels


def _predict_along_axes(volume: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the (class, z, y, x) probabilities from 2D predictions along each of the three axes."""
    for axis in range(3):
        probabilities = [
            ranca_jax.segment(plane, diameter=_DIAMETER_PX).probabilities
            for plane in np.moveaxis(volume, axis, 0)
        ]
        yield np.stack(probabilities, axis + 1)


def segment_orthogonal_views(image: np.ndarray) -> np.ndarray:
    """Average the maps along three axes of an isotropic copy, and decode them as the paper does."""
    z_zoom = 4
    isotropic = ndimage.zoom(image, (z_zoom, 1, 1), order=1, grid_mode=True, mode="nearest")
    background, edge, nucleus = np.mean(list(_predict_along_axes(isotropic)), axis=0)
    seeds = label(nucleus - edge > 0.7, connectivity=1)
    seeds *= np.bincount(seeds.ravel())[seeds] >= 30
    return watershed(edge - nucleus, seeds, mask=background < 0.5)[z_zoom // 2 :: z_zoom]


METHODS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "planes linked by overlap": partial(link_planes, split_at_minima=False),
    "the same, split at intensity minima": partial(link_planes, split_at_minima=True),
    "orthogonal views": segment_orthogonal_views,
    "neighbouring planes and 3D vectors (default)": lambda image: ranca_jax.segment(image).labels,
    "the same, --fast": lambda image: ranca_jax.segment(image, fast=True).labels,
}


def main() -> None:
    for tissue_name, tissue in (("cortex", CORTEX), ("crowded", CROWDED)):
        volumes = [simulate(SHAPE, tissue, seed) for seed in SEEDS]
        is_touching = np.concatenate([find_touching_nuclei(labels) for _, labels in volumes])
        rows = []
        for method_name, segment_volume in METHODS.items():
            start = time.perf_counter()
            scores = ranca_jax.score((labels, segment_volume(image)) for image, labels in volumes)
            rows.append(
                {
                    "method": method_name,
                    "f1": scores["f1"],
                    "touching_recall": scores["touching_recall"],
                    "count": f"{scores['found'] / scores['true'] - 1:+.1%}",
                    "s": round(time.perf_counter() - start, 1),
                }
            )
        print(f"## {tissue_name}: {len(is_touching)} nuclei, {is_touching.mean():.0%} touching\n")
        print(format_table(rows))


if __name__ == "__main__":
    main()
