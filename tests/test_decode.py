"""Decoding of ideal maps, which are the training targets of known labels."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import count_differing_nuclei
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import label

from ranca_jax.config import Decoding
from ranca_jax.inference.intensity import IntensityStatistics
from ranca_jax.inference.parameters import Calibration
from ranca_jax.inference.resample import Grid, resize_labels
from ranca_jax.networks.outputs import CHANNEL_COUNT, SIZE, UNCERTAINTY, VECTOR
from ranca_jax.networks.quantized_maps import quantize_maps
from ranca_jax.postprocessing.decode import decode_instances
from ranca_jax.simulate import CROWDED, simulate
from ranca_jax.training.targets import (
    CLASS_WEIGHT,
    ClassMasks,
    LabelGeometry,
    compute_dense_targets,
)

IDENTITY_CALIBRATION = Calibration(16, Grid(), IntensityStatistics(0, 0, 1))
GRID_PERIODS = st.sampled_from([16, 11, 37])


def compute_ideal_maps(labels):
    coverage = (labels > 0).astype("f4")
    class_masks = ClassMasks.from_labels(labels, 1)
    return compute_dense_targets(labels, coverage, class_masks, LabelGeometry.from_labels(labels))


def decode_labels(maps, decoding, calibration=IDENTITY_CALIBRATION, raw=None):
    raw = np.zeros(maps[:, 0].shape) if raw is None else raw
    quantized = np.array(quantize_maps(maps[:, :CHANNEL_COUNT]))
    return decode_instances(quantized, decoding, calibration, raw).rasterize_labels(raw.shape)


@pytest.mark.parametrize("seeds", ["trim", "centres"])
def test_decode_separates_touching_nuclei_and_removes_debris(seeds):
    labels = np.zeros((1, 20, 40), np.int32)
    labels[0, 2:14, 2:12] = 1
    labels[0, 2:14, 12:22] = 2
    labels[0, 16:18, 30:32] = 3
    decoded = decode_labels(compute_ideal_maps(labels), Decoding(seeds=seeds, speck_share=0.2))
    assert count_differing_nuclei(decoded, labels * (labels < 3)) == 0


def test_decode_lowers_uncertainty_limit_for_narrow_instances():
    labels = np.zeros((1, 20, 60), np.int32)
    labels[0, 2:17, 2:17] = 1
    labels[0, 4:11, 22:29] = 2
    labels[0, 4:11, 40:47] = 3
    maps = compute_ideal_maps(labels)
    maps[:, UNCERTAINTY] = 0.25 * (labels < 3)
    decoded = decode_labels(maps, Decoding(max_doubt=0.3))
    assert np.unique(labels[decoded > 0]).tolist() == [1, 3]


@given(st.integers(0, 1000), GRID_PERIODS, st.sampled_from([0, 30_000]))
def test_decode_removes_uncertain_low_contrast_instance_on_textured_background(
    seed, grid_period, intensity_offset
):
    # Label 1 meets all three conditions. Label 2 is certain, 3 is bright, and 4 has no texture.
    labels = np.zeros((1, 64, 256), np.int32)
    for label_id in range(1, 5):
        labels[0, 25:39, 64 * label_id - 39 : 64 * label_id - 25] = label_id
    maps = compute_ideal_maps(labels)
    maps[:, UNCERTAINTY] = 0.2 * (labels != 2)
    background = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=labels.shape), 2)
    background = 30 * background / background.std() * (np.arange(256) < 192)
    image = np.where(labels, np.array([0, 30, 30, 400, 30])[labels], background)
    shape = (1, 4 * grid_period, 16 * grid_period)
    zoom = (1, grid_period / 16, grid_period / 16)
    raw = resize_labels(intensity_offset + image, shape, zoom)
    calibration = Calibration(grid_period, Grid(grid_period), IntensityStatistics(0, 0, 500))
    decoded = decode_labels(maps, Decoding(faint_share=0.25), calibration, raw)
    assert set(resize_labels(labels, shape, zoom)[decoded > 0].tolist()) - {0} == {2, 3, 4}


@pytest.mark.parametrize(("nucleus_depth_planes", "expected_ids"), [(None, [1, 2]), (6, [1])])
def test_decode_removes_single_plane_instance_only_among_deep_nuclei(
    nucleus_depth_planes, expected_ids
):
    labels = np.zeros((6, 20, 40), np.int32)
    labels[:, 2:17, 2:17] = 1
    labels[2, 4:10, 24:30] = 2
    calibration = replace(IDENTITY_CALIBRATION, planes=nucleus_depth_planes)
    decoded = decode_labels(compute_ideal_maps(labels), Decoding(speck_share=0.3), calibration)
    assert np.unique(labels[decoded > 0]).tolist() == expected_ids


@given(st.integers(0, 1000), st.sampled_from([(1, 64, 64), (8, 40, 40)]), GRID_PERIODS)
def test_decode_returns_connected_instances_for_noisy_vectors(seed, shape, grid_period):
    maps = compute_ideal_maps(simulate(shape, CROWDED, seed)[1])
    maps[:, VECTOR] += np.random.default_rng(seed).normal(0, 0.3, maps[:, VECTOR].shape)
    raw = np.zeros((shape[0], *(length * grid_period // 16 for length in shape[1:])))
    calibration = replace(IDENTITY_CALIBRATION, grid=Grid(grid_period))
    decoded = decode_labels(maps, Decoding(), calibration, raw)
    assert 0 < len(np.unique(decoded)) - 1 == label(decoded, connectivity=1).max()


def test_decode_smooths_jagged_boundary_between_nuclei():
    labels = np.ones((1, 20, 40), np.int32)
    labels[..., 20:] = labels[:, 2::4, 18:20] = 2
    decoded = decode_labels(compute_ideal_maps(labels), Decoding())[0]
    assert np.ptp((decoded == decoded[0, 0]).sum(1)) <= 1 < np.ptp((labels[0] == 1).sum(1))


def test_compute_dense_targets_encodes_classes_vectors_and_size():
    labels = np.zeros((1, 7, 7), np.int32)
    labels[0, 1:6, 1:6] = 4
    labels[0, 0, 0] = -1
    targets = compute_ideal_maps(labels)[0]
    foreground, nucleus, _, vector_y, *_ = targets
    assert (foreground.sum(), nucleus.sum(), nucleus[2:5, 2:5].sum()) == (25, 9, 9)
    assert vector_y[1:6, 3].tolist() == [0.25, 0.125, 0, -0.125, -0.25]
    assert 16 * 2 ** targets[SIZE, 3, 3] == pytest.approx(np.sqrt(100 / np.pi))
    assert targets[CLASS_WEIGHT, 0, 0] == 0 < targets[CLASS_WEIGHT, 0, 1]
