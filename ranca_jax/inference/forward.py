"""The first stage's forward passes over a slab, which is one tile's planes on the device.

A pass is one evaluation of a network, and predicts `config.planes` consecutive planes.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from ranca_jax.config import BackboneConfig
from ranca_jax.networks.backbone import Weights, predict_patch
from ranca_jax.networks.outputs import CHANNEL_COUNT, FOREGROUND, UNCERTAINTY, VECTOR, Maps
from ranca_jax.networks.quantized_maps import BACKGROUND_MAPS, QuantizedMaps, quantize_maps
from ranca_jax.trace_cache import jit_with_trace_cache

Planes = Float[Array, "z y x"]
DeviceMaps = UInt8[Array, "pass plane channel y x"]  # quantized

# Copies to the device ("up") and to the host ("down"), which the benchmarks report.
transfer_counts: Counter[str] = Counter()


class BatchSizes(NamedTuple):
    """How much work is sent to the device at once."""

    passes_per_slab: int
    passes_per_batch: int
    tiles_per_batch: tuple[int, int]  # a small and a large batch of refinement tiles


CPU_BATCH_SIZES = BatchSizes(4, 1, (2, 8))  # a CPU is fastest while a batch fits in its cache
ACCELERATOR_BATCH_SIZES = BatchSizes(12, 12, (16, 128))


@cache
def get_batch_sizes() -> BatchSizes:
    """Return the batch sizes for JAX's default backend."""
    return CPU_BATCH_SIZES if jax.default_backend() == "cpu" else ACCELERATOR_BATCH_SIZES


@dataclass(frozen=True)
class Slab:
    """One tile's normalized planes and their current maps, both on the device."""

    planes: Planes
    margin: int  # the input-only planes at each end of `planes`; 0 for a 2D image
    extent: Int[np.ndarray, "2"]  # the row and column counts of the image, without padding
    maps: DeviceMaps

    def fetch_maps(self) -> QuantizedMaps:
        """Wait until the maps are computed, and return them on the host."""
        transfer_counts["down"] += 1
        return np.asarray(self.maps).reshape(-1, *self.maps.shape[2:])


def get_input_planes(
    config: BackboneConfig, plane_count: int, margin: int, pass_index: Array
) -> tuple[Array, int]:
    """Return the first index and the count of a pass's input planes, in a slab of `plane_count`."""
    if plane_count == 1:
        return 0 * pass_index, 1
    return pass_index * config.planes + margin - config.neighbours, config.input_plane_count


def average_streams(stream_maps: list[Maps]) -> Maps:
    """Return the element-wise mean of several streams' maps."""
    return sum(stream_maps[1:], stream_maps[0]) / len(stream_maps)


def _compute_disagreement(first: Maps, second: Maps) -> Float[Array, "*planes y x"]:
    """Return a score from 0 to 1 per pixel. The subtracted tolerances ignore small edge shifts."""
    (first_foreground, *first_vector), (second_foreground, *second_vector) = (
        [maps[..., channel, :, :] for channel in (FOREGROUND, *range(VECTOR.start, VECTOR.stop))]
        for maps in (first, second)
    )
    distance = jnp.sqrt(sum((a - b) ** 2 for a, b in zip(first_vector, second_vector, strict=True)))
    foreground_score = 2 * jnp.abs(first_foreground - second_foreground) - 0.6
    vector_score = jnp.minimum(first_foreground, second_foreground) * (4 * distance - 0.8)
    return jnp.clip(jnp.maximum(foreground_score, vector_score), 0, 1)


@jit_with_trace_cache(static_argument_count=4)
def predict_slab(
    config: BackboneConfig,
    use_predicted_uncertainty: bool,
    margin: int,
    passes_per_batch: int,
    streams: tuple[Weights, ...],
    planes: Planes,
    extent: Int[Array, "2"],
    active_passes: Bool[Array, " pass"],
) -> DeviceMaps:
    """Run the first stage on a whole slab.

    Args:
        config: The streams' architecture.
        use_predicted_uncertainty: If False, the uncertainty is the streams' disagreement.
        margin: The number of input-only planes at each end of `planes`.
        passes_per_batch: The number of passes that are vectorized together.
        streams: The weights of the networks to average.
        planes: The normalized input.
        extent: The row and column counts of the image, without padding.
        active_passes: Which passes to run.

    Returns:
        The streams' mean maps for each active pass, and `BACKGROUND_MAPS` for the others.
    """
    chex.assert_rank(planes, 3)

    def predict_pass(index: Array) -> Array:
        inputs = jax.lax.dynamic_slice_in_dim(
            planes, *get_input_planes(config, len(planes), margin, index)
        )
        # One call per stream: vmap would give grouped convolutions, 4 times as slow on a CPU.
        stream_maps = [predict_patch(config, weights, inputs, None, extent) for weights in streams]
        maps = average_streams(stream_maps)
        if not use_predicted_uncertainty:
            disagreement = _compute_disagreement(stream_maps[0], stream_maps[-1])
            maps = maps.at[:, UNCERTAINTY].set(disagreement)
        return quantize_maps(maps)

    def predict_pass_if_active(index: Array) -> Array:
        shape = (min(config.planes, len(planes)), CHANNEL_COUNT, *planes.shape[1:])
        return jax.lax.cond(
            active_passes[index],
            predict_pass,
            lambda _: jnp.broadcast_to(BACKGROUND_MAPS, shape),
            index,
        )

    pass_count = len(active_passes)
    if passes_per_batch > 1:  # under vmap, `cond` would copy the weights for each pass
        maps = jax.lax.map(predict_pass, jnp.arange(pass_count), batch_size=passes_per_batch)
        return jnp.where(active_passes.reshape(-1, 1, 1, 1, 1), maps, BACKGROUND_MAPS[None, None])
    if pass_count == 1:
        return predict_pass_if_active(jnp.int32(0))[None]
    return jax.lax.map(predict_pass_if_active, jnp.arange(pass_count))
