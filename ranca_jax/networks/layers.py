"""The layers of both backbones. Each takes one patch; batching is done with `vmap`."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange, reduce
from jaxtyping import Array, Bool, Float, Int

from ranca_jax.networks.mixed_precision import MIN_CHANNEL_COUNT, convolve_mixed
from ranca_jax.networks.winograd import convolve_winograd

PATCH_AXIS = "patches"  # the name of vmap's batch axis
DEVICE_AXIS = "devices"  # the name of pmap's batch axis
INT8_MAX = 127
# The normalized value of a pixel without image data: negligible, but distinguishable from zero.
PADDING_VALUE = 1e-12
_BATCH_NORM_UPDATE_RATE = 0.1  # the weight of each batch in the running mean and variance

Features = Float[Array, "_y _x _channel"]
Extent = Int[Array, "2"] | None  # the row and column counts of the image, without padding
ValidMask = Bool[Array, "_rows _columns"] | None
DeviceGroups = tuple[tuple[int, ...], ...] | None  # the groups of devices that share a batch


def compute_valid_mask(planes: Float[Array, "plane y x"], extent: Extent) -> ValidMask:
    """Return the pixels inside `extent` that are not padding in every plane, or None without it."""
    if extent is None:
        return None
    rows, columns = (
        jnp.arange(length) < stop for length, stop in zip(planes.shape[1:], extent, strict=True)
    )
    magnitude = jnp.abs(planes).max(0)
    return rows[:, None] & columns[None] & ((magnitude == 0) | (magnitude > 2 * PADDING_VALUE))


def mask_padding(x: Features, valid_mask: ValidMask, stride: int) -> Features:
    """Zero the features outside `valid_mask`, so that the output does not depend on padding."""
    if valid_mask is None:
        return x
    return jnp.where(reduce(valid_mask, "(y a) (x b) -> y x 1", "any", a=stride, b=stride), x, 0)


def convolve(
    x: Float[Array, "y x inputs"], kernel: Array, output_dtype: Any = jnp.float32
) -> Float[Array, "_y _x outputs"]:
    """Return the zero-padded convolution of `x`, accumulated in `output_dtype`.

    A 2D `kernel` is a 1 x 1 convolution or, if it has four times as many input channels as `x`,
    a 2 x 2 convolution with stride 2.
    """
    x = x.astype(kernel.dtype)
    if kernel.ndim == 2 and len(kernel) == 4 * x.shape[-1]:
        # Without the barrier, XLA fuses the preceding operations into this copy, unvectorized.
        x = rearrange(jax.lax.optimization_barrier(x), "(y a) (x b) c -> y x (a b c)", a=2, b=2)
    if kernel.ndim == 2:
        return jnp.dot(x, kernel, preferred_element_type=output_dtype)
    axes = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x[None], kernel, (1, 1), "SAME", dimension_numbers=axes, preferred_element_type=output_dtype
    )[0]


class Linear(nn.Module):
    """A convolution with a bias, computed in the dtype of its kernel.

    If the `ranges` collection is mutable, it records each input channel's maximum magnitude.
    """

    features: int
    kernel_size: int = 1  # 1 mixes channels, 2 halves the resolution, and 3 convolves
    gain: float = 1.0
    uses_mixed_precision: bool = False  # if so, a wide convolution multiplies in bfloat16

    @nn.compact
    def __call__(self, x: Float[Array, "y x inputs"]) -> Float[Array, "_y _x outputs"]:
        initializer = nn.initializers.variance_scaling(self.gain, "fan_in", "normal")
        size = self.kernel_size
        shape = (3, 3, x.shape[-1]) if size == 3 else (size**2 * x.shape[-1],)
        kernel = self.param("kernel", initializer, (*shape, self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        if self.is_mutable_collection("ranges"):
            self.put_variable("ranges", "input", jnp.abs(x).max((0, 1)))
        if self.uses_mixed_precision and self.features >= MIN_CHANNEL_COUNT:
            return convolve_mixed(x, kernel) + bias
        if self.has_variable("params", "winograd_kernel"):
            return convolve_winograd(x, self.get_variable("params", "winograd_kernel")) + bias
        if kernel.dtype != jnp.int8:
            return convolve(x, kernel) + bias
        quantized = jnp.round(x * self.get_variable("params", "input_scale"))
        sums = convolve(jnp.clip(quantized, -INT8_MAX, INT8_MAX), kernel, jnp.int32)
        return sums * self.get_variable("params", "output_scale") + bias


class BatchNorm(nn.Module):
    """Batch normalization. Flax's cannot average over both vmap's axis and groups of pmap's."""

    is_training: bool
    device_groups: DeviceGroups = None

    @nn.compact
    def __call__(self, x: Float[Array, "y x channel"]) -> Float[Array, "y x channel"]:
        shape = (x.shape[-1],)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        running_variance = self.variable("batch_stats", "var", jnp.ones, shape)
        mean = running_mean.value
        variance = running_variance.value
        if self.is_training:
            moments = jax.lax.pmean(jnp.stack([x, x * x]).mean((1, 2)), PATCH_AXIS)
            if self.device_groups:
                moments = jax.lax.pmean(moments, DEVICE_AXIS, axis_index_groups=self.device_groups)
            mean = moments[0]
            variance = jnp.maximum(moments[1] - moments[0] ** 2, 0)
            running_mean.value += _BATCH_NORM_UPDATE_RATE * (mean - running_mean.value)
            running_variance.value += _BATCH_NORM_UPDATE_RATE * (variance - running_variance.value)
        gain = self.param("scale", nn.initializers.ones, shape) * jax.lax.rsqrt(variance + 1e-5)
        return (x - mean) * gain + self.param("bias", nn.initializers.zeros, shape)


def quantize_layer(layer: dict[str, np.ndarray], input_range: np.ndarray) -> dict[str, np.ndarray]:
    """Return a `Linear` layer's weights in int8, with a scale for each input and output channel.

    `input_range` is the maximum magnitude of each input channel.
    """
    # The lower bound avoids clipping a channel that was inactive when ranges were measured.
    input_step = np.maximum(input_range, 0.05 * input_range.max() + 1e-6) / INT8_MAX
    kernel = layer["kernel"] * np.resize(input_step, layer["kernel"].shape[-2])[:, None]
    kernel_step = np.abs(kernel).reshape(-1, kernel.shape[-1]).max(0) / INT8_MAX + 1e-20
    return {
        "kernel": np.round(kernel / kernel_step).astype(np.int8),
        "bias": layer["bias"],
        "input_scale": (1 / input_step).astype(np.float32),
        "output_scale": kernel_step.astype(np.float32),
    }
