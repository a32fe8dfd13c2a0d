"""The interface that both backbones implement, so that inference and training are shared."""

from functools import cache, partial
from typing import Any, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ranca_jax.config import BackboneConfig, DeepCellConfig
from ranca_jax.networks.deepcell import DeepCellBackbone
from ranca_jax.networks.layers import PATCH_AXIS, DeviceGroups, Extent, compute_valid_mask
from ranca_jax.networks.outputs import CHANNEL_COUNT, Maps, outputs_to_maps
from ranca_jax.networks.unet import UNetBackbone

Weights = dict[str, Any]


class Backbone(Protocol):
    """A network architecture. Its modules take one patch's planes, context and extent."""

    @property
    def config(self) -> BackboneConfig: ...

    @property
    def stride(self) -> int:
        """The input's height and width must be multiples of this number of pixels."""
        ...

    @property
    def context_margin_px(self) -> int:
        """The minimum margin around a tile for the predictions inside it to be valid."""
        ...

    def get_patch_sizes(self, requested_px: int) -> tuple[int, int]:
        """Return the width of a training patch and of its central output region, in pixels."""
        ...

    def build_dense_module(self) -> nn.Module:
        """Return the inference module, which has an output for every pixel."""
        ...

    def build_training_module(
        self, device_groups: DeviceGroups, is_finetuning: bool = False
    ) -> nn.Module:
        """Return the training module, which has the same weights as the dense module."""
        ...


@cache
def get_backbone(config: BackboneConfig) -> Backbone:
    """Return the `Backbone` implementation that `config` describes."""
    return DeepCellBackbone(config) if isinstance(config, DeepCellConfig) else UNetBackbone(config)


@partial(jax.jit, static_argnums=(0, 2))
def initialize_weights(config: BackboneConfig, key: Array, with_context: bool) -> Weights:
    """Return random weights. If `with_context`, the network also takes earlier maps as input."""
    backbone = get_backbone(config)
    plane_shape = (backbone.stride, backbone.stride)
    context = jnp.zeros((config.planes, CHANNEL_COUNT, *plane_shape)) if with_context else None
    planes = jnp.zeros((config.input_plane_count, *plane_shape))
    module = backbone.build_dense_module()
    return dict(module.init(key, planes, context, mutable=("params", "batch_stats")))


def predict_patch(
    config: BackboneConfig,
    weights: Weights,
    planes: Float[Array, "plane y x"],
    context: Maps | None = None,
    extent: Extent = None,
) -> Maps:
    """Run one network on one patch.

    Args:
        config: The network's architecture.
        weights: The network's weights.
        planes: Normalized input: one plane of a 2D image, or `config.input_plane_count` planes.
        context: An earlier network's maps, if this network takes them.
        extent: The number of rows and of columns that contain image data. None means all.

    Returns:
        The maps of the output planes. If `extent` is given, they are zero at padding pixels.
    """
    module = get_backbone(config).build_dense_module()
    outputs: Any = module.apply(weights, planes, context, extent)
    maps = outputs_to_maps(outputs)
    valid_mask = compute_valid_mask(planes, extent)
    return maps if valid_mask is None else jnp.where(valid_mask[None, None], maps, 0)


def vmap_patches(function: Any) -> Any:
    """Vectorize a function of one patch over a batch, whose axis is named `PATCH_AXIS`."""
    return jax.vmap(function, axis_name=PATCH_AXIS)
