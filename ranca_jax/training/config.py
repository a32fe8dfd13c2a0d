"""The configuration of a training run, read from YAML.

Field names are the YAML keys, and are stored in training.json. Lengths are in working pixels: the
pixels of the image after it has been rescaled for the networks.
"""

import os
from pathlib import Path
from typing import Literal, Self

import yaml
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ranca_jax.config import ModelConfig, Settings, UnitInterval, validate_settings
from ranca_jax.errors import wrap_read_errors
from ranca_jax.io.text import decode_text

# configs/ is inside the package when it is installed, and next to the package in a checkout.
_SHIPPED_CONFIG_DIRECTORIES = [Path(__file__).parents[level] / "configs" for level in (1, 2)]


class DataSource(Settings):
    """A source of labelled images: a directory or the simulator.

    Attributes:
        folder: A directory with images/ and labels/. `$VARIABLES` and `~` are expanded.
        simulated: "planes" for simulated 2D images, or "volumes" for 3D images. Exactly one of
            `folder` and `simulated` is set.
        count: The number of images. From `folder`, a seeded random subset is taken; the default
            is all images. With `simulated`, the default is to simulate every image anew.
        names: The images of `folder` to use, by file name without its suffix. With `count`, the
            first `count` of these are used.
        share: The sampling weight of this source, relative to the other sources of `data`.
    """

    folder: str | None = None
    simulated: Literal["planes", "volumes"] | None = None
    count: PositiveInt | None = None
    names: tuple[str, ...] | None = None
    share: PositiveFloat = 1

    @model_validator(mode="after")
    def _check_source_kind(self) -> Self:
        if (self.folder is None) == (self.simulated is None):
            raise ValueError(
                "set exactly one of folder and simulated; "
                f"got folder={self.folder!r} and simulated={self.simulated!r}"
            )
        return self

    @property
    def is_unbounded(self) -> bool:
        """Whether every image is simulated anew, so that none repeats."""
        return self.simulated is not None and self.count is None

    @property
    def path(self) -> Path:
        return Path(os.path.expandvars(self.folder or "")).expanduser()


class Schedule(Settings):
    """The training schedule of each network of one kind.

    Attributes:
        steps: The number of optimizer steps. With 0, the network keeps its initial weights.
        batch: The number of patches in one step, for each network.
        patch_px: The side of a square patch, in working pixels; a multiple of 8. A DeepCell
            backbone ignores it and uses its receptive field.
        learning_rate: The peak learning rate for Muon, or the initial one for SGD.
        pools: The number of independent image pools, which the steps use round-robin. On a GPU or
            TPU, up to this many worker processes prepare the batches.
    """

    steps: NonNegativeInt = 2000
    batch: PositiveInt = 8
    patch_px: int = Field(default=96, gt=0, multiple_of=8)
    learning_rate: PositiveFloat = 0.004
    pools: PositiveInt = 1


class Schedules(Settings):
    """One schedule for each kind of network.

    Attributes:
        sizer: For the size network, which estimates the nucleus diameter.
        first_stage: For both streams of the cascade's first stage.
        later_stages: For both streams of each later stage of the cascade.
        isolated: For the specialist on isolated nuclei.
        clumps: For each specialist of the clump chain.
    """

    sizer: Schedule = Schedule(batch=16, patch_px=64)
    first_stage: Schedule = Schedule()
    later_stages: Schedule = Schedule(batch=16, patch_px=64)
    isolated: Schedule = Schedule(batch=16, patch_px=64)
    clumps: Schedule = Schedule(batch=16, patch_px=64)


class TrainConfig(Settings):
    """All settings of a training run.

    Patches are cropped from a pool of augmented images, which is regenerated every round.

    Attributes:
        seed: The random seed of the initial weights, data selection, simulation and augmentation.
        model: The architecture and inference settings of the model to train.
        data: The sources of training images.
        validation: The sources of the images that are scored after each phase, except the size
            network's. A simulated source needs a `count`.
        schedules: The steps, batch size and learning rate of each kind of network.
        optimiser: "muon", whose learning rate warms up, holds, and falls linearly to 0 over the
            last 80% of the steps; or "sgd", as in the paper.
        momentum: The momentum coefficient of either optimizer, from 0 to below 1.
        decay: SGD's learning rate decay per step: the rate is divided by 1 + decay * step. Muon
            ignores it.
        augment: The augmentation of stored images. "full" varies scale, crowding, stain,
            background and artefacts; "scale" varies only the scale; "none" uses whole images.
            Rotations by 90 degrees and flips are always applied, and the images of a simulated
            source without `count` always get artefacts.
        stray_share: The probability, from 0 to 1, that an image is shown at a deliberately wrong
            scale, so that the networks tolerate a wrong estimate of nucleus size.
        stain_gains: The (minimum, maximum) of a random factor on the contrast of nuclei over their
            background in stored images, or null for none. It has no effect with `augment: none`.
        cross_training: Whether the context for an image comes from the stream that was not trained
            on that image. If false, it comes from the stream that was.
        warm_start: Whether each cascade stage starts from the weights of the previous stage. If
            false, it starts from random weights.
        edge_px: The width of the edge class inside each nucleus's outline, in working pixels.
        pool_mpx: The size of one pool, in millions of working pixels. The part of it that is
            sampled in 3D is multiplied by `model.backbone.planes`.
        round_steps: The number of steps that sample one pool before it is regenerated. With
            simulated data, the networks overfit a pool within 800 steps.
        patches: The number of distinct patches of one pool, which repeat in shuffled epochs. By
            default no patch repeats.
        checkpoint_steps: The number of steps between checkpoints. An interrupted run resumes from
            the latest one.
        stored_as: The dtype that trained kernels are rounded to. "float16" halves their size in
            weights.npz.
    """

    seed: NonNegativeInt = 0
    model: ModelConfig = ModelConfig()
    data: tuple[DataSource, ...] = Field(min_length=1)
    validation: tuple[DataSource, ...] = ()
    schedules: Schedules = Schedules()
    optimiser: Literal["muon", "sgd"] = "muon"
    momentum: float = Field(default=0.9, ge=0, lt=1)
    decay: float = Field(default=5e-5, ge=0)
    augment: Literal["full", "scale", "none"] = "full"
    stray_share: UnitInterval = 0.2
    stain_gains: tuple[PositiveFloat, PositiveFloat] | None = None
    cross_training: bool = True
    warm_start: bool = True
    edge_px: PositiveInt = 1
    pool_mpx: PositiveFloat = 6
    round_steps: PositiveInt = 100
    patches: PositiveInt | None = None
    checkpoint_steps: PositiveInt = 800
    stored_as: Literal["float32", "float16"] = "float32"

    @model_validator(mode="after")
    def _check_validation_is_finite(self) -> Self:
        if any(source.is_unbounded for source in self.validation):
            raise ValueError("a simulated source in validation has no count: add one, such as 6")
        return self


def read_config(path: str | Path) -> TrainConfig:
    """Read and validate a training config.

    Args:
        path: A YAML file, or the file name of a shipped config, such as "quick.yaml".

    Returns:
        The config, with defaults for the keys that the file omits.
    """
    path = Path(path)
    if not path.exists() and path.name == str(path):
        shipped_paths = [directory / path for directory in _SHIPPED_CONFIG_DIRECTORIES]
        path = next(filter(Path.is_file, shipped_paths), path)
    with wrap_read_errors(f"config {path}"):
        values = yaml.safe_load(decode_text(path.read_bytes()))
    return validate_settings(TrainConfig, values, path)
