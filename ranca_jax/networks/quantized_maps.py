"""Maps quantized to one byte per channel, as they are copied from the device and decoded."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt8

from ranca_jax.networks.outputs import CHANNEL_COUNT, SIZE_UNIT_PX, VECTOR_UNIT, Maps

QuantizedMaps = UInt8[np.ndarray, f"z {CHANNEL_COUNT} y x"]

PROBABILITY_SCALE = 255  # the byte for a probability of 1
_ZERO_POINT = 128  # the byte for a vector component of 0, and for a diameter of `SIZE_UNIT_PX`
_VECTOR_SCALE = 32  # applied to a component's square root, so that short vectors stay precise
_SIZE_SCALE = 32  # steps per doubling of the diameter

# Lookup tables, indexed by byte.
_SIGNED_VALUES = np.arange(256, dtype=np.float32) - _ZERO_POINT
_PROBABILITY_TABLE = np.arange(256) / PROBABILITY_SCALE
_VECTOR_TABLE = _SIGNED_VALUES * np.abs(_SIGNED_VALUES) / _VECTOR_SCALE**2
_SIZE_TABLE = _SIGNED_VALUES / _SIZE_SCALE
_CHANNEL_TABLES = np.stack(
    [*[_PROBABILITY_TABLE] * 2, *[_VECTOR_TABLE] * 3, _SIZE_TABLE, _PROBABILITY_TABLE]
).astype(np.float32)
OFFSET_TABLE = np.outer(np.array(VECTOR_UNIT, np.float32), _VECTOR_TABLE)  # voxels, by (z, y, x)
DIAMETER_TABLE = SIZE_UNIT_PX * 2**_SIZE_TABLE  # pixels

# The quantized form of all-zero maps.
BACKGROUND_MAPS = np.array([0, 0, *[_ZERO_POINT] * 4, 0], np.uint8)[:, None, None]


def quantize_maps(maps: Maps) -> UInt8[Array, f"*planes {CHANNEL_COUNT} y x"]:
    """Round each channel of `maps` to a byte. Values out of range are clipped."""
    foreground, nucleus, *vector, size, uncertainty = jnp.unstack(maps, axis=-3)
    channels = [
        PROBABILITY_SCALE * foreground,
        PROBABILITY_SCALE * nucleus,
        *(_ZERO_POINT + _VECTOR_SCALE * jnp.sign(v) * jnp.sqrt(jnp.abs(v)) for v in vector),
        _ZERO_POINT + _SIZE_SCALE * size,
        PROBABILITY_SCALE * uncertainty,
    ]
    rounded = [jnp.clip(channel + 0.5, 0, 255).astype(jnp.uint8) for channel in channels]
    return jnp.stack(rounded, axis=-3)


def dequantize_maps(maps: UInt8[Array, f"*planes {CHANNEL_COUNT} y x"]) -> Maps:
    """Invert `quantize_maps`, on the device."""
    foreground, nucleus, *roots, size, uncertainty = jnp.unstack(maps.astype(jnp.float32), axis=-3)
    channels = [
        foreground / PROBABILITY_SCALE,
        nucleus / PROBABILITY_SCALE,
        *((root - _ZERO_POINT) * jnp.abs(root - _ZERO_POINT) / _VECTOR_SCALE**2 for root in roots),
        (size - _ZERO_POINT) / _SIZE_SCALE,
        uncertainty / PROBABILITY_SCALE,
    ]
    return jnp.stack(channels, axis=-3)


def dequantize_maps_on_host(maps: QuantizedMaps) -> np.ndarray:
    """Invert `quantize_maps`, with NumPy."""
    channels = [table.take(maps[:, channel]) for channel, table in enumerate(_CHANNEL_TABLES)]
    return np.stack(channels, axis=1)
