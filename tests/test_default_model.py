"""The contents and the accuracy of the shipped model."""

import json

import numpy as np
import pytest

from ranca_jax import RancaError, load_model, save_model, score, segment
from ranca_jax.io.label_files import find_pairs, read_pairs
from ranca_jax.model import get_network_names
from ranca_jax.simulate import CORTEX, CROWDED, simulate


def test_default_model_contains_cascade_and_specialists():
    model = load_model()
    assert set(model.networks) == set(get_network_names(model.config))
    assert {"stage1a", "stage1b", "stage2a", "stage2b", "isolated", "clump1"} <= set(model.networks)


@pytest.mark.parametrize(("tissue", "min_f1"), [(CORTEX, 0.93), (CROWDED, 0.85)])
def test_segment_is_accurate_on_simulated_volumes(tissue, min_f1):
    image, true_labels = simulate((32, 160, 160), tissue, 9001)
    scores = score([(true_labels, segment(image).labels)])
    assert scores["f1"] >= min_f1
    assert scores["count_error"] <= 0.03


def test_segment_returns_consistent_labels_table_and_probabilities(culture_image):
    image, _ = culture_image
    result = segment(image, voxel_size=(0.5, 0.5))
    assert result.labels.shape == image.shape
    assert result.table["id"].to_pylist() == list(range(1, result.count + 1))
    assert result.table["area_px"].to_pylist() == np.bincount(result.labels.ravel())[1:].tolist()
    np.testing.assert_allclose(result.table["area_um2"], result.table["area_px"].to_numpy() / 4)
    np.testing.assert_allclose(result.probabilities.sum(0), 1, atol=0.01)
    assert ((result.probabilities[0] < 0.5) == (result.labels > 0)).mean() > 0.995


def test_segment_is_accurate_in_fast_mode(culture_image):
    image, true_labels = culture_image
    assert score([(true_labels, segment(image, fast=True).labels)])["f1"] > 0.95


@pytest.mark.slow
def test_segment_is_accurate_on_bbbc038_validation_set(data_directory):
    paths = find_pairs(data_directory / "bbbc038/val")
    pairs = [(image[0], labels[0]) for _, image, labels in read_pairs(paths)]
    scores = score((labels, segment(image).labels) for image, labels in pairs)
    assert scores["dice"] > 0.9216
    assert scores["jaccard"] > 0.8546
    assert scores["f1"] >= 0.88
    # min_doubt=0 disables the skipping of planes without signal.
    unskipped = load_model().with_settings("refinement", min_doubt=0)
    unskipped_scores = score((labels, segment(image, unskipped).labels) for image, labels in pairs)
    assert scores["f1"] > unskipped_scores["f1"] - 0.002


def test_load_model_rejects_changed_conventions(tmp_path):
    save_model(load_model(), tmp_path)
    description = json.loads((tmp_path / "model.json").read_text())
    description["conventions"]["window_cells"] += 2
    (tmp_path / "model.json").write_text(json.dumps(description))
    with pytest.raises(RancaError, match=r"other units: window_cells \(was 15, now 13\)"):
        load_model(tmp_path)
