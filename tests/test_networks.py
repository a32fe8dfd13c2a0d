from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from ranca_jax.config import DeepCellConfig, UNetConfig
from ranca_jax.networks.backbone import initialize_weights, predict_patch, vmap_patches
from ranca_jax.networks.deepcell import DeepCell
from ranca_jax.networks.layers import convolve
from ranca_jax.networks.mixed_precision import convolve_mixed
from ranca_jax.networks.outputs import CHANNEL_COUNT, compute_class_probabilities
from ranca_jax.networks.precision import convert_weights, measure_input_ranges
from ranca_jax.networks.quantized_maps import (
    dequantize_maps,
    dequantize_maps_on_host,
    quantize_maps,
)
from ranca_jax.networks.weight_transfer import transfer_weights
from ranca_jax.networks.winograd import convolve_winograd, transform_kernel

SMALL_UNET = UNetConfig(widths=(32, 32), depths=(1, 1), planes=2)


def get_weight_shapes(config, with_context=False):
    return jax.eval_shape(
        lambda key: initialize_weights(config, key, with_context), jax.random.key(0)
    )


def sample_weights(config, with_context=False):
    """Return random weights from NumPy, which avoids compiling the initializer."""
    rng = np.random.default_rng(0)

    def sample_array(leaf):
        if leaf.ndim == 1:
            return rng.uniform(0.2, 0.4, leaf.shape).astype("f4")
        return rng.normal(0, np.prod(leaf.shape[:-1]) ** -0.5, leaf.shape).astype("f4")

    return jax.tree.map(sample_array, get_weight_shapes(config, with_context))


@pytest.mark.parametrize("size", [31, 41, 51, 61, 71, 81])
def test_deepcell_dense_output_equals_patchwise_output(size):
    config = DeepCellConfig(receptive_field=size, filters=4, hidden=8)
    weights = sample_weights(config, with_context=True)
    inputs = np.random.default_rng(0).standard_normal((8, 5, 7), np.float32)
    maps = jax.jit(partial(predict_patch, config))(weights, inputs[:1], inputs[None, 1:])
    dense = compute_class_probabilities(maps)[0].reshape(3, -1).T
    padded = np.pad(inputs, [(0, 0), (size // 2,) * 2, (size // 2,) * 2])
    patches = sliding_window_view(padded, (8, size, size)).reshape(-1, 8, size, size)
    classify = jax.jit(vmap_patches(partial(DeepCell(config).apply, weights)))
    patchwise = jax.nn.softmax(classify(patches[:, :1], patches[:, None, 1:])[:, 0, :3, 0, 0])
    assert patchwise.std(0).max() > 1e-4
    np.testing.assert_allclose(dense, patchwise, atol=1e-5)


def test_deepcell_kernel_shapes_match_paper():
    layers = get_weight_shapes(DeepCellConfig())["params"].values()
    kernel_shapes = [layer["kernel"].shape for layer in layers if "kernel" in layer]
    assert [shape[0] for shape in kernel_shapes] == [4, 3, 4, 3, 3, 3, 4, 2, 200, 200]
    assert [shape[-1] for shape in kernel_shapes] == [64] * 7 + [200, 200, 3]


@pytest.mark.parametrize(("depths", "tolerance"), [((1, 1), 1e-5), ((1, 2), 0.05)])
def test_transfer_weights_preserves_output_of_smaller_network(depths, tolerance):
    larger_unet = UNetConfig(widths=(40, 48), depths=depths, planes=2, neighbours=3)
    trained = sample_weights(SMALL_UNET, with_context=True)
    initial = sample_weights(larger_unet, with_context=True)
    rng = np.random.default_rng(0)
    planes = rng.random((8, 16, 16), np.float32)
    context = rng.random((2, 7, 16, 16), np.float32)
    expected = jax.jit(partial(predict_patch, SMALL_UNET))(trained, planes[1:-1], context)
    predict = jax.jit(partial(predict_patch, larger_unet))
    transferred = transfer_weights(initial, trained)
    assert np.abs(predict(transferred, planes, context) - expected).max() < tolerance
    assert np.abs(predict(initial, planes, context) - expected).max() > 0.2


def test_unet_2d_output_equals_3d_output_with_zero_neighbour_planes():
    weights = sample_weights(SMALL_UNET)
    planes = np.zeros((6, 16, 16), np.float32)
    planes[2] = np.random.default_rng(0).random((16, 16))
    maps_2d = predict_patch(SMALL_UNET, weights, planes[2:3])
    maps_3d = predict_patch(SMALL_UNET, weights, planes)
    np.testing.assert_allclose(maps_2d[0], maps_3d[0], rtol=1e-4, atol=1e-4)


def test_predict_patch_ignores_pixels_outside_extent():
    weights = sample_weights(SMALL_UNET)
    padded = np.random.default_rng(0).random((1, 32, 48), np.float32)
    masked = predict_patch(SMALL_UNET, weights, padded, None, np.array([16, 24]))
    cropped = predict_patch(SMALL_UNET, weights, padded[:, :16, :24])
    np.testing.assert_allclose(masked[..., :16, :24], cropped, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_convert_weights_keeps_output_near_float32(precision):
    config = UNetConfig(widths=(32, 64), depths=(1, 1), planes=2)
    weights = sample_weights(config)
    planes = np.random.default_rng(0).random((6, 32, 32), np.float32)
    batched_ranges = measure_input_ranges(config, weights, planes[None], None)
    ranges = jax.tree.map(lambda batch: np.asarray(batch[0]), batched_ranges)
    converted = convert_weights(weights | {"ranges": ranges}, precision)
    assert converted["params"]["encode1_0"]["kernel"].dtype.name == precision
    expected = np.asarray(predict_patch(config, weights, planes))
    actual = np.asarray(predict_patch(config, converted, planes))
    assert 0 < np.abs(actual - expected).max() < 0.02 * np.abs(expected).max()


def test_quantize_maps_inverts_dequantize_maps_for_every_byte():
    maps = np.broadcast_to(np.arange(256, dtype="u1"), (1, CHANNEL_COUNT, 1, 256))
    assert (quantize_maps(dequantize_maps(maps)) == maps).all()
    np.testing.assert_allclose(dequantize_maps_on_host(maps), dequantize_maps(maps), atol=1e-6)


@given(st.tuples(*[st.integers(1, 9)] * 4))
@settings(max_examples=4)
def test_convolve_winograd_equals_direct_convolution(sizes):
    row_count, column_count, input_count, output_count = sizes
    rng = np.random.default_rng(0)
    patches = rng.standard_normal((2, row_count, column_count, input_count), np.float32)
    kernel = rng.standard_normal((3, 3, input_count, output_count), np.float32)
    actual = jax.vmap(convolve_winograd, (0, None))(patches, transform_kernel(kernel))
    np.testing.assert_allclose(actual, [convolve(patch, kernel) for patch in patches], atol=3e-4)


@given(st.tuples(*[st.integers(1, 6)] * 4))
@settings(max_examples=4)
def test_convolve_mixed_matches_float32_output_and_gradients(sizes):
    row_count, column_count, input_count, output_count = sizes
    rng = np.random.default_rng(0)
    features = np.float32(rng.normal(size=(row_count, column_count, input_count)))
    kernel = np.float32(rng.normal(size=(3, 3, input_count, output_count)))
    cotangent = np.float32(rng.normal(size=(row_count, column_count, output_count)))

    def compute_output_and_gradients(convolution):
        output, pullback = jax.vjp(convolution, features, kernel)
        return output, *pullback(cotangent)

    results = map(compute_output_and_gradients, (convolve_mixed, convolve))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())
