"""Randomly cropped, rotated and flipped patches with their targets, as a grain pipeline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ranca_jax.config import BackboneConfig
from ranca_jax.networks.backbone import get_backbone
from ranca_jax.networks.outputs import VECTOR
from ranca_jax.networks.quantized_maps import BACKGROUND_MAPS, dequantize_maps_on_host
from ranca_jax.training.targets import (
    CLASS_WEIGHT,
    METRIC,
    VECTOR_WEIGHT,
    ClassMasks,
    LabelGeometry,
    compute_class_targets,
    compute_dense_targets,
)

# One patch or a stack of them: "planes", "targets" and, if the network takes it, "context".
Patches = dict[str, np.ndarray]
Batch = list[Patches]  # one entry for 2D patches and one for 3D patches, since their shapes differ

# An image's sampling weight in a stratum is its pixel count there, capped at this fraction of it.
_MAX_STRATUM_FRACTION = 0.08
_DZ, _DY, _DX = range(VECTOR.start, VECTOR.stop)


@dataclass(frozen=True, eq=False)
class TrainingImage:
    """A normalized scene to crop patches from. Arrays are (z, y, x).

    Attributes:
        centre_candidates: For each stratum, the flat indices of pixels to centre a patch on.
        context: The quantized maps of the earlier networks, as (z, channel, y, x).
        region_mask: A specialist's region. Outside it, the context and the loss weights are 0.
    """

    image: np.ndarray
    labels: np.ndarray
    coverage: np.ndarray
    class_masks: ClassMasks
    centre_candidates: Sequence[np.ndarray]
    context: np.ndarray | None = None
    region_mask: np.ndarray | None = None

    @cached_property
    def geometry(self) -> LabelGeometry:
        return LabelGeometry.from_labels(self.labels)


class PrecomputedPatch(NamedTuple):
    """A patch whose targets are already computed, so that it only needs to be oriented."""

    image: np.ndarray
    targets: np.ndarray


def _crop_with_padding(
    array: np.ndarray, origin: Sequence[int], shape: Sequence[int], fill_value: int | np.ndarray = 0
) -> np.ndarray:
    """Crop a (z, y, x) box from the first and last two axes, with `fill_value` outside `array`."""
    result = np.full((shape[0], *array.shape[1:-2], *shape[1:]), fill_value, array.dtype)
    z, y, x = (
        slice(max(start, 0), max(start + length, 0))
        for start, length in zip(origin, shape, strict=True)
    )
    crop = array[z, ..., y, x]
    offsets = [max(-start, 0) for start in origin]
    z, y, x = (
        slice(offset, offset + length)
        for offset, length in zip(offsets, (len(crop), *crop.shape[-2:]), strict=True)
    )
    result[z, ..., y, x] = crop
    return result


def orient_patch(patch: np.ndarray, orientation: int) -> np.ndarray:
    """Flip and transpose a patch.

    Args:
        patch: A (z, y, x) image; or (z, channel, y, x) maps or targets, whose vector and metric
            channels are transformed too.
        orientation: From 0 to 15. Bits 0, 1 and 2 flip z, y and x; bit 3 then swaps y and x.

    Returns:
        The oriented copy.
    """
    signs = [-1 if orientation >> bit & 1 else 1 for bit in range(3)]
    is_transposed = orientation & 8
    patch = patch[:: signs[0], ..., :: signs[1], :: signs[2]]
    patch = (patch.swapaxes(-1, -2) if is_transposed else patch).copy()
    if patch.ndim == 3:
        return patch
    patch[:, VECTOR] *= np.array(signs, np.float32)[:, None, None]
    channel_pairs = [(_DY, _DX)]
    if patch.shape[1] >= METRIC.stop:
        _, yy, yx, xx = range(METRIC.start, METRIC.stop)
        patch[:, yx] *= signs[1] * signs[2]
        channel_pairs.append((yy, xx))
    for first, second in channel_pairs if is_transposed else ():
        patch[:, [first, second]] = patch[:, [second, first]]
    return patch


def _crop_dense_targets(
    source: TrainingImage, origin: list[int], shape: tuple[int, ...]
) -> np.ndarray:
    labels = _crop_with_padding(source.labels, origin, shape, fill_value=-1)
    coverage = _crop_with_padding(source.coverage, origin, shape)
    masks = ClassMasks(*(_crop_with_padding(mask, origin, shape) for mask in source.class_masks))
    geometry = source.geometry
    if source.context is None:
        # Without context, a network cannot tell a patch's border from the image's. Centres and
        # metrics therefore come from the part of each nucleus within the patch's rows and columns.
        visible_labels = _crop_with_padding(
            source.labels, [0, *origin[1:]], (len(source.labels), *shape[1:])
        )
        visible = LabelGeometry.from_labels(visible_labels, len(geometry.voxel_counts))
        geometry = geometry._replace(centres=visible.centres, metric=visible.metric)
        origin = [origin[0], 0, 0]
    geometry = geometry._replace(centres=geometry.centres - np.array(origin)[:, None])
    return compute_dense_targets(labels, coverage, masks, geometry)


@dataclass(frozen=True)
class PatchSampler:
    """Maps an index to a random patch of `pool`. For one `seed`, the mapping is deterministic."""

    pool: Sequence[TrainingImage | PrecomputedPatch]
    backbone: BackboneConfig
    patch_px: int
    seed: int
    is_3d: bool

    @cached_property
    def _images(self) -> list[TrainingImage]:
        return [entry for entry in self.pool if isinstance(entry, TrainingImage)]

    @cached_property
    def _strata(self) -> list[tuple[int, np.ndarray]]:
        """The index of each non-empty stratum, with the cumulative probabilities of the images."""
        counts = np.array([list(map(len, entry.centre_candidates)) for entry in self._images])
        sizes = np.array([[entry.image.size] for entry in self._images])
        strata = [
            (stratum_index, np.cumsum(weights) / weights.sum())
            for stratum_index, weights in enumerate(
                np.minimum(counts, _MAX_STRATUM_FRACTION * sizes).T
            )
            if weights.any()
        ]
        return strata or [(0, np.ones(1))]

    def _crop_patch(
        self, rng: np.random.Generator, source: TrainingImage, candidates: np.ndarray
    ) -> Patches:
        # Without candidates, any patch will do: its loss weights are 0.
        centre = np.unravel_index(
            candidates[rng.integers(len(candidates))] if len(candidates) else 0, source.image.shape
        )
        input_px, output_px = get_backbone(self.backbone).get_patch_sizes(self.patch_px)
        shape = (self.backbone.planes if self.is_3d else 1, input_px, input_px)
        if output_px == 1:
            origin = [int(centre[0]), *(int(index) - input_px // 2 for index in centre[1:])]
            output_box = list(map(int, centre)), (1, 1, 1)
            targets = compute_class_targets(
                _crop_with_padding(source.labels, *output_box),
                _crop_with_padding(source.coverage, *output_box),
                ClassMasks(*(_crop_with_padding(mask, *output_box) for mask in source.class_masks)),
            )
        else:
            offset = rng.integers(np.array(shape) // 4, np.array(shape) * 3 // 4 + 1)
            max_origin = np.subtract(source.image.shape, shape)
            origin = np.minimum(centre - offset, max_origin).clip(0).tolist()
            output_box = origin, shape
            targets = _crop_dense_targets(source, origin, shape)
        margin = self.backbone.neighbours * self.is_3d
        input_box = [origin[0] - margin, *origin[1:]], (shape[0] + 2 * margin, *shape[1:])
        patch = {"planes": _crop_with_padding(source.image, *input_box), "targets": targets}
        if source.context is not None:
            context = _crop_with_padding(source.context, origin, shape, BACKGROUND_MAPS)
            patch["context"] = dequantize_maps_on_host(context)
        if source.region_mask is not None:
            output_mask = _crop_with_padding(source.region_mask, *output_box)
            targets[:, [CLASS_WEIGHT, VECTOR_WEIGHT]] *= output_mask[:, None]
            patch["context"] *= _crop_with_padding(source.region_mask, origin, shape)[:, None]
        return patch

    def __call__(self, index: int) -> Patches:
        rng = np.random.default_rng([self.seed, index])
        if isinstance(entry := self.pool[index % len(self.pool)], PrecomputedPatch):
            box = (0, 0, 0), (1, self.patch_px, self.patch_px)
            patch = {
                "planes": _crop_with_padding(entry.image, *box),
                "targets": _crop_with_padding(entry.targets, *box),
            }
        else:
            stratum_index, cumulative_probabilities = self._strata[index % len(self._strata)]
            source = self._images[int(np.searchsorted(cumulative_probabilities, rng.random()))]
            patch = self._crop_patch(rng, source, source.centre_candidates[stratum_index])
        orientation = int(rng.integers(16)) & (15 if self.is_3d else 14)  # no z flip in 2D
        return {name: orient_patch(array, orientation) for name, array in patch.items()}


def iter_patch_batches(
    sampler: PatchSampler, patch_count: int, batch_size: int, steps: slice
) -> Iterator[Patches]:
    """Return the batches of `steps`, from shuffled epochs over `patch_count` distinct patches."""
    import grain

    indices = grain.MapDataset.range(patch_count).shuffle(sampler.seed).repeat()
    dataset = indices[steps.start * batch_size : steps.stop * batch_size].map(sampler)
    return iter(dataset.batch(batch_size).to_iter_dataset(grain.ReadOptions(0, 0)))
