import json
import os
import subprocess
import sys
from pathlib import Path

import imageio.v3 as iio
import jax
import numpy as np
import pytest
from helpers import simulate_culture, write_labelled_dataset, write_text
from hypothesis import given
from hypothesis import strategies as st

from ranca_jax import RancaError, load_model, segment, train
from ranca_jax.config import DeepCellConfig
from ranca_jax.model import Model, NetworkSequence, get_network_names
from ranca_jax.simulate import simulate
from ranca_jax.training.config import DataSource, TrainConfig, read_config
from ranca_jax.training.data_loader import BatchLoader, iter_step_batches
from ranca_jax.training.image_pool import _ImageBuilder, build_pool
from ranca_jax.training.patches import PatchSampler, iter_patch_batches, orient_patch
from ranca_jax.training.phases import plan_phases
from ranca_jax.training.sources import assign_halves, load_samples
from ranca_jax.training.targets import (
    CLASS_WEIGHT,
    VECTOR_WEIGHT,
    ClassMasks,
    LabelGeometry,
    compute_dense_targets,
)

CONFIG_DIRECTORY = Path(__file__).parent.parent / "configs"
TINY_SCHEDULE = {"steps": 6, "batch": 4, "patch_px": 32}
TINY_CONFIG = {
    "model": {
        "backbone": {"kind": "unet", "widths": [4, 4, 4], "depths": [0, 0, 1]},
        "sizing": None,
        "clump_stages": 0,
    },
    "data": [{"simulated": "planes", "count": 4}],
    "schedules": {"first_stage": TINY_SCHEDULE, "later_stages": TINY_SCHEDULE},
    "pool_mpx": 0.05,
    "round_steps": 4,
    "checkpoint_steps": 3,
}


