"""Fine-tuning on labels that mark only some of the nuclei."""

import numpy as np
import pytest
import tifffile
from helpers import (
    count_differing_nuclei,
    draw_discs,
    sample_grid_centres,
    save_tiff,
    simulate_nuclei_at,
    write_labelled_dataset,
)
from hypothesis import given
from hypothesis import strategies as st

from ranca_jax import finetune, load_model, segment, segment_files
from ranca_jax.finetuning.contrast_threshold import find_best_threshold, set_min_contrast
from ranca_jax.inference.intensity import IntensityStatistics
from ranca_jax.inference.parameters import Calibration
from ranca_jax.inference.resample import Grid
from ranca_jax.postprocessing.contrast_filter import measure_contrasts
from ranca_jax.postprocessing.decode import Instances
from ranca_jax.run_length import encode_runs

SIDE_PX = 160


def measure_disc_contrasts(image, labels, zero_is_padding=False):
    id_count = labels.max() + 1
    zeros = np.zeros(id_count)
    instances = Instances(encode_runs(labels), zeros, zeros, np.zeros((id_count, 3)))
    levels = IntensityStatistics(100, 0, 800, zero_is_padding)
    return measure_contrasts(image, instances, Calibration(6, Grid(), levels))[1:]


def test_measure_contrasts_is_relative_to_local_background():
    image, labels = draw_discs((3, 40, 80), [(1, 20, 20), (1, 2, 60)])
    image[..., 40:] += 100
    assert measure_disc_contrasts(image, labels) == pytest.approx([8, 4])
    assert measure_disc_contrasts(image / 7, labels) == pytest.approx([8, 4])
    assert measure_disc_contrasts(image, 0 * labels).size == 0


@pytest.mark.parametrize("missing_value", [0, np.nan])
def test_measure_contrasts_skips_padding_and_non_finite_voxels(missing_value):
    image, labels = draw_discs((1, 40, 40), [(0, 20, 20)])
    image = image.astype(np.float32)
    image[:, :17] = missing_value
    image[..., :17] = missing_value
    assert measure_disc_contrasts(image, labels, zero_is_padding=True) == pytest.approx([8])


def test_measure_contrasts_ranks_nuclei_on_subtracted_background():
    _, labels = draw_discs((1, 40, 80), [(0, 20, 20), (0, 20, 60)])
    assert measure_disc_contrasts(400.0 * labels, labels) == pytest.approx([50, 100])


@given(st.lists(st.tuples(st.lists(st.integers(-3, 9)), st.integers(0, 6)), min_size=1))
def test_find_best_threshold_equals_exhaustive_search(images):
    contrasts = [np.array(values, float) for values, _ in images]
    true_counts = [count for _, count in images]

    def compute_error(threshold):
        counts = [(values >= threshold).sum() for values in contrasts]
        return np.abs(np.subtract(counts, true_counts)).sum()

    thresholds = np.concatenate(contrasts).tolist() or [0]
    best_threshold = find_best_threshold(contrasts, true_counts)
    assert compute_error(best_threshold) == min(map(compute_error, thresholds))


def test_min_contrast_changes_hash_only_if_set():
    model = load_model()
    assert "min_contrast" not in model.config.model_dump_json()
    assert set_min_contrast(model, 0.2).hash != model.hash


def simulate_active_nuclei(seed, active_gain=3):
    """Return an image of 25 nuclei, and the labels of 8 that are `active_gain` times as bright."""
    rng = np.random.default_rng(seed)
    centres = [(0, *centre) for centre in sample_grid_centres(rng, (SIDE_PX, SIDE_PX), 32)]
    is_active = rng.permutation(len(centres)) < 8
    gains = np.where(is_active, active_gain, 1)
    image, labels = simulate_nuclei_at((1, SIDE_PX, SIDE_PX), centres, gains=gains)
    return image[0], (labels * np.r_[False, is_active][labels])[0]


def test_finetune_fits_threshold_to_nuclei_deleted_in_result_directory(tmp_path, run_cli):
    pairs = {f"field{seed}": simulate_active_nuclei(seed) for seed in range(4)}
    segment_files({name: image for name, (image, _) in pairs.items()}, tmp_path / "results")
    for name in ("field0", "field1", "field2"):
        path = tmp_path / f"results/{name}_labels.tif"
        labels = tifffile.imread(path)
        save_tiff(path, labels * np.isin(labels, labels[pairs[name][1] > 0]))
    exit_code, stdout, _ = run_cli("finetune", tmp_path / "results", "-o", tmp_path / "model")
    assert exit_code == 0
    assert "on 3 held-out image(s)" in stdout
    assert "brighter than their surroundings" in stdout

    model = load_model(tmp_path / "model")
    image = pairs["field3"][0]
    assert segment(image).count > 20
    labels = segment(image, model).labels
    assert labels.max() == segment(image.astype("f4") / 4, model).count == 8
    assert count_differing_nuclei(segment(image, model, block=(1, 64, 64)).labels, labels) == 0

    weights_stat = (tmp_path / "model/weights.npz").stat()
    assert finetune(tmp_path / "results", tmp_path / "model", 10.0).model.hash == model.hash
    assert (tmp_path / "model/weights.npz").stat().st_mtime_ns == weights_stat.st_mtime_ns


def test_finetune_keeps_starting_model_if_one_specimen_gets_worse(tmp_path, run_cli):
    pairs = [simulate_active_nuclei(seed) for seed in range(7)]
    image = pairs[0][0]
    pairs[0] = image, segment(image).labels  # this specimen's dim nuclei count too
    data_directory = write_labelled_dataset(tmp_path / "data", pairs)
    exit_code, stdout, stderr = run_cli("finetune", data_directory, "-o", tmp_path / "model")
    assert exit_code == 0
    assert "made the count worse in 0\n" in stderr
    assert f"pass --model {tmp_path / 'model/candidate'}" in stdout
    assert load_model(tmp_path / "model").hash == load_model().hash
    assert segment(pairs[1][0], tmp_path / "model/candidate").count == 8


@pytest.mark.parametrize(
    ("active_gain", "fill_value"), [(1, 0), (3, -1)], ids=["equally bright", "others ignored"]
)
def test_finetune_trains_networks_unless_contrast_explains_labels(
    active_gain, fill_value, tmp_path, monkeypatch
):
    pairs = [simulate_active_nuclei(seed, active_gain) for seed in range(3)]
    pairs = [(image, np.where(labels, labels, fill_value).astype("i2")) for image, labels in pairs]

    def interrupt_training(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("ranca_jax.finetuning.schedule.measure_step_timing", interrupt_training)
    with pytest.raises(KeyboardInterrupt):
        finetune(write_labelled_dataset(tmp_path / "data", pairs), tmp_path / "model")
