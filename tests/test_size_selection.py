import numpy as np
import pytest

from ranca_jax.calibration.diameter import Peak
from ranca_jax.calibration.size_selection import InteriorStatistics, select_populations

DETECTIONS = np.array([[0.0, 50, 50]])


def select_diameter(peaks, interior, fills_mask):
    """Return the diameter of the only selected population, with the pixel size unknown."""
    [selected] = select_populations(peaks, 0, lambda small, large: interior, lambda _: fills_mask)
    return selected.diameter_px


@pytest.mark.parametrize(
    ("small_count", "uncertainty", "expected_px"),
    [(30, 0.05, 12), (30, 0.3, 120), (1, 0.05, 120)],
    ids=["colonies", "uncertain texture", "fewer small than large objects"],
)
def test_select_populations_resolves_nested_sizes(small_count, uncertainty, expected_px):
    peaks = [Peak(120, 3, 3e4, None, DETECTIONS), Peak(12, small_count, 3e3, None, DETECTIONS)]
    interior = InteriorStatistics(0.6, uncertainty, 0.01)
    assert select_diameter(peaks, interior, fills_mask=False) == expected_px


@pytest.mark.parametrize(
    ("large_px", "large_count", "small_count", "interior", "fills_mask", "expected_px"),
    [
        (150, 0.6, 9, InteriorStatistics(0.6, 0.1, 0.04), True, 150),
        (150, 0.6, 9, InteriorStatistics(0.5, 0.09, 0.01), False, 12),
        (150, 0.9, 3, InteriorStatistics(0.05, 0.08, 0.03), True, 12),
        (150, 0.9, 3, InteriorStatistics(0.05, 0.08, 0.03), False, 150),
        (85, 0.9, 3, InteriorStatistics(0.15, 0.03, 0.01), True, 85),
        (250, 0.3, 18, InteriorStatistics(0.6, 0.17, 0.04), False, 12),
    ],
    ids=[
        "masked chromatin",
        "densely packed embryo",
        "masked specimen",
        "few chromocentres",
        "masked chromocentres",
        "cropped autofluorescent embryo",
    ],
)
def test_select_populations_classifies_single_large_object(
    large_px, large_count, small_count, interior, fills_mask, expected_px
):
    large = Peak(large_px, large_count, 2e4, None, DETECTIONS)
    small = Peak(12, small_count, 2e3, None, DETECTIONS)
    assert select_diameter([large, small], interior, fills_mask) == expected_px


def test_select_populations_nests_nuclei_from_other_planes_in_masked_specimen():
    specimen = Peak(200, 1.9, 6e4, None, DETECTIONS)
    nuclei = Peak(20, 2.6, 1e3, None, np.array([[1.0, 50, 50]]))
    interior = InteriorStatistics(0.04, 0.1, 0.01)
    assert select_diameter([specimen, nuclei], interior, fills_mask=True) == 20