def concatenate_leaves(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def flatten_weights(model):
    return concatenate_leaves(dict(model.networks))


def load_assigned_samples(config):
    return assign_halves(load_samples(config.data, 0), 0)


def build_short_paper_config(data_directory):
    values = read_config(CONFIG_DIRECTORY / "paper.yaml").model_dump()
    for schedule in values["schedules"].values():
        schedule.update(steps=2, batch=4)
    values["model"]["refinement"]["tile_px"] = 48
    values["model"]["backbone"] |= {"filters": 4, "hidden": 8}
    sources = [{"folder": str(data_directory)}]
    return TrainConfig(**values | {"data": sources, "validation": sources})


@pytest.mark.slow
def test_train_runs_every_phase_of_paper_config(tmp_path):
    pairs = [simulate_culture(48, seed, fill=0.4) for seed in range(2)]
    config = build_short_paper_config(write_labelled_dataset(tmp_path / "data", pairs))
    model = train(config, tmp_path / "run")
    assert len(model.networks) == 10
    assert list(model.provenance["validation"]) == [
        *(f"{kind}{number}" for kind in ("stage", "clump") for number in (1, 2, 3)),
        "isolated",
    ]
    assert load_model(tmp_path / "run").hash == model.hash
    assert segment(simulate_culture(48, 5)[0], model).labels.shape == (48, 48)
    assert (tmp_path / "run/curves.png").stat().st_size > 1000


def test_build_pool_takes_context_only_from_stages_not_trained_on_the_image(monkeypatch):
    """Record the images that each network is trained on, and those that it computes context for."""
    model_config = TINY_CONFIG["model"] | {"stages": 3, "clump_stages": 3}
    config = TrainConfig(**TINY_CONFIG | {"model": model_config, "augment": "none"})
    samples = load_assigned_samples(config)
    training_images = {}  # by network
    context_clumps = {}  # by network
    context_uses = []  # (network, image)
    image_names = []
    create_scene = _ImageBuilder._create_scene
    compute_inputs = _ImageBuilder._compute_inputs

    def record_scene(self, sample, *arguments):
        image_names.append(sample.name)
        training_images[self.spec.name].add(sample.name)
        return create_scene(self, sample, *arguments)

    def record_inputs(self, image, statistics, sequence):
        if sequence:
            networks = [name for stage in sequence.stages for name in stage]
            context_uses.extend((name, image_names[-1]) for name in networks)
            context_clumps.setdefault(self.spec.name, set()).add(sequence.clumps)
        return compute_inputs(self, image, statistics, None)

    monkeypatch.setattr(_ImageBuilder, "_create_scene", record_scene)
    monkeypatch.setattr(_ImageBuilder, "_compute_inputs", record_inputs)
    for spec in (spec for phase in plan_phases(config) for spec in phase.specs):
        training_images[spec.name] = set(training_images.get(spec.parent, ()))
        build_pool(np.random.default_rng(0), samples, spec, config, Model(config.model, {}))
    stage_names = {name for name in get_network_names(config.model) if "stage" in name}
    assert {name for name, _ in context_uses} == stage_names
    assert not [(name, image) for name, image in context_uses if image in training_images[name]]
    chain = NetworkSequence.from_config(config.model).clumps
    assert [context_clumps[name] for name in chain] == [{chain[:index]} for index in range(3)]


@pytest.mark.slow
def test_train_resumed_equals_uninterrupted(tmp_path):
    config = TrainConfig(**TINY_CONFIG)

    def interrupt_stage2(phase, step, step_count):
        if (phase, step) == ("stage2", 4):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(config, tmp_path / "resumed", interrupt_stage2)
    steps = []
    resumed = train(config, tmp_path / "resumed", lambda *report: steps.append(report[:2]))
    assert steps == [("stage2", 4), ("stage2", 5), ("stage2", 6)]
    expected = train(config, tmp_path / "uninterrupted")
    np.testing.assert_array_equal(flatten_weights(resumed), flatten_weights(expected))
    with pytest.raises(RancaError, match=r"config.seed \(was 0, now 1\)"):
        train(config.model_copy(update={"seed": 1}), tmp_path / "resumed")


def test_iter_step_batches_with_workers_equals_single_process():
    config = TrainConfig(**TINY_CONFIG | {"round_steps": 2})
    phase = plan_phases(config)[0]
    samples = load_assigned_samples(config)
    schedule = phase.schedule.model_copy(update={"steps": 13, "pools": 4})

    def load_batches(start_step, worker_count):
        loader = BatchLoader(config, phase.specs, schedule, samples, Model(config.model, {}))
        return list(map(concatenate_leaves, iter_step_batches(loader, start_step, worker_count)))

    expected = load_batches(start_step=0, worker_count=0)
    assert len({batch.tobytes() for batch in expected}) == 13
    np.testing.assert_array_equal(load_batches(start_step=3, worker_count=2), expected[3:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "device_count"),
    [
        pytest.param(TINY_CONFIG["model"]["backbone"], 2, id="one_device_per_stream"),
        pytest.param(
            {"kind": "deepcell", "receptive_field": 31, "filters": 4, "hidden": 8},
            4,
            id="sharded_batches",
        ),
    ],
)
def test_train_on_several_devices_equals_one_device(backbone, device_count, tmp_path):
    model_config = TINY_CONFIG["model"] | {"backbone": backbone, "stages": 1}
    values = TINY_CONFIG | {"model": model_config, "optimiser": "sgd"}
    config_path = write_text(tmp_path / "config.yaml", json.dumps(values))
    arguments = ["--config", config_path, "--out", tmp_path / "several"]
    environment = {"JAX_NUM_CPU_DEVICES": str(device_count), "PJRT_NPROC": str(device_count)}
    subprocess.run(
        [sys.executable, "-m", "train.cascade", *arguments],
        check=True,
        env=os.environ | environment,
    )
    actual = load_model(tmp_path / "several")
    expected = train(config_path, tmp_path / "one")
    assert [len(model.provenance["devices"]) for model in (actual, expected)] == [device_count, 1]
    np.testing.assert_allclose(flatten_weights(actual), flatten_weights(expected), atol=2e-5)


@given(st.integers(0, 15))
def test_orient_patch_commutes_with_computing_targets(orientation):
    def compute_targets(labels):
        return compute_dense_targets(
            labels,
            (labels > 0).astype("f4"),
            ClassMasks.from_labels(labels, 1),
            LabelGeometry.from_labels(labels),
        )

    labels = simulate((6, 32, 32), seed=4)[1]
    expected = compute_targets(orient_patch(labels, orientation))
    actual = orient_patch(compute_targets(labels), orientation)
    weight_channels = [CLASS_WEIGHT, VECTOR_WEIGHT]  # These depend on a subsample of the pixels.
    np.testing.assert_allclose(
        np.delete(actual, weight_channels, 1), np.delete(expected, weight_channels, 1), atol=1e-5
    )


def test_patch_sampler_balances_classes_for_deepcell(tmp_path):
    pairs = [simulate_culture(96, seed) for seed in range(2)]
    config = build_short_paper_config(write_labelled_dataset(tmp_path, pairs))
    samples = load_assigned_samples(config)
    spec = plan_phases(config)[0].specs[0]
    pool = build_pool(np.random.default_rng(0), samples, spec, config, Model(config.model, {}))
    sampler = PatchSampler(pool[False], DeepCellConfig(), patch_px=0, seed=1, is_3d=False)
    [batch] = iter_patch_batches(sampler, patch_count=90, batch_size=90, steps=slice(0, 1))
    assert batch["planes"].shape == (90, 1, 71, 71)
    assert np.bincount(batch["targets"][:, 0, :2].sum((1, 2, 3)).astype(int)).tolist() == [30] * 3


def test_load_samples_reads_bbbc038_layout_and_skips_bright_field(tmp_path):
    image, labels = simulate_culture(64, 1)
    grey = (image * (255 / image.max())).astype("u1")
    for name, pixels in (("ab12", grey), ("cd34", 255 - grey)):
        for subdirectory in ("images", "masks"):
            (tmp_path / name / subdirectory).mkdir(parents=True)
        rgba = np.dstack([pixels] * 3 + [np.full_like(grey, 255)])
        iio.imwrite(tmp_path / name / f"images/{name}.png", rgba)
        for label_id in range(1, labels.max() + 1):
            mask = (labels == label_id).astype("u1") * 255
            iio.imwrite(tmp_path / name / f"masks/{label_id}.png", mask)
    [sample] = load_samples([DataSource(folder=str(tmp_path))], 0)
    assert (sample.image[0] == grey).all()
    assert (sample.labels[0] == labels).all()


@pytest.mark.parametrize("path", sorted(CONFIG_DIRECTORY.iterdir()), ids=lambda path: path.name)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_read_config_accepts_windows_encodings(path, encoding, tmp_path):
    text = "# 0.75 µm, café\n" + path.read_text()
    (tmp_path / "config.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_config(tmp_path / "config.yaml") == read_config(path)


def test_default_config_matches_shipped_model_provenance():
    model = load_model()
    expected = TrainConfig(model=model.config, **model.provenance["training"])
    assert read_config("default.yaml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: [{simulated: planes, count: 2}]\nmodel: {stagse: 2}", "model.stagse: unknown key"),
        ("data: [{folder: /no/such/directory}]", "/no/such/directory"),
        ("data: [", "cannot read config"),
        ("data: !!python/object/apply:os.getcwd []", "cannot read config"),
    ],
)
def test_train_command_reports_invalid_config_in_one_line(text, message, tmp_path, run_cli):
    config_path = write_text(tmp_path / "config.yaml", text)
    exit_code, _, stderr = run_cli("train", "--config", config_path, "--out", tmp_path / "run")
    assert exit_code
    assert message in stderr
    assert stderr.count("\n") == 1


