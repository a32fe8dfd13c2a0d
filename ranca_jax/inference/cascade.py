"""Inference on one slab: the cascade, clump detection, and the specialists."""

import jax
import numpy as np

from ranca_jax.config import Routing
from ranca_jax.inference.clumps import find_clump_region
from ranca_jax.inference.forward import Slab, get_batch_sizes, predict_slab, transfer_counts
from ranca_jax.inference.intensity import IntensityStatistics
from ranca_jax.inference.normalize import NormalizationParameters, normalize_intensity
from ranca_jax.inference.padding import PaddedInput, get_margin_plane_count
from ranca_jax.inference.refinement import RefinementTiling, refine_tiles
from ranca_jax.inference.routing import TileStatistics, ValidRegion, assign_tiles
from ranca_jax.model import Model, NetworkSequence


def run_first_pass(
    model: Model, sequence: NetworkSequence, padded: PaddedInput, statistics: IntensityStatistics
) -> Slab:
    """Upload and normalize a slab, and dispatch the first stage on all of it.

    Args:
        model: The trained model.
        sequence: The networks to run. With routing, only the first stream runs here.
        padded: The slab's working voxels.
        statistics: The whole image's intensity statistics.

    Returns:
        The slab on the device. Its maps are computed asynchronously.
    """
    config = model.config
    extent = np.array(padded.extent, np.int32)
    transfer_counts["up"] += 1
    parameters = NormalizationParameters.from_statistics(statistics, config)
    planes = normalize_intensity(
        config.normalisation, padded.voxels, padded.valid_planes, parameters
    )
    uses_routing = bool(config.refinement.routing)
    margin = get_margin_plane_count(config) * (len(planes) > 1)
    streams = tuple(map(model.get_weights, sequence.stages[0][: 1 if uses_routing else None]))
    maps = predict_slab(
        config.backbone,
        uses_routing,
        margin,
        get_batch_sizes().passes_per_batch,
        streams,
        planes,
        extent,
        padded.active_passes,
    )
    return Slab(planes, margin, extent, maps)


def _refine_by_predicted_uncertainty(
    model: Model, sequence: NetworkSequence, slab: Slab, valid_region: ValidRegion, routing: Routing
) -> tuple[Slab, np.ndarray]:
    """Route each tile to the cascade, to one kind of specialist, or to no further network."""
    config = model.config
    maps = slab.fetch_maps()
    clump_mask = find_clump_region(maps, config.clumps)
    statistics = TileStatistics.from_maps(config, maps, clump_mask, valid_region)
    tiling = RefinementTiling.from_config(config.refinement)
    assignment = assign_tiles(config.refinement, routing, statistics, slab, bool(sequence.clumps))
    origins = assignment.cascade_origins
    if other_streams := sequence.stages[0][1:]:
        slab = refine_tiles(model, other_streams, slab, tiling, origins, average_with_previous=True)
    for names in sequence.stages[1:]:
        slab = refine_tiles(model, names, slab, tiling, origins)
    for tiles in assignment.specialists:
        for name in sequence.clumps if tiles.in_clumps else sequence.isolated:
            slab = refine_tiles(model, [name], slab, tiles.tiling, tiles.origins)
    return slab, clump_mask


def _upload_clump_mask(clump_mask: np.ndarray, step_px: int, slab: Slab) -> jax.Array:
    """Return `clump_mask` on the device, at full resolution and with axes (pass, plane, y, x)."""
    transfer_counts["up"] += 1
    upsampled = clump_mask.repeat(step_px, 1).repeat(step_px, 2)
    return jax.device_put(upsampled.reshape(slab.maps[:, :, 0].shape))


def _refine_by_disagreement(
    model: Model, sequence: NetworkSequence, slab: Slab, valid_region: ValidRegion
) -> tuple[Slab, np.ndarray]:
    """Run the later stages, then the specialists, on the tiles where the streams disagree.

    The specialists' regions partition the slab, so writing each specialist's prediction into its
    region equals the paper's sum of their outputs.
    """
    config = model.config
    maps = slab.fetch_maps()
    tiling = RefinementTiling.from_config(config.refinement)
    threshold_px = config.refinement.min_doubt
    empty_mask = np.zeros(maps[:, 0].shape, bool)
    statistics = TileStatistics.from_maps(config, maps, empty_mask, valid_region)
    origins = statistics.get_origins(statistics.uncertainty_px >= threshold_px)
    for names in sequence.stages[1:]:
        slab = refine_tiles(model, names, slab, tiling, origins)
    maps = slab.fetch_maps()
    clump_mask = find_clump_region(maps, config.clumps)
    statistics = TileStatistics.from_maps(config, maps, clump_mask, valid_region)
    device_mask = _upload_clump_mask(clump_mask, config.clumps.step_px, slab)
    for names, in_clumps in ((sequence.isolated, False), (sequence.clumps, True)):
        uncertainty_px, area_px = statistics.get_region_sums(in_clumps)
        origins = statistics.get_origins((uncertainty_px >= threshold_px) & (area_px > 0))
        for name in names:
            slab = refine_tiles(model, [name], slab, tiling, origins, device_mask == in_clumps)
    return slab, clump_mask


def run_later_passes(
    model: Model, sequence: NetworkSequence, slab: Slab, valid_region: ValidRegion
) -> tuple[Slab, np.ndarray | None]:
    """Dispatch the networks after the first pass on the uncertain tiles of a slab.

    Args:
        model: The trained model.
        sequence: The networks to run.
        slab: The result of `run_first_pass`.
        valid_region: The slab's rows and columns whose predictions will be used.

    Returns:
        The refined slab, and the mask from `find_clump_region`. The mask is None if `sequence`
        has only the first network.
    """
    if sequence == NetworkSequence.from_config(model.config, fast=True):
        return slab, None
    if routing := model.config.refinement.routing:
        return _refine_by_predicted_uncertainty(model, sequence, slab, valid_region, routing)
    return _refine_by_disagreement(model, sequence, slab, valid_region)
