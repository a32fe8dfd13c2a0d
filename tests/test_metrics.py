"""Accuracy metrics, run-length labels and nucleus measurements."""

import json

import numpy as np
import pytest
from helpers import save_tiff
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from skimage.measure import regionprops

from ranca_jax import score
from ranca_jax.measurement.metrics import renumber_labels
from ranca_jax.measurement.nuclei import RegionProperties, measure_nuclei
from ranca_jax.run_length import RunLengthLabels

label_images = arrays(np.int32, st.tuples(*[st.integers(1, 6)] * 3), elements=st.integers(0, 4))


def measure_labels(labels, voxel_um=None):
    nuclei = RegionProperties.from_runs(RunLengthLabels.from_labels(labels))
    return measure_nuclei(nuclei, labels.shape, voxel_um)


def test_score_matches_worked_example():
    true_labels = np.array([[1, 1, 1, 1, 2, 2, 0, 0, 0, 0, 0, 0, 0, 3]])
    predicted_labels = np.array([[5, 5, 5, 5, 5, 5, 5, 0, 0, 0, 0, 0, 0, 0]])
    expected = {
        "dice": 12 / 14,
        "jaccard": 6 / 8,
        "dice_fp": 2 / 14,
        "dice_fn": 2 / 14,
        "f1": 0.5,
        "ap50": 1 / 3,
        "map": 2 / 30,
        "touching_recall": 0.5,
        "count_error": 2 / 3,
        "centre_f1": 0.5,
        "hit_f1": 0.5,
        "precision": 1,
        "recall": 1 / 3,
        "images": 1,
        "true": 3,
        "found": 1,
    }
    assert score([(true_labels, predicted_labels)]) == pytest.approx(expected, abs=1e-4)


def test_score_excludes_predictions_in_ignored_pixels():
    assert score([(np.array([[1, 1, 0, -1, -1]]), np.array([[1, 1, 0, 2, 2]]))])["f1"] == 1


@given(label_images)
def test_score_is_invariant_to_label_ids(labels):
    scores = score([(labels, labels * 1000)])
    assert (scores["dice"], scores["f1"], scores["map"], scores["count_error"]) == (1, 1, 1, 0)


@given(label_images)
def test_run_length_labels_round_trip(labels):
    rasterized = np.zeros_like(labels)
    RunLengthLabels.from_labels(labels).rasterize(rasterized)
    assert (rasterized == labels).all()


@given(label_images)
def test_measure_nuclei_centroids_match_scikit_image(labels):
    labels = renumber_labels(labels)
    columns = measure_labels(labels)
    regions = regionprops(labels)
    np.testing.assert_allclose(columns["x_px"], [region.centroid[2] for region in regions])
    np.testing.assert_allclose(columns["y_px"], [region.centroid[1] for region in regions])


def test_measure_nuclei_reports_ellipsoid_in_micrometres():
    z, y, x = np.indices((21, 61, 61)) - np.array([10, 30, 30])[:, None, None, None]
    labels = ((z * 2 / 12) ** 2 + (y * 0.5 / 8) ** 2 + (x * 0.5 / 6) ** 2 < 1).astype(np.int32)
    columns = measure_labels(labels, voxel_um=(2, 0.5, 0.5))
    expected = {
        "volume_um3": 2413,
        "major_axis_um": 24,
        "minor_axis_um": 12,
        "z_um": 20,
        "x_um": 15,
    }
    assert {name: columns[name][0] for name in expected} == pytest.approx(expected, rel=0.03)
    assert not columns["touches_border"][0]


@pytest.mark.parametrize("foreground_value", [1, 255])
def test_evaluate_splits_binary_mask_into_components_and_warns(foreground_value, tmp_path, run_cli):
    labels = np.zeros((20, 20), np.uint8)
    labels[2:6, 2:6] = 1
    labels[10:15, 10:15] = 2
    save_tiff(tmp_path / "true/x.tif", (labels > 0).astype("u1") * foreground_value)
    save_tiff(tmp_path / "predicted/x_labels.tif", labels)
    exit_code, stdout, stderr = run_cli("evaluate", tmp_path / "true", tmp_path / "predicted")
    scores = json.loads(stdout)
    assert (exit_code, scores["true"], scores["f1"]) == (0, 2, 1)
    assert "connected components" in stderr


def test_evaluate_reports_missing_prediction_and_shape_mismatch(tmp_path, run_cli):
    command = ("evaluate", tmp_path / "true", tmp_path / "predicted")
    save_tiff(tmp_path / "true/x.tif", np.ones((8, 8), "u1"))
    save_tiff(tmp_path / "predicted/y.tif", np.ones((8, 8), "u1"))
    _, _, stderr = run_cli(*command)
    assert "no prediction for x.tif" in stderr
    save_tiff(tmp_path / "predicted/x.tif", np.ones((8, 9), "u1"))
    _, _, stderr = run_cli(*command)
    assert "has shape (1, 8, 8)" in stderr
