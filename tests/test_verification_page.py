"""Interaction with verify.html in Chromium, and what `estimate` makes of the saved points."""

import json
import os

import numpy as np
import pytest
from helpers import (
    create_measured_results,
    draw_discs,
    format_points_csv,
    sample_grid_centres,
    write_text,
)
from hypothesis import given
from hypothesis import strategies as st

from ranca_jax import RancaError, estimate, verify
from ranca_jax.analysis.stereology import estimate_extra_box_count
from ranca_jax.analysis.verification import VerificationDirectory
from ranca_jax.measurement.boxes import are_points_in_box

PLANE_SHAPE = (200, 260)
PLANE_CENTRES = sample_grid_centres(np.random.default_rng(0), PLANE_SHAPE, 13)
TRUE_CENTRES = {"a": np.pad(PLANE_CENTRES, [(0, 0), (1, 0)])}


@pytest.fixture(scope="module")
def plane_results(tmp_path_factory):
    pairs = {"a": draw_discs(PLANE_SHAPE, PLANE_CENTRES, 4)}
    return create_measured_results(tmp_path_factory.mktemp("plane"), pairs)


class PageDriver:
    """Opens the page of a verification directory, and acts on its first box."""

    def __init__(self, page, directory):
        self.page = page
        self.box = VerificationDirectory(directory).design.boxes["1"]
        self.crop_width = VerificationDirectory(directory).read_crop("1").image.shape[2]
        is_inside = are_points_in_box(self.box.predicted_points, self.box.box)
        self.inside_points = self.box.predicted_points.T[is_inside]
        self.outside_points = self.box.predicted_points.T[~is_inside]
        page.goto((directory / "verify.html").as_uri())

    def read_text(self, selector):
        self.page.evaluate("actionQueue")  # waits for the pending actions
        return self.page.inner_text(selector)

    def read_count(self, selector="#marked-count"):
        return int(self.read_text(selector).split()[0])

    def read_plane(self):
        self.page.evaluate("actionQueue")
        return int(self.page.input_value("#plane")) + self.box.origin[0]

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def get_screen_position(self, point):
        self.page.evaluate("actionQueue")
        bounds = self.page.locator("#xy").bounding_box()
        _, y, x = (np.subtract(point, self.box.origin) + 0.5) * bounds["width"] / self.crop_width
        return bounds["x"] + x, bounds["y"] + y


def test_page_confirms_only_the_intended_boxes(plane_results, page, tmp_path):
    verify(plane_results, tmp_path, 12)
    driver = PageDriver(page, tmp_path)
    for key in ("Enter", "Space"):
        page.focus("#undo")
        driver.press_keys(key)
        assert "nothing to undo" in driver.read_text("#message")
        page.focus("#save")
        with page.expect_download():
            driver.press_keys(key)
        page.focus("#zoom")
        driver.press_keys(key)
    assert driver.read_count("#progress") == 0
    page.dblclick("#confirm")
    assert driver.read_count("#progress") == 1
    # After a mouse click on a control, Enter confirms the box and does not repeat the click.
    for selector in ("#clear", "#outlines", "#contrast"):
        page.click(selector)
        driver.press_keys("Enter")
        driver.read_text("#title")
    assert driver.read_count("#progress") == 4
    driver.press_keys("s")
    assert "at least 10, so check 6 more" in driver.read_text("#message")


def test_page_keeps_checks_apart_and_can_start_again(plane_results, page, tmp_path):
    verify(plane_results, tmp_path / "first", 12)
    verify(plane_results, tmp_path / "blind", 12, blind=True)
    driver = PageDriver(page, tmp_path / "first")
    driver.press_keys("Enter", "Enter")
    assert driver.read_count("#progress") == 2
    driver = PageDriver(page, tmp_path / "blind")
    assert (driver.read_count("#progress"), driver.read_count()) == (0, 0)
    assert page.is_checked("#blind")
    driver = PageDriver(page, tmp_path / "first")
    page.once("dialog", lambda dialog: dialog.dismiss())
    page.click("#reset")
    assert driver.read_count("#progress") == 2
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#reset")
    assert driver.read_text("#title") == "Box 1 of 12"
    assert PageDriver(page, tmp_path / "first").read_count("#progress") == 0


def test_page_edits_dots_as_intended_and_keeps_zoomed_box_in_view(plane_results, page, tmp_path):
    verify(plane_results, tmp_path, 12)
    driver = PageDriver(page, tmp_path)
    initial_count = driver.read_count()
    assert "outside the box" in driver.read_text("#legend")
    page.mouse.click(*driver.get_screen_position(driver.outside_points[0]))
    assert "grey dot" in driver.read_text("#message")
    assert driver.read_count() == initial_count
    near_point = driver.inside_points[0] + [0, 0, 1.6]  # beyond the hit radius of a click
    page.mouse.move(*driver.get_screen_position(near_point))
    driver.press_keys("x")
    assert driver.read_count() == initial_count - 1
    driver.press_keys(*"+" * 8)
    centre = (np.add(driver.box.start, driver.box.stop) - 1) / 2
    x, y = driver.get_screen_position(centre)
    assert page.locator("#xy").bounding_box()["height"] > 3 * 660
    assert (x, y) == pytest.approx(((1366 - 330) / 2, 660 / 2), abs=20)


