"""The classical baselines of the paper's Table 2."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import ndimage
from skimage import feature, filters, measure, segmentation

from ranca_jax.training.samples import Sample
from ranca_jax.training.targets import ClassMasks


def segment_with_otsu(sample: Sample) -> np.ndarray:
    """Apply a local Otsu threshold and a distance watershed, given the true nucleus diameter."""
    diameter_px = sample.diameter_px or 16
    blurred = filters.gaussian(sample.image[0], 1, preserve_range=True).astype(np.uint8)
    local_threshold = filters.rank.otsu(blurred, np.ones((round(3 * diameter_px) | 1,) * 2, bool))
    # The global lower bound keeps a local threshold from splitting pure background in two.
    threshold = np.maximum(local_threshold, 0.5 * filters.threshold_otsu(blurred))
    mask = ndimage.binary_fill_holes(blurred > threshold)
    distance = filters.gaussian(ndimage.distance_transform_edt(mask), 1)
    peaks = feature.peak_local_max(
        distance, round(diameter_px / 3), threshold_abs=1.5, exclude_border=False
    )
    seeds = np.zeros(mask.shape, np.int32)
    seeds[tuple(peaks.T)] = np.arange(1, len(peaks) + 1)
    return segmentation.watershed(-distance, seeds, mask=mask)[None]


def _compute_features(sample: Sample) -> np.ndarray:
    """Return a (pixel, feature) array of multiscale filter responses."""
    image = (sample.image[0] / sample.image.mean()).astype(np.float32)
    features = feature.multiscale_basic_features(image, sigma_min=1, sigma_max=8)
    return features.reshape(image.size, -1)


def train_random_forest(samples: Sequence[Sample]) -> Callable[[Sample], np.ndarray]:
    """Train an ilastik-style pixel classifier; return a segmenter with the paper's decoding."""
    from sklearn.ensemble import RandomForestClassifier

    rng = np.random.default_rng(0)
    features = []
    classes = []
    for sample in samples:
        pixel_indices = rng.integers(sample.image.size, size=4000)
        features.append(_compute_features(sample)[pixel_indices])
        interior = ClassMasks.from_labels(sample.labels, 2).interior
        classes.append(((sample.labels > 0).astype(int) + interior).ravel()[pixel_indices])
    forest = RandomForestClassifier(30, max_depth=14, n_jobs=-1, random_state=0)
    forest.fit(np.concatenate(features), np.concatenate(classes))

    def segment_sample(sample: Sample) -> np.ndarray:
        probabilities = forest.predict_proba(_compute_features(sample))
        background, edge, nucleus = probabilities.T.reshape(3, *sample.image.shape[1:])
        seeds = measure.label(nucleus - edge > 0.3, connectivity=1)
        seeds *= np.bincount(seeds.ravel())[seeds] >= 10
        return segmentation.watershed(edge - nucleus, seeds, mask=background < 0.5)[None]

    return segment_sample
