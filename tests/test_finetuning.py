import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import imageio.v3 as iio
import jax
import numpy as np
import pytest
import roifile
import tifffile
from helpers import (
    SPHERICAL_TISSUE,
    count_differing_nuclei,
    draw_discs,
    format_points_csv,
    read_csv_rows,
    sample_grid_centres,
    save_tiff,
    simulate_culture,
    write_labelled_dataset,
    write_text,
)
from skimage.segmentation import expand_labels

from ranca_jax import (
    RancaError,
    finetune,
    load_model,
    score,
    segment,
    segment_files,
    suggest,
    verify,
)
from ranca_jax.config import UNetConfig
from ranca_jax.finetuning import schedule
from ranca_jax.finetuning.active_learning import CropScore, select_crops
from ranca_jax.finetuning.datasets import add_labels_from_centres, read_dataset
from ranca_jax.finetuning.model_comparison import MatchCounts, is_significantly_better
from ranca_jax.finetuning.point_labels import build_labels_from_centres, estimate_nucleus_extent
from ranca_jax.io.label_files import find_pairs, read_labels, read_pairs
from ranca_jax.io.models import SHIPPED_MODEL_DIRECTORY
from ranca_jax.measurement.metrics import compute_label_centroids
from ranca_jax.model import Model, get_network_names, initialize_network
from ranca_jax.networks.backbone import initialize_weights
from ranca_jax.options import Options
from ranca_jax.simulate import simulate
from ranca_jax.training.config import Schedule, Schedules
from ranca_jax.training.samples import Sample


def test_suggest_prefers_crowded_image_and_keeps_corrected_labels(tmp_path):
    crowded_image, _ = simulate_culture(256, 2, fill=0.6, spacing=0.85, blur_px=2)
    save_tiff(tmp_path / "input/sparse.tif", simulate_culture(256, 1, fill=0.03)[0])
    save_tiff(tmp_path / "input/crowded.tif", crowded_image)
    output_directory = tmp_path / "output"
    first_rows = suggest(tmp_path / "input", output_directory, 3)
    assert first_rows[0]["image"] == "crowded.tif"
    assert len(read_csv_rows(output_directory / "suggestions.csv")) == 3
    assert iio.imread(output_directory / "contact_sheet.png").ndim == 3
    for name, image, labels in read_pairs(find_pairs(output_directory)):
        for suffix in ("zip", "geojson"):
            outline_path = output_directory / f"outlines/{name}.{suffix}"
            assert (read_labels(outline_path, image.shape) == labels).all()
    corrected_path = output_directory / f"labels/{first_rows[0]['crop']}.tif"
    save_tiff(corrected_path, np.ones((128, 128), "u1"))
    second_rows = suggest(tmp_path / "input", output_directory, 2)
    assert not {row["crop"] for row in first_rows} & {row["crop"] for row in second_rows}
    assert tifffile.imread(corrected_path).all()


def test_suggest_command_reads_channels_by_pattern(tmp_path, run_cli):
    image = simulate_culture(128, 1)[0]
    save_tiff(tmp_path / "input/x-laser1.tif", np.zeros_like(image))
    save_tiff(tmp_path / "input/x-laser2.tif", image)
    options = ("--pattern", "{image}-laser{channel}.tif", "--channel", 1, "-n", 1)
    exit_code, _, _ = run_cli("suggest", tmp_path / "input", "-o", tmp_path / "output", *options)
    assert exit_code == 0
    [(name, crop, _)] = read_pairs(find_pairs(tmp_path / "output"))
    assert name == "x_y0_x0"
    assert (crop[0] == image).all()


def test_suggest_command_writes_3d_crop_from_volume(tissue, tmp_path, run_cli):
    volume_path = save_tiff(tmp_path / "volume.tif", tissue[0], "ZYX")
    exit_code, _, _ = run_cli("suggest", volume_path, "-o", tmp_path / "output", "-n", 1)
    assert exit_code == 0
    [(_, image, labels)] = read_pairs(find_pairs(tmp_path / "output"))
    assert len(image) == 12
    assert labels.max() > 50


