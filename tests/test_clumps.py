import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import draw, measure, morphology

from ranca_jax.config import ClumpRules
from ranca_jax.inference.clumps import find_clumps, measure_shapes

PAPER_RULES = ClumpRules(ovality=3, concavity_px=30, area_px=500)


def draw_ellipses(*ellipses):
    mask = np.zeros((80, 80), bool)
    for ellipse in ellipses:
        mask[draw.ellipse(*ellipse)] = True
    return mask


@pytest.mark.parametrize(
    ("mask", "rule"),
    [
        (draw_ellipses((40, 40, 4, 18)), "ovality"),
        (draw_ellipses((40, 32, 8.5, 8.5), (40, 48, 8.5, 8.5)), "concavity_px"),
        (draw_ellipses((40, 40, 14, 14)), "area_px"),
    ],
)
def test_find_clumps_applies_each_rule_independently(mask, rule):
    assert (find_clumps(mask, PAPER_RULES) == mask).all()
    assert not find_clumps(mask, PAPER_RULES.model_copy(update={rule: 1e6})).any()


def test_find_clumps_excludes_isolated_nucleus():
    nucleus = draw_ellipses((12, 12, 7, 9))
    clump = draw_ellipses((50, 50, 14, 14))
    assert (find_clumps(nucleus | clump, PAPER_RULES) == clump).all()
    assert not find_clumps(draw_ellipses(), PAPER_RULES).any()


@given(st.integers(0, 10_000))
def test_measure_shapes_matches_regionprops(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal((48, 56)), 2)
    components = measure.label(noise > 0.05, connectivity=1)
    shapes = measure_shapes(components)
    for region in measure.regionprops(components):
        assert shapes.area[region.label] == region.area
        if region.axis_minor_length > 0.1:
            hull = morphology.convex_hull_image(region.image, offset_coordinates=False)
            assert shapes.concavity[region.label] == hull.sum() - region.area
            ovality = region.axis_major_length / region.axis_minor_length
            assert shapes.ovality[region.label] == pytest.approx(ovality)
