"""The findings and figures of comparison.html, and the summaries by condition of report.html."""

import base64
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from helpers import read_csv_rows, save_tiff, write_text
from study_helpers import compare_genotypes, draw_field, measure_fields, name_mice, write_sheet

from ranca_jax import compare, measure, open_results
from ranca_jax.analysis.group_statistics import compute_group_means
from ranca_jax.report import plots

LONG_NAME = "10 µM nocodazole, then 24 h washout in serum"


def list_svg_texts(svg):
    return re.findall(r"<text[^>]*>([^<]*)</text>", svg)


def test_comparison_page_leads_with_findings_and_marks_other_plots(tmp_path, page):
    fields = [draw_field(count, side=128) for count in (238, 240, 242) * 2]
    for _, labels in fields[3:]:
        labels[:96, :32] = 0
    atlas_path = save_tiff(tmp_path / "atlas.tif", np.array([[1, 2, 3, 4]], "u1"))
    names_path = write_text(tmp_path / "names.csv", f'id,name\n1,"<i>{LONG_NAME}"\n2,b\n3,c\n4,d')
    results = measure_fields(
        tmp_path, name_mice(fields), regions=atlas_path, region_names=names_path
    )
    tests = compare_genotypes(tmp_path, results, measures="count").tests
    page.goto((tmp_path / "out/comparison.html").as_uri())

    findings = page.locator(".findings li")
    assert findings.count() == tests["significant"].sum() > 0
    test = tests.iloc[0]
    assert findings.first.inner_text() == (
        f"<i>{LONG_NAME}: the number of nuclei is {-test['change_percent']:.0f}% lower in KO than "
        f"in WT ({test['mean']:.3g} against {test['mean_reference']:.3g}; 95% interval "
        f"{test['change_low']:.0f}% to {test['change_high']:.0f}%; q = {test['q']:.2g})."
    )
    box = findings.last.bounding_box()
    assert box["y"] + box["height"] < 660
    assert page.evaluate(
        "[...document.querySelectorAll('html, .scroll')].every(e => e.scrollWidth <= e.clientWidth)"
    )
    texts = list_svg_texts((tmp_path / "out/dots_regions.svg").read_text())
    assert texts.count("No significant difference") == 3
    assert shlex.split(page.inner_text("code"))[:3] == ["ranca", "compare", str(results)]


def test_plot_plate_map_prints_large_counts_in_full():
    svg = plots.plot_plate_map({"B02": 1018.0, "B03": 1456.0}, set(), "count", 1456).decode()
    assert {"1,018", "1,456"} <= set(list_svg_texts(svg))


def test_percent_intervals_stay_in_range_and_long_names_leave_plots_full_size():
    groups = ["vehicle", LONG_NAME]
    units = pd.DataFrame({"group": np.repeat(groups, 3), "value": [0, 0.5, 14, 86, 99, 100]})
    units = units.assign(time="", region="", side="", measure="marker_1_percent", noise=1, nuclei=9)
    means = compute_group_means(units)
    assert (means["low"].min(), means["high"].max()) == (0, 100)
    tests = pd.DataFrame(columns=["group", "q", "significant", "not_tested"])
    svg = plots.plot_group_values([plots.DotPanel("title", units, means, tests)], groups).decode()
    axes_outline = re.search(r'id="patch_2">\s*<path d="([^"]*)', svg)[1]
    y_values_pt = np.array(re.findall(r"[\d.]+", axes_outline), float)[1::2]
    assert np.ptp(y_values_pt) * 96 / 72 > 180


def test_time_series_has_one_curve_panel_for_each_measure_in_both_pages(tmp_path, page):
    sheet_rows = []
    for index, condition in enumerate(["vehicle", "vehicle", "drug", "drug"]):
        frames = [draw_field(30 + index, 10 + 2 * time * (index > 1))[0] for time in range(3)]
        save_tiff(tmp_path / f"images/dish{index}.tif", np.stack(frames), "TCYX")
        sheet_rows.append(f"dish{index},m{index},{condition}")
    sheet_path = write_sheet(tmp_path, "image,animal,condition", sheet_rows)
    for index in range(4):
        for time in range(3):
            save_tiff(tmp_path / f"labels/dish{index}_t{time}.tif", draw_field(30 + index)[1])
    options = {"channel": 0, "markers": "1=200", "samples": sheet_path}
    measure(tmp_path / "images", tmp_path / "results", labels=tmp_path / "labels", **options)
    compare(tmp_path / "results", sheet_path, "condition", tmp_path / "out")

    page.goto((tmp_path / "results/report.html").as_uri())
    report_url = page.get_attribute(".headline img", "src")
    report_svg = base64.b64decode(report_url.partition(",")[2]).decode()
    for svg, panel_count in ((report_svg, 2), ((tmp_path / "out/curves.svg").read_text(), 3)):
        texts = list_svg_texts(svg)
        assert texts.count("time point") == panel_count
        assert {"Percentage of nuclei positive in channel 1", "vehicle", "drug"} <= set(texts)


@pytest.fixture(scope="module")
def plate_results(tmp_path_factory):
    """Three conditions of four wells with two sites, in an order that defeats even spacing."""
    directory = tmp_path_factory.mktemp("plate")
    positive_counts = {"vehicle": 20, "<b>drug": 10, "high dose": 4}
    conditions = {
        f"{row}0{column}": condition
        for row in "BCDE"
        for column, condition in enumerate(positive_counts, 2)
    }
    fields = {
        f"assay_{well}_s{site}": draw_field(40, positive_counts[condition])
        for well, condition in conditions.items()
        for site in (1, 2)
    }
    sheet_path = write_sheet(directory, "well,condition", map(",".join, conditions.items()))
    return measure_fields(directory, fields, markers="1=200", samples=sheet_path)


def test_report_gives_percent_by_condition(plate_results, page):
    page.goto((plate_results / "report.html").as_uri())
    assert "50.0% in vehicle; 25.0% in <b>drug; 10.0% in high dose" in page.inner_text("body")
    assert page.locator("h2", has_text="assay_B02_s1 (vehicle)").count() == 1
    assert page.locator("b").count() == 0


def test_report_command_reproduces_results(tmp_path, run_cli, page, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {
        "markers": "1:ring=2.5",
        "regions": save_tiff(tmp_path / "an atlas/a.tif", np.array([[1, 2]], "u1")),
        "voxel_size": (1, 2),
        "min_diameter": "2px",
        "exclude_border": True,
        "outlines": "imagej",
        "write_labels": False,
    }
    results = measure_fields(tmp_path, {"it's": draw_field(30, 10)}, **options)
    page.goto((results / "report.html").as_uri())
    arguments = shlex.split(page.locator("code", has_text="ranca measure").inner_text())[1:]
    arguments[arguments.index("LABELS")] = "labels of results"
    arguments[arguments.index("RESULTS")] = "again"
    assert run_cli(*arguments)[0] == 0
    [expected], [actual] = (open_results(path).values() for path in (results, "again"))
    assert actual.record.settings | {"channel": 0} == expected.record.settings
    assert read_csv_rows(tmp_path / "again/summary.csv") == read_csv_rows(results / "summary.csv")


def test_report_has_close_up_of_each_condition(plate_results, page):
    page.goto((plate_results / "report.html").as_uri())
    for condition in ("vehicle", "<b>drug", "high dose"):
        figures = page.locator("h2", has_text=f"({condition})").first.locator("+ .row")
        assert "positive nuclei are magenta" in figures.inner_text()