def test_select_crops_skips_crop_with_duplicate_features():
    scores = [
        CropScore(9, 9, 0, (0, 0)),
        CropScore(8, 9, 0, (0, 0)),
        CropScore(4, 9, 0, (1, 1)),
        CropScore(0, 0, 0, (5, 5)),
    ]
    assert select_crops(scores, 2) == [0, 2]


def test_read_labels_rasterizes_outlines_and_ignored_regions(tmp_path):
    oval = roifile.ImagejRoi(roitype=roifile.ROI_TYPE.OVAL, left=2, top=2, right=22, bottom=12)
    ignored = roifile.ImagejRoi(
        roitype=roifile.ROI_TYPE.RECT, top=20, right=30, bottom=30, name="ignore"
    )
    roifile.roiwrite(tmp_path / "x.zip", [oval, ignored])
    labels = read_labels(tmp_path / "x.zip", (1, 30, 30))
    assert (labels == 1).sum() == pytest.approx(np.pi * 50, rel=0.05)
    assert (labels < 0).sum() == 300
    square = {"type": "Polygon", "coordinates": [[[0, 0], [4, 0], [4, 4], [0, 4], [0, 0]]]}
    features = [{"geometry": square, "properties": {"classification": {"name": "Ignore*"}}}]
    (tmp_path / "x.geojson").write_text(json.dumps(features))
    assert read_labels(tmp_path / "x.geojson", (1, 9, 9)).sum() == -16
    tiff_path = save_tiff(tmp_path / "x.tif", np.array([[1, 2, 65535]], "u2"))
    assert read_labels(tiff_path).tolist() == [[[1, 2, -1]]]


def test_finetune_command_reports_invalid_data_before_training(tmp_path, run_cli):
    pairs = [simulate_culture(128, seed) for seed in range(3)]
    data_directory = write_labelled_dataset(tmp_path / "data", pairs)
    label_path = data_directory / "labels/1.tif"

    def get_error_output():
        exit_code, _, stderr = run_cli("finetune", data_directory, "-o", tmp_path / "model")
        assert exit_code
        assert not (tmp_path / "model").exists()
        return stderr

    save_tiff(label_path, np.ones((9, 9), "u1"))
    assert "1.tif has shape (1, 9, 9)" in get_error_output()
    save_tiff(label_path, np.zeros((128, 128), "u1"))
    save_tiff(data_directory / "labels/2.tif", pairs[2][1].clip(max=2))
    stderr = get_error_output()
    assert "labels are empty: 1" in stderr
    assert "too little data" in stderr
    label_path.unlink()
    assert "1.tif has no labels" in get_error_output()


def simulate_dilated_labels(seed, side_px=92):
    """Return an image whose labels extend 3 pixels beyond the stain."""
    image, labels = simulate_culture(side_px, seed, diameter_px=10, fill=0.07, spacing=2)
    return image, expand_labels(labels, 3)


@pytest.fixture(autouse=True)
def _initialize_weights_with_numpy(monkeypatch):
    """Avoid compiling JAX's random initializers, which takes up to 10 s for each architecture."""

    def sample_weights(config, key, with_context):
        rng = np.random.default_rng(0)

        def sample_leaf(leaf):
            scale = (leaf.ndim > 1) / np.sqrt(np.prod(leaf.shape[:-1]))
            return rng.normal(0, scale, leaf.shape).astype(leaf.dtype)

        return jax.tree.map(sample_leaf, initialize_weights.eval_shape(config, key, with_context))

    monkeypatch.setattr("ranca_jax.model.initialize_weights", sample_weights)


