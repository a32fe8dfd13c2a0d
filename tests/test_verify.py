"""Tests of `ranca verify` and `ranca estimate`, and of the sampling statistics behind them."""

import json
import shutil

import numpy as np
import pytest
import roifile
import tifffile
from helpers import (
    create_measured_results,
    draw_discs,
    format_points_csv,
    read_csv_rows,
    sample_grid_centres,
    save_tiff,
    select_centres_in_box,
    write_text,
)
from hypothesis import given
from hypothesis import strategies as st

from ranca_jax import RancaError, estimate, verify
from ranca_jax.analysis.stereology import CheckedBoxes
from ranca_jax.measurement.boxes import sample_boxes

NAME_WITH_HTML = "<img src=x>&amp;"


def write_true_points(directory, true_centres, box_count=None):
    """Write the points.csv that marks the first `box_count` boxes without error."""
    box_rows = read_csv_rows(directory / "boxes.csv")[:box_count]
    write_text(directory / "points.csv", format_points_csv(box_rows, true_centres))


@pytest.fixture(scope="module")
def biased_results(tmp_path_factory):
    """A result directory of two images, and their true (z, y, x) centres by name.

    The labels of the second image lack all nuclei in its right half, which is region 2.
    """
    directory = tmp_path_factory.mktemp("results")
    rng = np.random.default_rng(0)
    shape = (480, 480)
    centres = {name: sample_grid_centres(rng, shape, 12, 0.8) for name in ("first", "second")}
    predicted = centres | {"second": centres["second"][centres["second"][:, 1] < 240]}
    pairs = {
        name: (draw_discs(shape, centres[name])[0], draw_discs(shape, predicted[name])[1])
        for name in centres
    }
    regions_path = save_tiff(directory / "halves.tif", np.array([[1, 2]], "u1"))
    results = create_measured_results(directory, pairs, regions=regions_path)
    return results, {name: np.pad(yx, [(0, 0), (1, 0)]) for name, yx in centres.items()}


def test_estimate_corrects_for_missed_region(biased_results, tmp_path, run_cli):
    results, true_centres = biased_results
    assert run_cli("verify", results, "-o", tmp_path, "--seed", 1)[0] == 0
    box_rows = read_csv_rows(tmp_path / "boxes.csv")
    assert len(box_rows) == 133
    assert box_rows[0]["image"] in ("first.tif", "second.tif")
    write_true_points(tmp_path, true_centres)
    exit_code, stdout, _ = run_cli("estimate", tmp_path)
    assert exit_code == 0
    statistics = json.loads(stdout)
    true_count = sum(map(len, true_centres.values()))
    assert statistics["low"] <= true_count <= statistics["high"] < 1.15 * true_count
    assert statistics["precision"] == 1
    assert statistics["recall"] == pytest.approx(0.75, abs=0.06)
    assert statistics["bias"] == pytest.approx(-0.25, abs=0.06)
    assert statistics["more_boxes"]["2%"] > 133
    groups = {row["group"]: row for row in statistics["groups"]}
    assert groups["image first"]["count"] == len(true_centres["first"])
    assert groups["region 1"]["count"] == groups["region 1"]["found"]
    assert groups["region 2"]["bias"] == pytest.approx(-0.5, abs=0.1)
    assert f"{statistics['count']:,} nuclei" in statistics["methods"]


def test_estimate_ignores_unchecked_boxes_and_combines_samples(biased_results, tmp_path):
    results, true_centres = biased_results
    for seed in (0, 1):
        verify(results, tmp_path / str(seed), seed=seed)
        write_true_points(tmp_path / str(seed), true_centres, 60)
    single = estimate(tmp_path / "0")
    combined = estimate([tmp_path / "0", tmp_path / "1"])
    true_count = sum(map(len, true_centres.values()))
    assert (single["boxes_checked"], combined["boxes_checked"]) == (60, 120)
    assert single["low"] <= true_count <= single["high"]
    assert combined["low"] <= true_count <= combined["high"]
    assert combined["high"] - combined["low"] < single["high"] - single["low"]


