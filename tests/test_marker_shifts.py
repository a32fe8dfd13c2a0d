"""The estimate of a marker channel's shift against the nuclei."""

import numpy as np
import pytest
from helpers import create_measured_results, draw_discs, read_csv_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage.segmentation import expand_labels

from ranca_jax import measure
from ranca_jax.blockwise import marker_shifts
from ranca_jax.measurement.channel_shift import estimate_shift


def draw_random_nuclei(shape, count, seed=0, radius=3):
    rng = np.random.default_rng(seed)
    return draw_discs(shape, rng.integers(0, shape, (count, len(shape))), radius)


def add_noise(signal):
    return np.random.default_rng(0).poisson(100 + 100.0 * signal).astype("u2")


def shift_signal(mask, shift):
    return ndimage.shift(mask.astype(float), shift, order=1, mode="grid-wrap")


def estimate_2d_shift(labels, signal):
    masks, patches = (np.split(array[None], 8, 2) for array in (labels > 0, add_noise(signal)))
    return estimate_shift(masks, patches, np.array([0, 7, 7]), np.array([0, 10, 10]))


LABELS_2D = draw_random_nuclei((64, 512), 200)[1]


@settings(max_examples=10)
@given(shift=st.tuples(st.floats(-8, 8), st.floats(-8, 8)))
def test_estimate_shift_finds_subpixel_shift_of_partly_positive_marker(shift):
    signal = shift_signal(LABELS_2D % 3 == 1, shift)
    assert estimate_2d_shift(LABELS_2D, signal) == pytest.approx([0, *shift], abs=0.4)


@pytest.mark.parametrize(
    "signal",
    [
        0 * LABELS_2D,
        draw_random_nuclei((64, 512), 200, seed=1)[1] > 0,
        (expand_labels(LABELS_2D, 3) > 0) & (LABELS_2D == 0),
        shift_signal(LABELS_2D > 0, (0, 14)),
        LABELS_2D == 100,
    ],
    ids=["noise", "unrelated", "cytoplasm", "out of range", "one positive"],
)
def test_estimate_shift_returns_none_without_evidence(signal):
    assert estimate_2d_shift(LABELS_2D, signal) is None


def test_summary_and_report_give_shift_only_for_marker_with_evidence(tmp_path):
    image, labels = draw_random_nuclei((20, 90, 90), 150)
    shifted = add_noise(shift_signal(labels % 2 == 1, (1, -2, 3.5)))
    pairs = {
        "a": (np.stack([image, shifted, add_noise(0 * labels), add_noise(labels > 0)]), labels)
    }
    results = create_measured_results(tmp_path, pairs, channel=0, markers=["1=30", "2=30"])
    [row] = read_csv_rows(results / "summary.csv")
    shift = [float(row[f"marker_1_shift_{axis}_px"]) for axis in "zyx"]
    assert shift == pytest.approx([1, -2, 3.5], abs=0.3)
    assert [row[f"marker_2_shift_{axis}_px"] for axis in "zyx"] == ["", "", ""]
    assert "marker shifted" in row["flags"]
    report = (results / "report.html").read_text()
    assert f"Channel 1 is offset from the nuclei by {shift[2]:+.1f} px in x" in report
    assert "Channel 2 is offset" not in report
    [row] = measure(results, markers="3=30")
    assert row["marker_3_shift_x_px"] == pytest.approx(0, abs=0.2)
    assert "marker shifted" not in row["flags"]


def test_voxels_read_do_not_grow_with_image(tmp_path, monkeypatch):
    patch_sizes = []
    monkeypatch.setattr(
        marker_shifts,
        "estimate_shift",
        lambda masks, patches, *_: patch_sizes.append(sum(patch.size for patch in patches)),
    )
    for repeat_count in (1, 3):
        mask = np.tile(draw_random_nuclei((300, 300), 200)[1] > 0, (repeat_count, repeat_count))
        pairs = {"a": (np.stack([add_noise(mask)] * 2), ndimage.label(mask)[0])}
        create_measured_results(tmp_path / str(repeat_count), pairs, channel=0, markers="1=30")
    assert 0 < patch_sizes[1] <= patch_sizes[0]