@pytest.mark.slow
def test_deepcell_specialists_retain_dice_of_their_parent(tmp_path):
    """Specialists train briefly, so one that lost its parent's weights would have a low Dice."""
    values = read_config("narrow.yaml").model_dump()
    values["model"] |= {"stages": 1, "clump_stages": 1}
    values["model"]["backbone"] |= {"filters": 4, "hidden": 16}
    values["model"]["refinement"]["tile_px"] = 96
    for name, step_count in (("first_stage", 150), ("clumps", 15), ("isolated", 15)):
        values["schedules"][name] |= {"steps": step_count, "batch": 24}
    values["schedules"]["first_stage"]["learning_rate"] = 0.02
    for name, seeds in (("data", range(4)), ("validation", (4, 5))):
        pairs = [simulate_culture(96, seed, fill=0.35, spacing=0.9) for seed in seeds]
        values[name] = [{"folder": str(write_labelled_dataset(tmp_path / name, pairs))}]
    scores_by_phase = train(TrainConfig(**values), tmp_path / "run").provenance["validation"]
    dice = {phase: scores["dice"] for phase, scores in scores_by_phase.items()}
    assert list(dice) == ["stage1", "clump1", "isolated"]
    assert min(dice.values()) > max(dice["stage1"] - 0.01, 0.85), dice