@pytest.mark.parametrize("viewer", ["napari", "fiji", "qupath"])
def test_estimate_reads_points_from_other_viewers(biased_results, tmp_path, viewer):
    results, true_centres = biased_results
    box_rows = verify(results, tmp_path, 30)
    write_true_points(tmp_path, true_centres)
    expected_count = estimate(tmp_path)["count"]
    (tmp_path / "points.csv").unlink()
    (tmp_path / "points").mkdir()
    for name, centres in true_centres.items():
        image_rows = [row for row in box_rows if row["name"] == name]
        points_yx = np.vstack([select_centres_in_box(row, centres) for row in image_rows])[:, 1:]
        path = tmp_path / "points" / name
        if viewer == "napari":
            lines = [f"{index},{y},{x}" for index, (y, x) in enumerate(points_yx)]
            write_text(path.with_suffix(".csv"), "\n".join(["index,axis-0,axis-1", *lines]))
        elif viewer == "fiji":
            roi = roifile.ImagejRoi.frompoints(points_yx[:, ::-1])
            roi.roitype = roifile.ROI_TYPE.POINT
            roi.tofile(path.with_suffix(".roi"))
        else:
            geometry = {"type": "MultiPoint", "coordinates": (points_yx[:, ::-1] + 0.5).tolist()}
            feature = {"type": "Feature", "geometry": geometry}
            write_text(path.with_suffix(".geojson"), json.dumps(feature))
    assert estimate(tmp_path)["count"] == expected_count
    expected_roi_count = sum(row["name"] == "first" for row in box_rows)
    assert len(roifile.roiread(tmp_path / "frames/first.zip")) == expected_roi_count


def test_verify_and_estimate_reject_missing_or_mismatched_points(biased_results, tmp_path):
    results, true_centres = biased_results
    verify(results, tmp_path / "a", 20)
    with pytest.raises(RancaError, match=r"has no points\.csv"):
        estimate(tmp_path / "a")
    write_true_points(tmp_path / "a", true_centres, 3)
    with pytest.raises(RancaError, match="3 boxes are checked"):
        estimate(tmp_path / "a")
    write_true_points(tmp_path / "a", true_centres)
    verify(results, tmp_path / "a", 20)
    for overwrite in (False, True):
        with pytest.raises(RancaError, match="other boxes"):
            verify(results, tmp_path / "a", 20, seed=1, overwrite=overwrite)
    verify(results, tmp_path / "b", 20, seed=1)
    with pytest.raises(RancaError, match="of another draw"):
        estimate(tmp_path / "b", points=tmp_path / "a/points.csv")


def test_verify_rejects_changed_input(biased_results, tmp_path):
    copy = shutil.copytree(biased_results[0].parent, tmp_path / "copy")
    verify(copy / "results", tmp_path / "a", 20)
    save_tiff(copy / "images/first.tif", tifffile.imread(copy / "images/second.tif"))
    with pytest.raises(RancaError, match="has changed since it was counted"):
        verify(copy / "results", tmp_path / "b", 20)


@given(st.lists(st.integers(0, 30), min_size=3, max_size=40), st.integers(2, 40))
def test_sample_boxes_frequencies_match_inclusion_probabilities(nucleus_counts, sample_size):
    nucleus_counts = np.array(nucleus_counts)
    box_count = len(nucleus_counts)
    occupied_indices = np.flatnonzero(nucleus_counts)
    rng = np.random.default_rng(0)
    mean_weights = np.zeros(box_count)
    for _ in range(150):
        box_indices, probabilities = sample_boxes(
            rng, box_count, occupied_indices, nucleus_counts[occupied_indices], sample_size
        )
        assert len(set(box_indices)) == min(sample_size, box_count)
        mean_weights[box_indices] += 1 / probabilities / 150
    assert mean_weights.mean() == pytest.approx(1, abs=0.15)


def test_sample_boxes_does_not_enumerate_empty_boxes():
    occupied_indices = np.arange(1000) + 10**11
    rng = np.random.default_rng(0)
    box_indices, _ = sample_boxes(rng, 10**12, occupied_indices, np.full(1000, 6), 100)
    assert np.isin(box_indices, occupied_indices).sum() == pytest.approx(50, abs=2)


