"""The channel layout of a network's raw outputs, and of the maps that are computed from them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# The channels of the maps, which a later network may take as context.
FOREGROUND = 0  # probability of edge or nucleus
NUCLEUS = 1  # probability of a nucleus's interior
VECTOR = slice(2, 5)  # (z, y, x) offset to the nucleus's centre, in units of `VECTOR_UNIT`
SIZE = 5  # log2 of the nucleus's diameter divided by `SIZE_UNIT_PX`
UNCERTAINTY = 6  # probability that the prediction at this pixel is wrong
CHANNEL_COUNT = 7
VECTOR_UNIT = (2.0, 8.0, 8.0)  # planes or pixels for a vector component of 1
SIZE_UNIT_PX = 16.0

# The raw outputs: logits of background, edge and nucleus; vector; size; and the uncertainty logit.
CLASS_OUTPUTS = slice(0, 3)
VECTOR_OUTPUTS = slice(3, 6)
SIZE_OUTPUT = 6
OUTPUT_COUNT = 8

_MAX_LOGIT = 30
_SMOOTHING = 1e-3  # added to a probability before its logarithm is taken

Maps = Float[Array, f"*planes {CHANNEL_COUNT} y x"]
Outputs = Float[Array, f"*planes {OUTPUT_COUNT} y x"]


def outputs_to_maps(outputs: Outputs) -> Maps:
    """Convert the logits in `outputs` to probabilities. Vector and size are unchanged."""
    # Written per channel, this compiles to one fused loop on a CPU; softmax takes several passes.
    background, edge, nucleus, *geometry, uncertainty = jnp.unstack(outputs, axis=-3)
    edge_odds, nucleus_odds = (
        jnp.exp(jnp.clip(logit - background, -_MAX_LOGIT, _MAX_LOGIT)) for logit in (edge, nucleus)
    )
    total = 1 + edge_odds + nucleus_odds
    probabilities = [1 - 1 / total, nucleus_odds / total]
    return jnp.stack([*probabilities, *geometry, jax.nn.sigmoid(uncertainty)], axis=-3)


def compute_class_probabilities(
    maps: Float[Array, "*planes channel y x"],
) -> Float[Array, "*planes 3 y x"]:
    """Return the probabilities of background, edge and nucleus."""
    foreground = maps[..., FOREGROUND, :, :]
    nucleus = maps[..., NUCLEUS, :, :]
    return jnp.stack([1 - foreground, jnp.maximum(foreground - nucleus, 0), nucleus], axis=-3)


def maps_to_outputs(maps: Maps) -> Outputs:
    """Invert `outputs_to_maps`. Smoothing bounds the logits, so a later stage can override them."""
    geometry = maps[..., VECTOR.start : UNCERTAINTY, :, :]
    uncertainty = maps[..., UNCERTAINTY:, :, :]
    uncertainty_logit = jnp.log((uncertainty + _SMOOTHING) / (1 - uncertainty + _SMOOTHING))
    class_logits = jnp.log(compute_class_probabilities(maps) + _SMOOTHING)
    return jnp.concatenate([class_logits, geometry, uncertainty_logit], -3)
