"""The default backbone: a residual U-Net that works at half resolution and below."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from ranca_jax.config import UNetConfig
from ranca_jax.geometry import round_up
from ranca_jax.networks.layers import (
    PADDING_VALUE,
    DeviceGroups,
    Extent,
    Features,
    Linear,
    ValidMask,
    compute_valid_mask,
    convolve,
    mask_padding,
)
from ranca_jax.networks.mixed_precision import cpu_has_bfloat16
from ranca_jax.networks.outputs import (
    CHANNEL_COUNT,
    OUTPUT_COUNT,
    VECTOR_OUTPUTS,
    Maps,
    Outputs,
    maps_to_outputs,
)
from ranca_jax.networks.winograd import convolve_winograd, is_winograd_faster, transform_kernel


def _space_to_depth(planes: Float[Array, "plane y x"]) -> Features:
    return rearrange(planes, "p (y a) (x b) -> y x (p a b)", a=2, b=2)


def _average_pool(maps: Maps) -> Features:
    subsampled = [maps[..., y::2, x::2] for y in (0, 1) for x in (0, 1)]
    return rearrange(sum(subsampled[1:], subsampled[0]) / 4, "p c y x -> y x (p c)")


class UNet(nn.Module):
    """Predicts one patch: a 2D image, or `config.planes` planes between their neighbours.

    Strides are reshapes and matrix products, because strided convolutions train slowly on a CPU.
    """

    config: UNetConfig
    is_training: bool = False

    @nn.compact
    def __call__(
        self, planes: Float[Array, "plane y x"], context: Maps | None, extent: Extent = None
    ) -> Outputs:
        widths = self.config.widths
        levels = range(len(widths))
        valid_mask = compute_valid_mask(planes, extent)
        x = self._apply_stem(planes, context, valid_mask)
        x = self._apply_blocks(x, 0, "encode", valid_mask)
        skips = []
        for level in levels[1:]:
            skips.append(x)
            x = Linear(widths[level], 2, name=f"down{level}")(x)
            x = self._apply_blocks(x, level, "encode", valid_mask)
        for level in reversed(levels[:-1]):
            x = Linear(4 * widths[level], name=f"up{level}")(x)
            x = nn.relu(skips.pop() + rearrange(x, "y x (a b c) -> (y a) (x b) c", a=2, b=2))
            x = self._apply_blocks(x, level, "decode", valid_mask)
        outputs = self._apply_head(x, planes)
        if context is None:
            return outputs
        # The learned weight of this network's outputs in their average with the context.
        weight = self.param("own_share", nn.initializers.constant(0.5), (OUTPUT_COUNT,))
        weight = weight[None, :, None, None]
        return weight * outputs + (1 - weight) * maps_to_outputs(context)

    def _apply_stem(
        self, planes: Float[Array, "plane y x"], context: Maps | None, valid_mask: ValidMask
    ) -> Features:
        """Convolve the inputs. A 2D image uses one plane of each kernel, as if the rest were 0."""
        config = self.config
        is_2d = len(planes) == 1
        centre = slice(config.neighbours, config.neighbours + (1 if is_2d else config.planes))

        def get_kernel(
            name: str, plane_count: int, channel_count: int, gain: float, planes_if_2d: slice
        ) -> Array:
            initializer = nn.initializers.normal((gain / (9 * plane_count * channel_count)) ** 0.5)
            shape = (3, 3, plane_count, channel_count, config.widths[0])
            kernel = self.param(name, initializer, shape)
            kernel = kernel[:, :, planes_if_2d] if is_2d else kernel
            return rearrange(kernel, "a b p c k -> a b (p c) k")

        centre_planes = planes if is_2d else planes[centre]
        # Compressing the dynamic range amplifies dim nuclei that lie next to bright ones.
        compressed = centre_planes / (jnp.abs(centre_planes) + config.lift)
        inputs = [_space_to_depth(planes), _space_to_depth(compressed)]
        kernels = [
            get_kernel("image", config.input_plane_count, 4, 2, centre),
            get_kernel("lifted", config.planes, 4, 1, slice(1)),
        ]
        if context is not None:
            inputs.append(_average_pool(context))
            # Initialized to zero, so that a later stage starts as the one it was copied from.
            kernels.append(get_kernel("context", config.planes, CHANNEL_COUNT, 0, slice(1)))
        x = mask_padding(jnp.concatenate(inputs, -1), valid_mask, 2)
        kernel = jnp.concatenate(kernels, 2)
        uses_winograd = is_winograd_faster(kernel) and not self.is_training
        x = convolve_winograd(x, transform_kernel(kernel)) if uses_winograd else convolve(x, kernel)
        bias = self.param("bias", nn.initializers.zeros, (config.widths[0],))
        return nn.relu(x + bias[None, None])

    def _apply_blocks(
        self, x: Features, level: int, name_prefix: str, valid_mask: ValidMask
    ) -> Features:
        """Apply the residual blocks of one resolution level."""
        stride = 2 << level
        depth = self.config.depths[level]
        uses_mixed_precision = self.is_training and cpu_has_bfloat16()
        x = mask_padding(x, valid_mask, stride)
        for index in range(depth):
            name = f"{name_prefix}{level}_{index}"
            residual = Linear(x.shape[-1], 3, 1 / depth, uses_mixed_precision, name=name)(x)
            x = mask_padding(x + nn.relu(residual), valid_mask, stride)
        return x

    def _apply_head(self, x: Features, planes: Float[Array, "plane y x"]) -> Outputs:
        """Project the half-resolution features to full-resolution outputs."""
        shape = (self.config.widths[0], self.config.planes, 4 * OUTPUT_COUNT)
        kernel = self.param("head", nn.initializers.zeros, shape)[:, : len(planes)]
        # Without the barrier, XLA fuses the last sum into a transposition, unvectorized.
        projected = jnp.einsum("yxc,cpk->pkyx", jax.lax.optimization_barrier(x), kernel)
        outputs = rearrange(projected, "p (k a b) y x -> p k (y a) (x b)", a=2, b=2)
        # The vector's z is masked for 2D input. Learning it there would pin it to 0 in 3D too.
        is_3d = (
            jnp.any(jnp.abs(planes) > 2 * PADDING_VALUE, axis=(1, 2)).sum() > 1
            if len(planes) > 1
            else False
        )
        output_mask = is_3d | (jnp.arange(OUTPUT_COUNT) != VECTOR_OUTPUTS.start)
        return outputs * output_mask[None, :, None, None]


@dataclass(frozen=True)
class UNetBackbone:
    """The `Backbone` implementation for `UNet`."""

    config: UNetConfig
    context_margin_px = 0  # its receptive field is large, but the margin for a nucleus is enough

    @property
    def stride(self) -> int:
        return 2 ** len(self.config.widths)

    def get_patch_sizes(self, requested_px: int) -> tuple[int, int]:
        size_px = round_up(requested_px, self.stride)
        return size_px, size_px

    def build_dense_module(self) -> nn.Module:
        return UNet(self.config)

    def build_training_module(
        self, device_groups: DeviceGroups, is_finetuning: bool = False
    ) -> nn.Module:
        return UNet(self.config, is_training=True)