@pytest.mark.parametrize("checked_fraction", [1, 0.5])
def test_estimate_count_interval_has_nominal_coverage(checked_fraction):
    rng = np.random.default_rng(0)
    true_counts = rng.poisson(6, 2000) * (np.arange(2000) < 1500)
    predicted_counts = rng.binomial(true_counts, 0.9) + rng.poisson(0.3, 2000) * (true_counts > 0)
    predicted_counts *= np.arange(2000) % 50 > 7
    occupied_indices = np.flatnonzero(predicted_counts)
    covered_count = 0
    for _ in range(400):
        box_indices, probabilities = sample_boxes(
            rng, 2000, occupied_indices, predicted_counts[occupied_indices], 134
        )
        checked = np.sort(rng.permutation(134)[: int(134 * checked_fraction)])
        sample = CheckedBoxes(
            1 / checked_fraction / probabilities[checked],
            predicted_counts[box_indices[checked]],
            true_counts[box_indices[checked]],
            checked_fraction,
        )
        _, low, high = sample.estimate_count(predicted_counts.sum())
        covered_count += low <= true_counts.sum() <= high
    assert 0.91 <= covered_count / 400 <= 0.99


@pytest.mark.parametrize("shape", [(40, 60), (24, 36, 36)])
def test_verification_page_edits_reach_estimate(shape, page, tmp_path):
    """Every box is checked, so the estimate equals the number of marked points."""
    centres = sample_grid_centres(np.random.default_rng(0), shape, 12)
    results = create_measured_results(tmp_path, {NAME_WITH_HTML: draw_discs(shape, centres)})
    directory = tmp_path / "verification"
    box_rows = verify(results, directory)
    box = json.loads((directory / "design.json").read_text())["boxes"]["1"]
    predicted_count = box_rows[0]["found"]
    predicted_points = select_centres_in_box(box_rows[0], np.array(box["centres"]))
    with np.load(directory / "crops.npz") as crops:
        crop_width = crops["image1"].shape[2]

    def wait_for_marked_count(expected_count, box_id=1):
        page.get_by_text(f"Box {box_id} of").wait_for()
        page.get_by_text(f"Confirm {expected_count} nucle").wait_for()

    def click_voxel(point):
        z, y, x = np.subtract(point, box["origin"]).tolist()
        page.locator("#plane").evaluate(
            "(slider, z) => { slider.value = z; slider.dispatchEvent(new Event('input')) }", z
        )
        zoom = page.locator("#xy").bounding_box()["width"] / crop_width
        page.click("#xy", position={"x": (x + 0.5) * zoom, "y": (y + 0.5) * zoom})

    page.goto((directory / "verify.html").as_uri())
    wait_for_marked_count(predicted_count)
    assert page.inner_text("#image-name") == NAME_WITH_HTML
    assert page.locator("img").count() == 0
    assert page.locator("#xz").is_visible() == (len(shape) == 3)

    # Remove two points, undo the second removal, and add two points.
    click_voxel(predicted_points[0])
    wait_for_marked_count(predicted_count - 1)
    click_voxel(predicted_points[1])
    wait_for_marked_count(predicted_count - 2)
    page.keyboard.press("u")
    wait_for_marked_count(predicted_count - 1)
    added_point = np.add(box["start"], [len(shape) - 2, 1, 1]).tolist()
    click_voxel(added_point)
    wait_for_marked_count(predicted_count)
    click_voxel([*added_point[:2], box["stop"][2] - 1])
    wait_for_marked_count(predicted_count + 1)
    page.reload()
    wait_for_marked_count(predicted_count + 1)

    # Switch blind mode on and off in the second box, and confirm the remaining boxes.
    page.keyboard.press("Enter")
    wait_for_marked_count(box_rows[1]["found"], box_id=2)
    page.keyboard.press("b")
    wait_for_marked_count(0, box_id=2)
    page.keyboard.press("b")
    wait_for_marked_count(box_rows[1]["found"], box_id=2)
    for _ in box_rows[1:]:
        page.keyboard.press("Enter")
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(directory / "points.csv")

    point_rows = read_csv_rows(directory / "points.csv")
    saved_points = [[float(row[axis]) for axis in "zyx"] for row in point_rows if row["y"]]
    assert np.abs(np.subtract(saved_points, added_point)).max(1).min() < 0.2
    statistics = estimate(directory)
    assert statistics["count"] == statistics["low"] == statistics["high"] == len(centres) + 1
    assert statistics["precision"] == pytest.approx(1 - 1 / len(centres), abs=1e-3)
    page.goto((directory / "estimate.html").as_uri())
    assert page.evaluate("[...document.images].filter(i => i.naturalWidth).length") == 3
