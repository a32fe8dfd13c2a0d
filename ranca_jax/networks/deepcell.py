"""The paper's backbone: DeepCell's patch classifier, and its dense form with the same weights."""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from ranca_jax.config import DeepCellConfig
from ranca_jax.networks.layers import (
    BatchNorm,
    DeviceGroups,
    Extent,
    Features,
    compute_valid_mask,
    mask_padding,
)
from ranca_jax.networks.outputs import CLASS_OUTPUTS, NUCLEUS, OUTPUT_COUNT, Maps, Outputs

_MAX_FINAL_SIZE = 4  # convolutions are added until a patch's feature map is at most this wide


class DeepCell(nn.Module):
    """Classifies the centre pixel of one patch or, if `is_dense`, every pixel."""

    config: DeepCellConfig
    is_dense: bool = False
    is_training: bool = False
    device_groups: DeviceGroups = None

    @nn.compact
    def __call__(
        self, planes: Float[Array, "1 y x"], context: Maps | None, extent: Extent = None
    ) -> Outputs:
        if context is not None:
            planes = jnp.concatenate([planes, context[:, NUCLEUS]])
        x = mask_padding(rearrange(planes, "c y x -> y x c"), compute_valid_mask(planes, extent), 1)
        feature_size: int = self.config.receptive_field
        if self.is_dense:
            x = jnp.pad(x, [(feature_size // 2,) * 2, (feature_size // 2,) * 2, (0, 0)])
        dilation = 1
        layer_count = 0
        while feature_size > _MAX_FINAL_SIZE:
            kernel_size = 4 if feature_size % 2 else 3
            x = self._convolve(x, self.config.filters, kernel_size, dilation)
            feature_size -= kernel_size - 1
            layer_count += 1
            if layer_count % 2 == 0:
                x = self._max_pool(x, dilation)
                feature_size //= 2
                dilation = dilation * 2 if self.is_dense else 1
        x = self._convolve(x, self.config.hidden, feature_size, dilation)
        x = nn.relu(nn.Dense(self.config.hidden)(x))
        logits = rearrange(nn.Dense(CLASS_OUTPUTS.stop)(x), "y x c -> 1 c y x")
        # DeepCell predicts no vector, size or uncertainty, so those outputs are zero.
        return jnp.pad(logits, [(0, 0), (0, OUTPUT_COUNT - CLASS_OUTPUTS.stop), (0, 0), (0, 0)])

    def _convolve(self, x: Features, filter_count: int, size: int, dilation: int) -> Features:
        convolution = nn.Conv(
            filter_count, (size, size), padding="VALID", kernel_dilation=dilation, use_bias=False
        )
        return nn.relu(BatchNorm(self.is_training, self.device_groups)(convolution(x)))

    def _max_pool(self, x: Features, dilation: int) -> Features:
        if not self.is_dense:
            return nn.max_pool(x, (2, 2), (2, 2))
        x = jnp.maximum(x[:-dilation], x[dilation:])
        return jnp.maximum(x[:, :-dilation], x[:, dilation:])


@dataclass(frozen=True)
class DeepCellBackbone:
    """The `Backbone` implementation for `DeepCell`."""

    config: DeepCellConfig
    stride = 1

    @property
    def context_margin_px(self) -> int:
        return self.config.receptive_field // 2

    def get_patch_sizes(self, requested_px: int) -> tuple[int, int]:
        return self.config.receptive_field, 1

    def build_dense_module(self) -> nn.Module:
        return DeepCell(self.config, is_dense=True)

    def build_training_module(
        self, device_groups: DeviceGroups, is_finetuning: bool = False
    ) -> nn.Module:
        # Fine-tuning freezes batch normalization: the batch statistics of one region would
        # change the pretrained network's outputs before the first gradient step.
        return DeepCell(self.config, is_training=not is_finetuning, device_groups=device_groups)