@pytest.fixture
def small_model(monkeypatch):
    """An untrained model with small networks, which `finetune` trains on small batches."""
    backbone = UNetConfig(widths=(16, 16), depths=(0, 1), neighbours=0)
    overrides = {"backbone": backbone, "specialist": backbone, "stages": 1, "sizing": None}
    model_config = load_model().config.model_copy(update=overrides)
    small_schedule = Schedule(batch=4, patch_px=48, learning_rate=0.01)
    config = schedule.build_finetuning_config(model_config).model_copy(
        update={
            "schedules": Schedules(first_stage=small_schedule, clumps=small_schedule),
            "pool_mpx": 0.2,
        }
    )
    monkeypatch.setattr(schedule, "build_finetuning_config", lambda _: config)
    networks = {
        name: initialize_network(model_config, name, jax.random.key(0))
        for name in get_network_names(model_config)
    }
    return Model(model_config, networks)


@pytest.fixture
def set_step_count(monkeypatch):
    """Replace the time budget with a step count, so that results do not depend on machine speed."""

    def patch_timing(step_count):
        monkeypatch.setattr(schedule, "measure_step_timing", lambda *_: schedule.StepTiming(0, 1))
        monkeypatch.setattr(schedule.StepTiming, "get_step_count", lambda *_: step_count)

    return patch_timing


def test_finetune_improves_resumes_and_segments_blockwise(tmp_path, small_model, set_step_count):
    pairs = [simulate_dilated_labels(seed) for seed in range(8)]
    for _, labels in pairs:
        labels[:, :14] = -1
    data_directory = write_labelled_dataset(tmp_path / "data", pairs)
    output_directory = tmp_path / "model"
    set_step_count(250)
    config = schedule.build_finetuning_config(small_model.config)
    last_phase = schedule.plan_finetuning_phases(config)[-1]

    def interrupt_last_step(phase, step, step_count):
        if (phase, step) == (last_phase.name, step_count):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        finetune(data_directory, output_directory, model=small_model, progress=interrupt_last_step)
    result = finetune(
        data_directory,
        output_directory,
        model=small_model,
        progress=lambda *step: pytest.fail(f"repeated {step}"),
    )
    assert result.improved
    assert result.after["f1"] > result.before["f1"] + 0.3
    model = load_model(output_directory)
    image, true_labels = simulate_dilated_labels(9, 128)
    predicted_labels = segment(image, model).labels
    assert score([(true_labels, predicted_labels)])["f1"] > 0.7
    blockwise_labels = segment(image, model, block=(1, 64, 64)).labels
    assert count_differing_nuclei(blockwise_labels, predicted_labels) == 0


def test_finetune_without_gain_saves_starting_model(tmp_path, set_step_count, run_cli):
    images = [simulate_culture(160, seed)[0] for seed in range(3)]
    pairs = [(image, segment(image).labels) for image in images]
    data_directory = write_labelled_dataset(tmp_path / "data", pairs)
    set_step_count(0)
    exit_code, stdout, _ = run_cli("finetune", data_directory, "-o", tmp_path / "model")
    assert exit_code == 0
    assert "no evidence of a gain" in stdout
    model = load_model(tmp_path / "model")
    assert model.hash == load_model().hash
    assert model.provenance["finetuning"]["after"]["f1"] > 0.9  # starts from the given weights


def test_finetune_refuses_to_overwrite_starting_model(tmp_path):
    pairs = [simulate_culture(160, seed) for seed in range(3)]
    data_directory = write_labelled_dataset(tmp_path / "data", pairs)
    model_directory = shutil.copytree(SHIPPED_MODEL_DIRECTORY, tmp_path / "model")
    with pytest.raises(RancaError, match="already holds a model"):
        finetune(data_directory, model_directory, model=load_model(model_directory))


def test_get_step_count_fits_remaining_time():
    timing = schedule.StepTiming(startup_s=5, step_s=0.03)
    assert timing.get_step_count(305, is_last_phase=True) == 10_000
    assert timing.get_step_count(305, is_last_phase=False) < 5_000
    assert timing.get_step_count(-1, is_last_phase=True) == 0


