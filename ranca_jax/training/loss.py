"""The training loss."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ranca_jax.networks.outputs import FOREGROUND, NUCLEUS, SIZE, VECTOR, VECTOR_UNIT
from ranca_jax.training.targets import CLASS_WEIGHT, METRIC, UNAMBIGUOUS, VECTOR_WEIGHT

_VECTOR_LOSS_WEIGHT = 2.0
_SIZE_LOSS_WEIGHT = 0.3
_UNCERTAINTY_LOSS_WEIGHT = 0.25
# A vector that misses its nucleus's centre by more than this fraction of the radius is an error.
_MAX_VECTOR_ERROR = 0.65


def _compute_charbonnier_loss(squared_error: Array) -> Array:
    """Return a smooth L1 loss: given two plausible targets, it favours one and not their mean."""
    return jnp.sqrt(squared_error + 0.002)


def compute_loss(
    outputs: Float[Array, "patch plane output y x"], targets: Float[Array, "patch plane target y x"]
) -> Float[Array, ""]:
    """Compute the weighted mean loss over all pixels.

    It is the sum of the class cross-entropy, the vector and size errors, and the cross-entropy of
    the uncertainty output against the network's actual errors.

    Args:
        outputs: The network's raw outputs, in the channel order of `networks.outputs`.
        targets: The targets and their weights, in the channel order of `training.targets`.

    Returns:
        The scalar loss.
    """
    background, edge, nucleus, *vector, size, uncertainty = jnp.unstack(outputs, axis=2)
    target = jnp.unstack(targets, axis=2)
    foreground = jnp.logaddexp(edge, nucleus)
    target_logit = (
        (1 - target[FOREGROUND]) * background
        + (target[FOREGROUND] - target[NUCLEUS]) * edge
        + target[NUCLEUS] * nucleus
    )
    class_loss = jnp.logaddexp(background, foreground) - target_logit

    dz, dy, dx = (
        (predicted - expected) * unit
        for predicted, expected, unit in zip(vector, target[VECTOR], VECTOR_UNIT, strict=True)
    )
    zz, yy, yx, xx = target[METRIC]
    vector_error = _compute_charbonnier_loss(
        zz * dz**2 + yy * dy**2 + 2 * yx * dy * dx + xx * dx**2
    )
    geometry_loss = _VECTOR_LOSS_WEIGHT * vector_error + _SIZE_LOSS_WEIGHT * (
        _compute_charbonnier_loss((size - target[SIZE]) ** 2)
    )

    is_error = (vector_error > _MAX_VECTOR_ERROR) | (
        (foreground > background) != (target[FOREGROUND] > 0.5)
    )
    uncertainty_loss = _UNCERTAINTY_LOSS_WEIGHT * optax.sigmoid_binary_cross_entropy(
        uncertainty, jax.lax.stop_gradient(target[UNAMBIGUOUS] * is_error)
    )
    return jnp.mean(
        (class_loss + uncertainty_loss) * target[CLASS_WEIGHT]
        + geometry_loss * target[VECTOR_WEIGHT]
    )
