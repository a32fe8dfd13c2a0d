"""Convert a model of format version 1 (release 0.1.0) to networks with the same predictions."""

from typing import Any

import numpy as np

# The layout of format version 2.
_CONTEXT_CHANNEL_COUNT = 7
_OUTPUT_COUNT = 8
_VECTOR_Z_OUTPUT = 3
_SIZE_OUTPUT = 6
_PIXELS_PER_CELL = 4  # the stem and the head work on cells of 2 x 2 pixels

# Version 1 merged centres transitively. These values reproduce its counts in crowded tissue.
_MERGE_DISTANCE_FACTOR = 1.25
_MERGE_RATIO = 0.55


def migrate_model_config(description: dict[str, Any]) -> dict[str, Any]:
    """Return the config in `description`, the content of model.json, in the current format."""
    config = description.get("config", {})
    if description["format_version"] != 1:
        return config
    decoding = config["decoding"] | {
        "merge_px": _MERGE_DISTANCE_FACTOR * config["decoding"]["merge_px"],
        "merge_ratio": _MERGE_RATIO,
    }
    # The first stage predicts no sizes, so the size estimate cannot be checked against them.
    sizing = config["sizing"] and config["sizing"] | {"checked": False}
    return config | {"sizing": sizing, "decoding": decoding}


def migrate_model_weights(description: dict[str, Any], networks: dict[str, Any]) -> dict[str, Any]:
    """Return a model's weights in the current layout.

    Args:
        description: the content of model.json, as stored.
        networks: the nested content of weights.npz, by network name.
    """
    if description["format_version"] != 1:
        return networks
    config = description["config"]
    migrated = dict(networks)
    for name, weights in networks.items():
        is_size_network = name == "sizer"
        backbone = config["sizing"]["network"] if is_size_network else config["backbone"]
        if backbone["kind"] == "unet":
            params = _migrate_unet(weights["params"], backbone["neighbours"], is_size_network)
            migrated[name] = {"params": params}
    return migrated


def _pad_axis(array: np.ndarray, axis: int, length: int) -> np.ndarray:
    """Append zeros along `axis` until it has this length."""
    return np.pad(
        array, [(0, (length - size) * (index == axis)) for index, size in enumerate(array.shape)]
    )


def _migrate_unet(
    stored: dict[str, Any], neighbour_count: int, is_size_network: bool
) -> dict[str, Any]:
    """Fuse the stem's convolution for each input, and add zero outputs for size and uncertainty."""
    params = {name: layer for name, layer in stored.items() if name != "neighbours"}
    centre_kernel, params["lifted"] = np.split(stored["image"]["kernel"][:, :, None], 2, axis=3)
    params["image"] = centre_kernel
    params["bias"] = stored["image"]["bias"]
    if neighbour_count:  # version 1 averaged the neighbouring planes over each cell
        kernel = stored["neighbours"]["kernel"][:, :, :, None].repeat(_PIXELS_PER_CELL, axis=3)
        below, above = np.split(kernel / _PIXELS_PER_CELL, 2, axis=2)
        params["image"] = np.concatenate([below, centre_kernel, above], axis=2)
    if "context" in stored:
        kernel = _pad_axis(stored["context"]["kernel"], 2, _CONTEXT_CHANNEL_COUNT)
        params["context"] = kernel[:, :, None]
        params["own_share"] = _pad_axis(stored["own_share"], 0, _OUTPUT_COUNT)
    head = stored["head"].reshape(len(stored["head"]), -1, _PIXELS_PER_CELL)
    head = _pad_axis(head, 1, _OUTPUT_COUNT)
    if is_size_network:  # version 1 predicted the size in the vector's z output
        head[:, _SIZE_OUTPUT] = head[:, _VECTOR_Z_OUTPUT]
    return params | {"head": head.reshape(len(head), 1, -1)}
