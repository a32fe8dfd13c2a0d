"""Preprocessing, tiling, routing and refinement."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from helpers import count_differing_nuclei, draw_discs, simulate_culture
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from ranca_jax import load_model, segment
from ranca_jax.config import ModelConfig
from ranca_jax.inference import cascade, predictor, refinement
from ranca_jax.inference.destripe import detect_stripe_axis, remove_stripes
from ranca_jax.inference.forward import ACCELERATOR_BATCH_SIZES, Slab
from ranca_jax.inference.intensity import measure_intensity_statistics
from ranca_jax.inference.normalize import NormalizationParameters, normalize_intensity
from ranca_jax.inference.padding import pad_to_compiled_shape
from ranca_jax.inference.refinement import RefinementTiling, refine_tiles
from ranca_jax.inference.routing import TileStatistics, assign_tiles
from ranca_jax.inference.tiling import AxisTiling
from ranca_jax.model import (
    Model,
    NetworkSequence,
    get_network_names,
    initialize_network,
    takes_context,
)
from ranca_jax.networks.outputs import CHANNEL_COUNT, SIZE
from ranca_jax.simulate import simulate


def run_first_network(model, image):
    """Return the slab of the 2D `image`, padded to 256 x 256 pixels."""
    volume = image[None].astype("f4")
    statistics = measure_intensity_statistics(volume)
    padded = pad_to_compiled_shape(model.config, statistics, volume, None, (256, 256), 1)
    sequence = NetworkSequence.from_config(model.config, fast=True)
    return cascade.run_first_pass(model, sequence, padded, statistics)


def test_normalize_intensity_is_independent_of_distant_pixels():
    image = simulate_culture(224, 3)[0][None].astype(np.float32)
    statistics = measure_intensity_statistics(image)
    parameters = NormalizationParameters.from_statistics(statistics, ModelConfig())
    full = normalize_intensity("local", image, np.ones(1, bool), parameters)
    cropped = normalize_intensity("local", image[:, 32:, 32:], np.ones(1, bool), parameters)
    np.testing.assert_allclose(cropped[:, 48:, 48:], full[:, 80:, 80:], atol=1e-5)


@given(st.integers(0, 99), st.sampled_from([1, 2]), st.floats(0.5, 3), st.floats(100, 400))
@settings(max_examples=8)
def test_stripes_are_detected_and_removed(tissue, seed, axis, sigma_px, amplitude):
    clean = tissue[0][:4].astype(np.float32)
    profile = ndimage.gaussian_filter1d(np.random.default_rng(seed).normal(size=200), sigma_px)
    profile -= ndimage.gaussian_filter1d(profile, 5)
    striped = clean + np.expand_dims(amplitude * profile / profile.std(), (0, axis))
    assert detect_stripe_axis(list(clean)) is None
    assert detect_stripe_axis(list(striped.astype(np.float32))) == axis
    assert (remove_stripes(striped, axis) - clean).std() < 0.4 * amplitude


def test_detect_stripe_axis_ignores_lattice_of_nuclei():
    image, _ = draw_discs((200, 200), 5 + 8 * np.argwhere(np.ones((24, 24))))
    assert detect_stripe_axis([np.random.default_rng(0).poisson(image).astype(np.float32)]) is None


@given(st.integers(1, 5000), st.sampled_from([16, 32]), st.integers(1, 3), st.integers(0, 4999))
def test_iter_spans_partitions_axis_independently_of_requested_slice(
    length, margin, wide_tile_count, position
):
    tiling = AxisTiling(length, margin, 2 * margin, 192, wide_tile_count)
    spans = list(tiling.iter_spans(slice(0, length)))
    borders = [0, *(span.valid_slice.stop for span in spans)]
    assert [*(span.valid_slice.start for span in spans), length] == borders
    for span in spans:
        assert span.start <= max(span.valid_slice.start - margin, 0)
        assert span.input_slice.stop >= min(span.valid_slice.stop + margin, length)
    [span] = tiling.iter_spans(slice(position % length, position % length + 1))
    assert span in spans


def test_refine_tiles_restricts_specialist_context_and_output_to_region(culture_image):
    # The shipped specialists take no context, so build one that does from the second stage.
    shipped = load_model()
    config = shipped.with_settings("refinement", routing=None).config
    model = Model(
        config.model_copy(update={"specialist": None}), {"clump1": shipped.networks["stage2a"]}
    )
    assert takes_context(model.config, "clump1")
    slab = run_first_network(shipped, culture_image[0])
    region_mask = np.zeros((1, 1, 256, 256), bool)
    region_mask[..., :100] = True
    tiling = RefinementTiling.from_config(config.refinement)
    origins = np.array([[0, 0, 64], [0, 64, 0]])

    def refine_maps(maps):
        start = replace(slab, maps=maps)
        return refine_tiles(model, ["clump1"], start, tiling, origins, region_mask).fetch_maps()

    before = slab.fetch_maps()
    after = refine_maps(slab.maps)
    assert (after[..., 100:] == before[..., 100:]).all()
    assert (after[..., :100] != before[..., :100]).any()
    after_outside_change = refine_maps(slab.maps.at[..., 100:].set(7))
    assert (after_outside_change[..., :100] == after[..., :100]).all()
    # Control: context inside the region does affect the neighbouring pixels.
    after_inside_change = refine_maps(slab.maps.at[..., 92:100].set(7))
    assert (after_inside_change[..., :92] != after[..., :92]).any()


def test_refine_tiles_ignores_padding_beyond_image_edge(culture_image):
    model = load_model()
    slab = run_first_network(model, culture_image[0][:150, :150])
    bright_padding = replace(slab, planes=slab.planes.at[:, 160:].set(1).at[..., 160:].set(1))
    tiling = RefinementTiling.from_config(model.config.refinement)
    expected, actual = (
        refine_tiles(model, ["clump1"], start, tiling, np.array([[0, 96, 96]])).fetch_maps()
        for start in (slab, bright_padding)
    )
    assert np.abs(expected.astype(int) - actual)[..., :150, :150].max() <= 1


@given(st.tuples(*[st.integers(1, 448)] * 2), st.sampled_from([0, 16]), st.booleans())
def test_assign_tiles_covers_fully_uncertain_pass_within_standard_cost(
    region_shape, margin, has_small_nuclei
):
    config = load_model().config
    extent = np.add(region_shape, 2 * margin)
    maps = np.full((1, CHANNEL_COUNT, *extent), 255, np.uint8)
    maps[:, SIZE] = 100 if has_small_nuclei else 140
    valid_region = tuple(slice(margin, margin + length) for length in region_shape)
    statistics = TileStatistics.from_maps(config, maps, np.ones((1, *extent), bool), valid_region)
    routing = config.refinement.routing.model_copy(update={"clump_doubt": 0})
    slab = Slab(maps[:, 0], 0, extent, maps[None])
    assignment = assign_tiles(config.refinement, routing, statistics, slab, use_specialists=True)
    is_covered = np.zeros(extent, bool)
    input_area_px = 0
    for _, tiling, origins in assignment.specialists:
        for _, y, x in origins:
            is_covered[y : y + tiling.output_shape[0], x : x + tiling.output_shape[1]] = True
            input_area_px += np.prod(tiling.input_shape)
            assert all(np.less(tiling.output_shape, tiling.input_shape) | np.equal((y, x), 0))
    assert is_covered[valid_region].all()
    standard = RefinementTiling.from_config(config.refinement)
    assert input_area_px <= statistics.uncertainty_px.size * np.prod(standard.input_shape)


def test_segment_matches_cpu_result_with_accelerator_batch_sizes(tissue, monkeypatch):
    expected = segment(tissue[0])
    for module in (cascade, predictor, refinement):
        monkeypatch.setattr(module, "get_batch_sizes", lambda: ACCELERATOR_BATCH_SIZES)
    actual = segment(tissue[0])
    assert count_differing_nuclei(actual.labels, expected.labels) <= 0.002 * expected.count


@pytest.mark.parametrize(
    "backbone",
    [
        {"widths": (4, 4, 4), "depths": (1, 2, 4)},
        {"widths": (3,), "depths": (2,), "planes": 4, "neighbours": 0},
    ],
)
def test_segment_runs_with_nondefault_unet_config(backbone):
    config = ModelConfig(
        backbone={"kind": "unet", **backbone}, sizing=None, stages=1, clump_stages=0
    )
    key = jax.random.key(0)
    networks = {name: initialize_network(config, name, key) for name in get_network_names(config)}
    assert segment(simulate((5, 20, 600))[0], Model(config, networks)).labels.shape == (5, 20, 600)
