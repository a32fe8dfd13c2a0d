"""Initialization of a network from a smaller trained one, so that it starts with equal outputs."""

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ranca_jax.networks.backbone import Weights

_NEW_LAYER_GAIN = 0.03  # an added layer's output is near zero, but its gradient is not zero


def _split_stride_axis(layer_name: str, array: np.ndarray) -> np.ndarray:
    """Return a view with separate axes for the channels and a U-Net stride's 2 x 2 positions."""
    if layer_name.startswith("down") and array.ndim == 2:
        return array.reshape(4, -1, array.shape[-1])
    return array.reshape(*array.shape[:-1], 4, -1) if layer_name.startswith("up") else array


def _embed_parameter(key: tuple[str, ...], initial: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """Return a copy of `initial` that contains `trained`, if it fits.

    Weights from added inputs to trained outputs are zero. Added outputs keep their initial weights.
    """
    result = np.array(initial)
    target = _split_stride_axis(key[-2], result)
    source = _split_stride_axis(key[-2], np.asarray(trained))
    if np.less(target.shape, source.shape).any():
        return result
    box = [slice(length) for length in source.shape]
    if key[-1] == "image":  # input planes are added symmetrically, above and below
        offset = (target.shape[2] - source.shape[2]) // 2
        box[2] = slice(offset, offset + source.shape[2])
    target[..., box[-1]] = 0
    target[tuple(box)] = source
    return result


def transfer_weights(initial: Weights, trained: Weights) -> Weights:
    """Copy a trained network's weights into a network that may be larger.

    Args:
        initial: Random weights of the new network, which may be wider or deeper, or have more
            inputs.
        trained: The weights to copy.

    Returns:
        Weights with the shapes of `initial` and approximately the outputs of `trained`.
    """
    parameters = flatten_dict(initial)
    trained_parameters = flatten_dict(trained)
    shared_keys = parameters.keys() & trained_parameters.keys()
    for key, array in parameters.items():
        if key in shared_keys:
            parameters[key] = _embed_parameter(key, array, trained_parameters[key])
        elif shared_keys and key[-1] in ("kernel", "bias"):
            parameters[key] = _NEW_LAYER_GAIN * array
    return dict(unflatten_dict(parameters))