def test_page_scrolls_by_notches_and_removes_dots_only_in_their_plane(page, tmp_path):
    pairs = {"a": draw_discs((13, 20, 20), [(6, 10, 10)])}
    verify(create_measured_results(tmp_path, pairs, voxel_size=(1, 1, 1)), tmp_path / "check")
    driver = PageDriver(page, tmp_path / "check")
    page.mouse.move(*driver.get_screen_position((6, 10, 10)))
    assert driver.read_plane() == 6
    for _ in range(12):
        page.dispatch_event("#xy", "wheel", {"deltaY": 10})
    assert driver.read_plane() == 7
    page.dispatch_event("#xy", "wheel", {"deltaY": 120})
    assert driver.read_plane() == 8
    driver.press_keys("x")
    assert (driver.read_count(), driver.read_plane()) == (1, 6)
    driver.press_keys("x")
    assert driver.read_count() == 0
    driver.press_keys("u", *["ArrowDown"] * 4, "x")
    assert driver.read_count() == 2


@pytest.mark.parametrize(("distance_diameters", "is_missed"), [(0.5, True), (0.1, False)])
def test_estimate_matches_outside_nucleus_only_to_its_own_point(
    distance_diameters, is_missed, plane_results, tmp_path
):
    box_rows = verify(plane_results, tmp_path, 500)
    design = VerificationDirectory(tmp_path).design
    offset = np.array([[0], [0], [distance_diameters * design.images["a"].extent[2]]])
    box_id, point = next(
        (box_id, point)
        for box_id, box in design.boxes.items()
        for point in (box.predicted_points + offset).T[
            ~are_points_in_box(box.predicted_points, box.box)
            & are_points_in_box(box.predicted_points + offset, box.box)
        ]
    )
    extra_row = ",".join(map(str, [box_id, *point]))
    write_text(tmp_path / "points.csv", f"{format_points_csv(box_rows, TRUE_CENTRES)}\n{extra_row}")
    assert (estimate(tmp_path)["recall"] < 1) == is_missed
    assert (f"box {box_id}<" in (tmp_path / "estimate.html").read_text()) == is_missed


@pytest.mark.parametrize("filename", ["points (1).csv", "points(1).csv", "points-2.csv"])
def test_estimate_reads_latest_download(filename, plane_results, tmp_path):
    box_rows = verify(plane_results, tmp_path, 20)
    first_path = write_text(tmp_path / "points.csv", format_points_csv(box_rows[:10], TRUE_CENTRES))
    second_path = write_text(tmp_path / filename, format_points_csv(box_rows, TRUE_CENTRES))
    statistics = estimate(tmp_path)
    assert statistics["boxes_checked"] == 20
    assert filename in statistics["notes"][0]
    os.utime(second_path, (0, 0))
    with pytest.raises(RancaError, match="either may be the latest"):
        estimate(tmp_path)
    assert estimate(tmp_path, points=first_path)["boxes_checked"] == 10


@pytest.mark.parametrize("has_population_size", [True, False])
def test_estimate_asks_for_no_more_boxes_than_exist(has_population_size, plane_results, tmp_path):
    box_rows = verify(plane_results, tmp_path, 500)
    if not has_population_size:
        design = json.loads((tmp_path / "design.json").read_text())
        del design["population_size"], design["images"]["a"]["geometry"]
        write_text(tmp_path / "design.json", json.dumps(design))
    true_centres = {"a": TRUE_CENTRES["a"][::2]}
    write_text(tmp_path / "points.csv", format_points_csv(box_rows[:14], true_centres))
    extra_counts = estimate(tmp_path)["more_boxes"]
    assert 0 < extra_counts["10%"] < extra_counts["2%"] <= len(box_rows) - 14


@given(st.integers(2, 500), st.integers(1, 10**6), st.floats(1.01, 100))
def test_estimate_extra_box_count_reaches_target_within_population(checked, unchecked, width_ratio):
    population_size = checked + unchecked
    extra_count = estimate_extra_box_count(checked, population_size, width_ratio)
    variance_before, variance_after = 1 / np.array([checked, checked + extra_count]) - (
        1 / population_size
    )
    assert 0 < extra_count <= unchecked
    assert variance_after * width_ratio**2 <= variance_before * (1 + 1e-6)
