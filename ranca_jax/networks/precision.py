"""Conversion of weights to the dtype and kernel form that are fastest on the current device."""

from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy._core._multiarray_umath import __cpu_features__

from ranca_jax.config import BackboneConfig, Precision
from ranca_jax.networks.backbone import Weights, get_backbone, vmap_patches
from ranca_jax.networks.layers import quantize_layer
from ranca_jax.networks.outputs import Maps
from ranca_jax.networks.winograd import is_winograd_faster, transform_kernel

# With fewer channels, int8 reduces accuracy. Below 32, XLA's int8 convolution is also far slower.
_MIN_INT8_CHANNEL_COUNT = 64


@cache
def get_fastest_precision() -> Precision:
    """Return the default precision. int8 is used only on CPUs where it was measured as faster."""
    if jax.default_backend() != "cpu":
        return "bfloat16"
    return "int8" if __cpu_features__.get("AVX512VNNI") else "float32"


@partial(jax.jit, static_argnums=0)
def measure_input_ranges(
    config: BackboneConfig,
    weights: Weights,
    planes: Float[Array, "patch plane y x"],
    context: Maps | None,
) -> Any:
    """Return, for each patch, the maximum input magnitude of each channel of each `Linear`."""
    module = get_backbone(config).build_dense_module()
    record_ranges = vmap_patches(lambda *patch: module.apply(weights, *patch, mutable="ranges")[1])
    return record_ranges(planes, context).get("ranges", {})


def convert_weights(weights: Weights, precision: Precision) -> Weights:
    """Return `weights` for inference in `precision`, without their `ranges` collection.

    Only layers with recorded ranges are converted, so the first and the last stay in float32.
    """
    layers = dict(weights["params"])
    for name, ranges in weights.get("ranges", {}).items():
        kernel = layers[name]["kernel"]
        if precision == "int8" and min(kernel.shape[-2:]) >= _MIN_INT8_CHANNEL_COUNT:
            layers[name] = quantize_layer(layers[name], np.asarray(ranges["input"]))
        elif precision == "bfloat16":
            layers[name] = layers[name] | {"kernel": kernel.astype(jnp.bfloat16)}
        elif is_winograd_faster(kernel):
            layers[name] = layers[name] | {"winograd_kernel": transform_kernel(np.asarray(kernel))}
    return {key: value for key, value in weights.items() if key != "ranges"} | {"params": layers}