def test_suggested_crops_keep_calibration_of_source_image(tmp_path):
    image = simulate_culture(400, 5, fill=0.4, spacing=0.9)[0]
    suggest(save_tiff(tmp_path / "x.tif", image), tmp_path / "crops", 4, diameter=30)
    model = load_model()
    for sample in read_dataset(tmp_path / "crops", model, Options()):
        assert sample.get_calibration(model).diameter_px == 30
        assert count_differing_nuclei(sample.segment(model).rasterize_labels(), sample.labels) == 0


@pytest.mark.parametrize("shape", [(1, 160, 160), (16, 96, 96)])
@pytest.mark.parametrize(("has_prediction", "min_f1"), [(False, 0.7), (True, 0.9)])
def test_build_labels_from_centres_recovers_true_labels(shape, has_prediction, min_f1):
    tissue = replace(SPHERICAL_TISSUE, fill=0.08, haze=0.1, spacing=1.2)
    image, true_labels = simulate(shape, tissue, seed=1)
    points = compute_label_centroids(true_labels).T
    extent = estimate_nucleus_extent([(image, points)])
    assert extent[2] == pytest.approx(tissue.diameter_px, rel=0.25)
    merged_prediction = np.where(true_labels == 2, 1, true_labels) * has_prediction
    labels = build_labels_from_centres(image, points, merged_prediction, extent)
    assert labels.max() == true_labels.max()
    assert score([(true_labels, labels)])["f1"] > min_f1


def test_add_labels_from_centres_rejects_oversized_predictions(monkeypatch):
    centres = sample_grid_centres(np.random.default_rng(0), (160, 160), 32)
    image, true_labels = draw_discs((1, 160, 160), [(0, *centre) for centre in centres], 2)
    oversized = SimpleNamespace(rasterize_labels=lambda: expand_labels(true_labels, 10))
    monkeypatch.setattr(Sample, "segment", lambda *_: oversized)
    points = compute_label_centroids(true_labels).T
    annotated = Sample("x", image, np.zeros_like(true_labels), centres=points)
    [sample] = add_labels_from_centres(load_model(), [annotated])
    assert sample.label_count == true_labels.max()
    assert sample.diameter_px < 10


def test_finetune_on_verification_directory_ignores_voxels_outside_boxes(tmp_path, set_step_count):
    image, true_labels = simulate_culture(300, 1, fill=0.3)
    segment_files({"x": image}, tmp_path / "results")
    directory = tmp_path / "verification"
    box_rows = verify(tmp_path / "results", directory, 12)
    true_centres = {"x": compute_label_centroids(true_labels[None])}
    write_text(directory / "points.csv", format_points_csv(box_rows, true_centres))
    samples = list(read_dataset(directory, load_model(), Options()))
    for sample in add_labels_from_centres(load_model(), samples):
        is_outside = np.ones(sample.image.shape, bool)
        is_outside[sample.annotated_box] = False
        assert sample.label_count == sample.true_count
        assert (sample.labels[is_outside] < 0).mean() > 0.7
    set_step_count(0)
    result = finetune(directory, tmp_path / "model")
    assert not result.improved
    assert result.before["hit_f1"] > 0.85
    assert len(result.held_out) == 3


def test_is_significantly_better_rejects_noise_and_larger_count_error():
    true = np.full(30, 10)

    def create_counts(predicted, matched):
        return MatchCounts(np.array([true, predicted, matched], float), np.zeros(len(true), int))

    before = create_counts(true, true - 3)
    assert is_significantly_better(create_counts(true, true - 2), before)
    noise = np.resize([3, -3, 3, -3, 2], 30)
    assert not is_significantly_better(create_counts(true, true - 3 + noise), before)
    assert not is_significantly_better(create_counts(true + 1, true), before)
