"""Pools of training images: augmented and normalized scenes, with cross-trained context."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import NamedTuple

import numpy as np

from ranca_jax.config import DeepCellConfig
from ranca_jax.geometry import ceil_div, round_up
from ranca_jax.inference.cascade import run_first_pass, run_later_passes
from ranca_jax.inference.clumps import find_clump_region
from ranca_jax.inference.intensity import IntensityStatistics, measure_intensity_statistics
from ranca_jax.inference.normalize import NormalizationParameters, normalize_intensity
from ranca_jax.inference.padding import get_margin_plane_count, pad_to_compiled_shape
from ranca_jax.inference.resample import Grid
from ranca_jax.model import STREAMS, Model, NetworkSequence, get_backbone_config, takes_context
from ranca_jax.networks.outputs import UNCERTAINTY
from ranca_jax.networks.quantized_maps import PROBABILITY_SCALE
from ranca_jax.simulate.randomness import bernoulli, log_uniform
from ranca_jax.simulate.scene import Scene
from ranca_jax.training import augment, scenes
from ranca_jax.training.config import TrainConfig
from ranca_jax.training.patches import PrecomputedPatch, TrainingImage
from ranca_jax.training.phases import NetworkTrainingSpec
from ranca_jax.training.samples import Sample
from ranca_jax.training.size_targets import build_size_patch
from ranca_jax.training.targets import ClassMasks

# Dictionaries with bool keys are indexed by `is_3d`.
_SCENE_SHAPES = {False: (1, 192), True: (12, 128)}  # (plane count, side in pixels)
_PADDING_MULTIPLE_PX = 64
_DIAMETER_JITTER = {"full": 1.35, "scale": 1.1}  # the largest factor, by `config.augment`
# The diameters that a network must tolerate after a wrong size estimate. Below these ranges,
# packed nuclei look like chromatin.
_WRONG_SCALE_DIAMETER_RANGES_PX = {False: (7, 64), True: (5, 32)}
_DEPTH_RANGE_PLANES = (1.7, 7)
_WRONG_SCALE_DEPTH_RANGE_PLANES = (1.3, 12)
_AMBIGUOUS_CHROMATIN_PROBABILITY = 0.05
_MAX_ZOOM = 4.4
_BRIGHT_BACKGROUND_THRESHOLD = 0.5  # in normalized intensity
_UNCERTAINTY_THRESHOLD = PROBABILITY_SCALE // 5

ImagePool = dict[bool, list[TrainingImage | PrecomputedPatch]]  # by whether patches are 3D


@dataclass(frozen=True)
class _ImageBuilder:
    """Builds the training images of one network. `model` holds the networks trained so far.

    In all methods, a `sample` of None stands for a newly simulated image.
    """

    config: TrainConfig
    spec: NetworkTrainingSpec
    model: Model
    rng: np.random.Generator

    def _sample_diameter(self, sample: Sample | None, is_3d: bool) -> float:
        """Return a random nucleus diameter, in working pixels."""
        sizing = self.config.model.sizing
        rng = self.rng
        if sample is None:
            diameter_range_px = sizing.get_diameter_range_px(is_3d) if sizing else (12, 24)
            diameter_px = log_uniform(rng, *diameter_range_px)
        else:
            assumed_px = (sizing and sizing.diameter_px) or sample.typical_diameter_px
            grid = Grid.from_nucleus_size(sizing, assumed_px, 1 if is_3d else None)
            diameter_px = sample.typical_diameter_px * grid.zoom
        if self.config.augment == "full" and sizing and bernoulli(rng, self.config.stray_share):
            return log_uniform(rng, *_WRONG_SCALE_DIAMETER_RANGES_PX[is_3d])
        jitter = _DIAMETER_JITTER.get(self.config.augment, 1)
        return diameter_px * log_uniform(rng, 1 / jitter, jitter)

    def _create_scene(self, sample: Sample | None, diameter_px: float, is_3d: bool) -> Scene:
        """Simulate a scene, or crop and rescale one from `sample`, with nuclei of `diameter_px`."""
        rng = self.rng
        config = self.config
        is_wrong_scale = bernoulli(rng, config.stray_share)
        depth_range = _WRONG_SCALE_DEPTH_RANGE_PLANES if is_wrong_scale else _DEPTH_RANGE_PLANES
        depth_planes = log_uniform(rng, *depth_range)
        shape = _SCENE_SHAPES[is_3d]
        if sample is None:
            if is_3d and bernoulli(rng, 0.1):
                shape = (int(rng.integers(2, 7)), shape[1])
            is_ambiguous = bernoulli(rng, _AMBIGUOUS_CHROMATIN_PROBABILITY)
            return scenes.simulate_scene(
                rng, diameter_px, depth_planes if is_3d else None, shape, is_ambiguous
            )
        binning = Grid.from_nucleus_size(
            config.model.sizing,
            sample.typical_diameter_px,
            sample.nucleus_depth_planes if is_3d else None,
        ).binning
        zoom = min(diameter_px / sample.typical_diameter_px, _MAX_ZOOM)
        if config.augment == "none":
            return scenes.resample_scene(scenes.extract_scene(sample), zoom, zoom, binning)
        if config.augment == "scale":
            depth_planes = sample.nucleus_depth_planes / binning
        if 0.8 < zoom < 1.25 and bernoulli(rng, 0.4):
            zoom = 1  # Resampling changes the noise, so the networks must also see the original.
        scene = scenes.crop_random_scene(rng, sample, zoom, depth_planes, shape)
        if config.stain_gains:
            scenes.amplify_stain(scene, log_uniform(rng, *config.stain_gains))
        return scenes.normalize_contrast(scene, sample) if config.augment == "full" else scene

    def _measure_intensity(self, scene: Scene, sample: Sample | None) -> IntensityStatistics:
        if sample and self.config.augment == "scale":
            return sample.get_intensity_statistics(scene.diameter_px / sample.typical_diameter_px)
        statistics = measure_intensity_statistics(scene.image[::4])
        if self.config.augment == "full" and bernoulli(self.rng, 0.25):
            # Treat the scene as a dim region of a larger image.
            gain = log_uniform(self.rng, 1, 6 if bernoulli(self.rng, 0.7) else 50)
            return replace(statistics, contrast=statistics.contrast * gain)
        return statistics

    def _compute_inputs(
        self, image: np.ndarray, statistics: IntensityStatistics, sequence: NetworkSequence | None
    ) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """Return the normalized image, its context and its clump mask, as inference computes them.

        Without a `sequence` of earlier networks, the context is None and the mask is all true.
        """
        config = self.model.config
        plane_count, height, width = image.shape
        padded = pad_to_compiled_shape(
            config,
            statistics,
            image,
            slice(0, plane_count) if plane_count > 1 else None,
            (round_up(height, _PADDING_MULTIPLE_PX), round_up(width, _PADDING_MULTIPLE_PX)),
            ceil_div(round_up(plane_count, _SCENE_SHAPES[True][0]), config.backbone.planes),
        )
        margin = get_margin_plane_count(config) * (plane_count > 1)
        unpadded = np.s_[:plane_count, ..., :height, :width]
        if sequence is None:
            parameters = NormalizationParameters.from_statistics(statistics, config)
            normalized = normalize_intensity(
                config.normalisation, padded.voxels, padded.valid_planes, parameters
            )
            return np.asarray(normalized)[margin:][unpadded], None, np.ones(image.shape, bool)
        slab = run_first_pass(self.model, sequence, padded, statistics)
        valid_region = (slice(0, height), slice(0, width))
        slab, clump_mask = run_later_passes(self.model, sequence, slab, valid_region)
        maps = slab.fetch_maps()
        if clump_mask is None:
            clump_mask = find_clump_region(maps, config.clumps)
        clump_mask = clump_mask.repeat(config.clumps.step_px, 1).repeat(config.clumps.step_px, 2)
        return np.asarray(slab.planes)[margin:][unpadded], maps[unpadded], clump_mask[unpadded]

    def _find_centre_candidates(
        self,
        image: np.ndarray,
        labels: np.ndarray,
        class_masks: ClassMasks,
        region_mask: np.ndarray,
        context: np.ndarray | None,
    ) -> list[np.ndarray]:
        """Return the flat pixel indices of each stratum. All strata get equally many patches."""
        foreground = labels > 0
        if not isinstance(self.config.model.backbone, DeepCellConfig):
            bright_background = class_masks.far_background & (image > _BRIGHT_BACKGROUND_THRESHOLD)
            strata = [foreground, class_masks.contact, region_mask, bright_background]
            if context is None:
                strata.append(foreground)
            else:
                strata += [context[:, UNCERTAINTY] > _UNCERTAINTY_THRESHOLD] * 3
        elif self.spec.role == "clump":
            # A clump has almost no background; class balancing would raise it to a third.
            strata = [region_mask]
        else:
            strata = [~foreground, foreground & ~class_masks.interior, class_masks.interior]
        return [
            np.flatnonzero(stratum & region_mask & (labels >= 0)).astype(np.int32)
            for stratum in strata
        ]

    def build_image(self, sample: Sample | None, is_3d: bool) -> TrainingImage:
        spec = self.spec
        config = self.config
        scene = self._create_scene(sample, self._sample_diameter(sample, is_3d), is_3d)
        if sample and config.augment == "full":
            augment.add_random_crowding(self.rng, scene)
        if sample is None or config.augment == "full":
            augment.add_random_artefacts(self.rng, scene, is_real=sample is not None)
        statistics = self._measure_intensity(scene, sample)
        half = sample.half if sample else str(self.rng.choice(spec.halves))
        image, context, clump_mask = self._compute_inputs(
            scene.image, statistics, spec.get_context_sequence(half)
        )
        # With routing, a specialist predicts whole tiles. Without, it predicts only its region.
        is_masked = spec.role != "cascade" and not config.model.refinement.routing
        if spec.role == "isolated":
            region_mask = ~clump_mask
        else:
            region_mask = clump_mask if is_masked else np.ones(image.shape, bool)
        class_masks = ClassMasks.from_labels(scene.labels, config.edge_px)
        return TrainingImage(
            image,
            scene.labels,
            scene.coverage,
            class_masks,
            self._find_centre_candidates(image, scene.labels, class_masks, region_mask, context),
            context if takes_context(config.model, spec.name) else None,
            region_mask if is_masked else None,
        )


class _SampleGroup(NamedTuple):
    """The 2D images or the 3D images of one data source."""

    weight: float
    is_3d: bool
    samples: list[Sample]  # empty if every image is simulated anew


def _group_samples(
    samples: Sequence[Sample], config: TrainConfig, halves: Sequence[str] = STREAMS
) -> list[_SampleGroup]:
    """Group the samples in `halves` by data source and dimensionality."""
    groups = []
    for source_index, source in enumerate(config.data):
        source_samples = [
            sample
            for sample in samples
            if sample.source_index == source_index and sample.half in halves
        ]
        if source.is_unbounded:
            groups.append(_SampleGroup(source.share, source.simulated == "volumes", []))
        for is_3d in (False, True):
            if members := [sample for sample in source_samples if sample.is_3d == is_3d]:
                weight = source.share * len(members) / len(source_samples)
                groups.append(_SampleGroup(weight, is_3d, members))
    return groups


def _get_patch_kinds(
    samples: Sequence[Sample], spec: NetworkTrainingSpec, config: TrainConfig
) -> set[bool]:
    """Return the values of `is_3d` that the network's patches take.

    Two streams that train together need batches of the same shapes. If their halves differ in
    which kinds they have, both get only 2D patches.
    """
    if get_backbone_config(config.model, spec.name).input_plane_count == 1:
        return {False}
    halves_by_stream = [(half,) for half in STREAMS] if len(spec.halves) == 1 else [spec.halves]
    kinds = [
        {group.is_3d for group in _group_samples(samples, config, halves)}
        for halves in halves_by_stream
    ]
    return kinds[0] if kinds[0] == kinds[-1] else {False}


def split_batch_size(
    samples: Sequence[Sample], spec: NetworkTrainingSpec, config: TrainConfig, batch_size: int
) -> dict[bool, int]:
    """Return the numbers of 2D and 3D patches in a batch of `batch_size`, keyed by `is_3d`."""
    kinds = _get_patch_kinds(samples, spec, config)
    if len(kinds) == 1 or batch_size == 1:
        return {min(kinds): batch_size}
    groups = _group_samples(samples, config)
    total_weight = sum(group.weight for group in groups)
    fraction_3d = sum(group.weight for group in groups if group.is_3d) / total_weight
    count_3d = min(max(round(batch_size * fraction_3d), 1), batch_size - 1)
    return {False: batch_size - count_3d, True: count_3d}


def _iter_random_samples(
    rng: np.random.Generator, samples: Sequence[Sample]
) -> Iterator[Sample | None]:
    """Yield random samples forever, favouring those with more nuclei; None if there are none."""
    weights = np.sqrt([sample.label_count + 2 for sample in samples])
    while samples:
        indices = rng.choice(len(samples), 64, p=weights / weights.sum())
        yield from (samples[index] for index in indices)
    yield from repeat(None)


def _disable_tile_selection(model: Model) -> Model:
    """Return a model that computes context in every tile, and not only in uncertain tiles."""
    routing = model.config.refinement.routing
    thresholds = {"cascade_doubt": 0, "isolated_doubt": 0, "clump_doubt": 0}
    return model.with_settings(
        "refinement", min_doubt=0, routing=routing and routing.model_copy(update=thresholds)
    )


def build_pool(
    rng: np.random.Generator,
    samples: Sequence[Sample],
    spec: NetworkTrainingSpec,
    config: TrainConfig,
    model: Model,
) -> ImagePool:
    """Build about `config.pool_mpx` million pixels of training images for one network.

    Args:
        rng: The source of all randomness.
        samples: The stored images. Only those in `spec.halves` are used.
        spec: The network to train.
        config: The training config.
        model: The networks trained so far, which compute the context.

    Returns:
        The images to crop 2D patches from, under False, and 3D patches from, under True.
    """
    context_model = replace(model, config=config.model, precision="float32")
    builder = _ImageBuilder(config, spec, _disable_tile_selection(context_model), rng)
    build_image = partial(build_size_patch, rng) if spec.role == "size" else builder.build_image
    groups = _group_samples(samples, config, spec.halves)
    total_weight = sum(group.weight for group in groups)
    has_3d_patches = True in _get_patch_kinds(samples, spec, config)
    pool: ImagePool = {False: [], True: []}
    for weight, is_3d, members in groups:
        images = pool[is_3d and has_3d_patches]
        if members and config.augment == "none" and spec.role != "size":
            images += [build_image(sample, is_3d) for sample in members]
            continue
        random_samples = _iter_random_samples(rng, members)
        remaining_px = 1e6 * config.pool_mpx * weight / total_weight
        remaining_px *= config.model.backbone.planes if is_3d and has_3d_patches else 1
        while remaining_px > 0:
            images.append(build_image(next(random_samples), is_3d))
            remaining_px -= max(images[-1].image.size, _PADDING_MULTIPLE_PX**2)
    return pool
