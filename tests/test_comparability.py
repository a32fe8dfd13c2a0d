"""`compare` reports no difference that comes from how the images were named, split or processed."""

import shlex
import shutil
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers import draw_discs, read_csv_rows, save_tiff, write_text
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from study_helpers import (
    compare_genotypes,
    draw_field,
    get_test_row,
    measure_fields,
    name_mice,
    write_sheet,
)

from ranca_jax import RancaError, compare, measure, open_results
from ranca_jax.results.directory import ResultDirectory
from ranca_jax.results.records import write_record

COUNTS = (40, 42, 44)
HALVES_ATLAS = np.array([[1, 2]], "u1")


@pytest.fixture(scope="module", autouse=True)
def skip_figures():
    """Figures and reports take most of the time, and test_comparison_page.py covers them."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("add_plots", "add_maps"):
            patch.setattr(f"ranca_jax.report.study_figures.StudyFigures.{name}", lambda *_: None)
        patch.setattr("ranca_jax.workflows.batch_outputs.build_report_data", lambda *_: {})
        patch.setattr("ranca_jax.workflows.batch_runner.render_report", lambda *_, **__: b"")
        yield


@pytest.fixture(scope="module")
def measured_mice(tmp_path_factory):
    """Two result directories with equal counts. 25% are positive in WT, and 75% in KO."""
    directory = tmp_path_factory.mktemp("mice")
    for run, first_index, fraction in (("wt", 0, 0.25), ("ko", 3, 0.75)):
        fields = [draw_field(count, round(fraction * count)) for count in COUNTS]
        measure_fields(
            directory, name_mice(fields, first_index), run, markers="1=200", voxel_size=0.5
        )
    return directory


@pytest.fixture
def runs(measured_mice, tmp_path):
    """The WT and the KO result directory, in a copy that a test may modify."""
    shutil.copytree(measured_mice, tmp_path, dirs_exist_ok=True)
    return [tmp_path / "wt", tmp_path / "ko"]


def update_records(result_path, update):
    directory = ResultDirectory(result_path)
    for record in directory.read_records():
        update(record)
        write_record(directory.get_record_path(record.name), record)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda record: record.summary.update(model="abc"), r"model.*given labels.*abc \(mouse3"),
        (lambda record: record.settings.update(fast=True), r"--fast.*off.*on \(mouse3"),
        (lambda record: setattr(record.plan, "precision", "int8"), "--precision.*float32.*int8"),
        (lambda record: record.settings["markers"][0].update(where="ring"), "nucleus.*ring"),
        (lambda record: record.settings["markers"][0].update(threshold=9), "threshold.*200.*9 "),
    ],
    ids=["model", "fast", "precision", "compartment", "threshold"],
)
def test_compare_refuses_and_names_different_setting(runs, tmp_path, update, message):
    update_records(runs[0], lambda record: setattr(record.plan, "precision", "float32"))
    update_records(runs[1], update)
    with pytest.raises(RancaError, match=message):
        compare_genotypes(tmp_path, runs)


def test_compare_omits_marker_that_only_some_images_have(runs, tmp_path):
    measure(runs[0], markers="1=200", regions=HALVES_ATLAS)
    measure(runs[1], regions=HALVES_ATLAS)
    comparison = compare_genotypes(tmp_path, runs)
    assert set(comparison.tidy["measure"]) == {"count", "density_per_mm2"}
    assert any("only some images were measured in them: 1" in note for note in comparison.notes)


def test_compare_applies_every_filter_to_every_image(tmp_path):
    fields = [
        draw_discs((64, 200), [(y, 4 + 8 * x) for y in (0, 30) for x in range(count)], 2)
        for count in (20, 21, 22)
    ]
    results = [
        measure_fields(tmp_path, name_mice(fields), "wt"),
        measure_fields(tmp_path, name_mice(fields, 3), "ko", exclude_border=True),
    ]
    comparison = compare_genotypes(tmp_path, results)
    row = get_test_row(comparison, "count")
    assert (row["mean"], row["mean_reference"]) == (21, 21)
    assert get_test_row(comparison, "density_per_px")["difference"] == 0
    assert "--exclude-border" in comparison.notes[0]


def test_compare_tests_no_counts_over_unequal_areas(tmp_path):
    fields = [
        draw_field(side**2 // 128 + extra, side=side) for side in (64, 96) for extra in (-1, 0, 1)
    ]
    comparison = compare_genotypes(tmp_path, measure_fields(tmp_path, name_mice(fields)))
    row = get_test_row(comparison, "count")
    assert (row["mean"], row["not_tested"]) == (72, "unequal areas")
    assert np.isnan([row["q"], row["low"]]).all()
    assert get_test_row(comparison, "density_per_px")["q"] == pytest.approx(1)
    assert "unequal areas" in comparison.notes[0]


def test_compare_tests_counts_of_unequal_regions_only_if_image_encloses_them(tmp_path):
    centres = [(4, y, x) for y in range(4, 64, 4) for x in range(4, 64, 4)]
    fields = name_mice([draw_discs((8, 64, 64), centres, 1)] * 6)
    for index, name in enumerate(fields):
        atlas = np.ones((4, 16, 16), "u1")
        atlas[1:3, 2:14, 2 : 5 + index] = 2
        save_tiff(tmp_path / f"atlases/{name}.tif", atlas, "ZYX")
    results = measure_fields(tmp_path, fields, regions=tmp_path / "atlases")
    comparison = compare_genotypes(tmp_path, results, measures="count")
    assert get_test_row(comparison, "count", "1")["not_tested"] == "unequal areas"
    assert get_test_row(comparison, "count", "2")["p"] < 0.05


def test_compare_shares_region_names_and_refuses_conflicting_ones(runs, tmp_path):
    atlas_path = save_tiff(tmp_path / "atlas.tif", HALVES_ATLAS)
    names_path = write_text(tmp_path / "names.csv", "id,name\n1,Cortex\n2,Striatum")
    measure(runs[0], regions=atlas_path, region_names=names_path)
    measure(runs[1], regions=atlas_path)
    tests = compare_genotypes(tmp_path, runs, measures="count").tests.set_index("region_name")
    assert sorted(tests.index) == ["", "Cortex", "Striatum"]
    assert tests.loc["", ["mean", "mean_reference"]].tolist() == [42, 42]

    other_path = write_text(tmp_path / "other.csv", "id,name\n1,Striatum\n2,Cortex")
    measure(runs[1], regions=atlas_path, region_names=other_path)
    with pytest.raises(RancaError, match=r"name of region 1: Cortex \(mouse0\), Striatum"):
        compare_genotypes(tmp_path, runs)
    assert len(compare_genotypes(tmp_path, runs, region_names=names_path).tests) == 6


def test_compare_uses_atlas_corrected_under_same_filename(runs, tmp_path):
    flipped_atlas = np.array([[0, 1, 1, 2]], "u1")
    atlas_path = save_tiff(tmp_path / "atlas.tif", flipped_atlas)
    measure(runs[0], regions=atlas_path)
    save_tiff(atlas_path, flipped_atlas[:, ::-1])
    comparison = compare_genotypes(tmp_path, runs[0], measures="count")
    counts = comparison.tidy[comparison.tidy["region"] == "2"]["value"].tolist()
    tables = [image.table for image in open_results(runs[0]).values()]
    assert counts == [np.sum(table["x_px"].to_numpy() < 15.5) for table in tables]
    assert any("region files have changed" in note for note in comparison.notes)

    atlas_path.unlink()
    assert set(compare_genotypes(tmp_path, runs[0]).tidy["region"]) == {"", "1", "2"}
    with pytest.raises(RancaError, match=r"atlas\.tif does not exist"):
        compare_genotypes(tmp_path, runs[0], measures="area_px")


@pytest.mark.parametrize(
    ("outside_counts", "expected_names"),
    [([29] * 3, ["mouse0", "mouse1", "mouse2"]), ([1, 12, 2], ["mouse1"]), ([11, 12, 13], [])],
)
def test_compare_flags_badly_fitting_atlas(tmp_path, outside_counts, expected_names):
    field = draw_discs((40, 40), [(y, x) for y in range(2, 40, 4) for x in range(2, 40, 4)], 1)
    for index, count in enumerate(outside_counts):
        atlas = (np.arange(100) >= count).reshape(10, 10).astype("u1")
        save_tiff(tmp_path / f"atlases/mouse{index}.tif", atlas)
    results = measure_fields(tmp_path, name_mice([field] * 3), regions=tmp_path / "atlases")
    flagged = compare_genotypes(tmp_path, results).flagged
    assert [(row["image"], row["flags"]) for row in flagged] == [
        (name, "poor atlas fit") for name in expected_names
    ]
    assert ["poor atlas fit" in row["flags"] for row in open_results(results).summary] == [
        count > 20 for count in outside_counts
    ]
    if len(expected_names) == 1:
        tidy = compare_genotypes(tmp_path, results, exclude_flagged=True).tidy
        assert set(tidy["unit"]) == {"m0", "m2"}


def test_compare_refuses_edited_labels_until_its_command_is_run(runs, tmp_path, run_cli):
    label_path = runs[1] / "mouse3_labels.tif"
    labels = tifffile.imread(label_path)
    tifffile.imwrite(label_path, np.where(labels > 15, 0, labels))
    with pytest.raises(RancaError, match=r"mouse3_labels\.tif was edited") as error_info:
        compare_genotypes(tmp_path, runs)
    assert run_cli(*shlex.split(str(error_info.value).split("`")[1])[1:])[0] == 0
    tidy = compare_genotypes(tmp_path, runs).tidy.set_index(["unit", "measure"])
    assert tidy.loc[("m3", "count"), "value"] == 15
    assert ("m3", "marker_1_percent") in tidy.index


def test_compare_refuses_edited_table_of_nuclei(runs, tmp_path):
    path = runs[1] / "mouse3_nuclei.csv"
    write_text(path, "\n".join(path.read_text().splitlines()[:-5]))
    with pytest.raises(RancaError, match="35 rows for 40 nuclei"):
        compare_genotypes(tmp_path, runs, measures="area_px")


def test_compare_names_missing_inputs(runs, tmp_path):
    (tmp_path / "images/mouse1.tif").unlink()

    def interrupt(record):
        record.summary = None if record.name == "mouse5" else record.summary

    def use_relative_path(record):
        record.absolute_input_path = ""

    update_records(runs[0], use_relative_path)
    update_records(runs[1], interrupt)
    notes = "\n".join(compare_genotypes(tmp_path, runs).notes)
    assert "unfinished, so they are missing from the comparison: mouse5" in notes
    assert "mouse5 (line 7)" in notes
    assert "moved or deleted: mouse1" in notes


def test_compare_paired_reports_only_complete_pairs(tmp_path):
    counts = {"sham": [30, 35, 40, 60, 62], "lesion": [41, 45, 52]}
    fields = name_mice([draw_field(count) for values in counts.values() for count in values])
    cells = [f"m{index + 1},{side}" for side in counts for index in range(len(counts[side]))]
    rows = [f"{name},{cell}" for name, cell in zip(fields, cells, strict=True)]
    sheet_path = write_sheet(tmp_path, "image,animal,side", rows)
    results = measure_fields(tmp_path, fields)
    comparison = compare(results, sheet_path, "side", tmp_path / "out", paired=True)
    row = get_test_row(comparison, "count")
    assert [row[name] for name in ("mean", "mean_reference", "n", "n_reference")] == [46, 35, 3, 3]
    assert row["change_percent"] == pytest.approx(31.43, abs=0.01)
    assert set(comparison.groups["n"]) == {3}
    assert "m4 (sham), m5 (sham)" in comparison.notes[0]


def test_compare_crosses_group_columns(runs, tmp_path, run_cli):
    cells = ["KO,F", "KO,M", "WT,F", "WT,M", "WT,M", "KO,M"]
    rows = [f"mouse{index},m{index},{cell}" for index, cell in enumerate(cells)]
    sheet_path = write_sheet(tmp_path, "image,animal,genotype,sex", rows)
    options = ["--by", "genotype", "--by", "sex", "--measure", "count", "-o", tmp_path / "out"]
    assert run_cli("compare", *runs, "--samples", sheet_path, *options)[0] == 0
    tests = read_csv_rows(tmp_path / "out/tests.csv")
    assert {row["group"] for row in tests} == {"KO, F", "KO, M", "WT, M"}
    assert {row["reference"] for row in tests} == {"WT, F"}
    comparison = compare(runs, sheet_path, ["genotype", "sex"], tmp_path / "out", reference="wt,m")
    assert set(comparison.tests["reference"]) == {"WT, M"}


def test_compare_keeps_case_of_genotypes(runs, tmp_path):
    rows = [f"mouse{index},m{index},{name}" for index, name in enumerate(["AA", "Aa", "aa"] * 2)]
    sheet_path = write_sheet(tmp_path, "image,animal,genotype", rows)
    tests = compare(runs, sheet_path, "genotype", tmp_path / "out", reference="aa").tests
    assert (set(tests["group"]), set(tests["reference"])) == ({"AA", "Aa"}, {"aa"})
    with pytest.raises(RancaError, match="one of 'AA', 'Aa', 'aa'"):
        compare(runs, sheet_path, "genotype", tmp_path / "out", reference="aA")


def test_compare_takes_no_word_of_a_name_as_a_well(tmp_path):
    names = ["ctrl_f1", "ctrl_f2", "drug_f3", "drug_f4"]
    fields = {name: draw_field(30 + index) for index, name in enumerate(names)}
    results = measure_fields(tmp_path, fields)
    sheet_path = write_sheet(tmp_path, "image,condition", [f"{name},{name[:4]}" for name in names])
    comparison = compare(results, sheet_path, "condition", tmp_path / "out")
    assert (comparison.unit, comparison.tests["p"].count()) == ("field", 0)
    rows = [f"{name},{name[:4]},{'B02' if name < 'd' else 'B03'}" for name in names]
    write_sheet(tmp_path, "image,condition,well", rows)
    tidy = compare(results, sheet_path, "condition", tmp_path / "out").tidy
    assert set(tidy["unit"]) == {"B02", "B03"}


def test_compare_names_input_that_could_not_be_opened(runs, tmp_path):
    path = write_text(tmp_path / "images/mouse9.tif", "truncated")
    with pytest.raises(RancaError):
        measure(path, runs[0], labels=tmp_path / "labels of wt")
    assert "from the comparison: mouse9.tif" in compare_genotypes(tmp_path, runs).notes[0]


def test_compare_merges_unicode_forms_of_group_name(runs, tmp_path):
    names = [unicodedata.normalize(form, "traité") for form in ("NFC", "NFD") * 3]
    rows = [f"mouse{index},m{index},{name}" for index, name in enumerate(names)]
    sheet_path = write_sheet(tmp_path, "image,animal,group", rows)
    groups = compare(runs, sheet_path, "group", tmp_path / "out").groups
    assert set(zip(groups["group"], groups["n"], strict=True)) == {("traité", 6)}


def test_compare_tests_only_named_measures_by_region(runs, tmp_path):
    atlas_path = save_tiff(tmp_path / "atlas.tif", HALVES_ATLAS)
    for run in runs:
        measure(run, markers="1=200", regions=atlas_path)
    names = ["marker_1_positive", "marker_1_density", "marker_1_nucleus", "area_um2", "area_mm2"]
    comparison = compare_genotypes(tmp_path, runs, measures=names)
    names[1] += "_per_mm2"
    assert comparison.tidy["measure"].unique().tolist() == names
    tidy = comparison.tidy
    values = tidy[(tidy["unit"] == "m4") & (tidy["region"] == "2")]["value"].tolist()
    table = open_results(runs[1])["mouse4"].table.to_pandas().query("region == 2")
    positive_count = table["marker_1_positive"].sum()
    area_mm2 = 32 * 64 * 0.0005**2
    means = table[["marker_1_nucleus", "area_um2"]].mean()
    assert values == pytest.approx([positive_count, positive_count / area_mm2, *means, area_mm2])
    stored_row = read_csv_rows(runs[1] / "mouse4_regions.csv")[1]
    assert float(stored_row[names[1]]) == pytest.approx(positive_count / area_mm2)

    [row] = (
        compare_genotypes(tmp_path, runs, measures="marker_1_percent").tests[:1].to_dict("records")
    )
    assert row["significant"]
    assert row["q"] <= 3 * row["p"] * (1 + 1e-9)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("area", "such as area_px, area_um2"),
        ("marker_2_percent", "one of .*marker_1_percent"),
        ("flags", "not a numeric column"),
        (3, "measures must be"),
    ],
)
def test_compare_rejects_unknown_measure(measured_mice, tmp_path, name, message):
    with pytest.raises(RancaError, match=message):
        compare_genotypes(tmp_path, measured_mice / "wt", measures=name)


def test_compare_separates_plates_that_repeat_a_site(tmp_path):
    fields = {f"assay_{well}_s1": draw_field(30) for well in ("B02", "B03")}
    results = [measure_fields(tmp_path, fields, f"run {name}", name) for name in ("day1", "day2")]
    sheet_path = write_sheet(tmp_path, "well,condition", ["B02,vehicle", "B03,drug"])
    tidy = compare(results, sheet_path, "condition", tmp_path / "out").tidy
    assert set(tidy["unit"]) == {"day1 B02", "day1 B03", "day2 B02", "day2 B03"}


SITES = [(well, site) for well in ("B02", "B03", "C02", "C03") for site in (1, 2)]


def compute_plate_tests(prefix, input_indices, run_indices):
    """Measure the same eight sites in these input and result directories, and compare them."""
    fields_by_run = {}
    for index, (well, site) in enumerate(SITES):
        field = draw_field(30 + 3 * index, 4 + 5 * index, gain=1 + index / 4)
        run = (f"run{run_indices[index]}", f"{prefix} {input_indices[index]}")
        fields_by_run.setdefault(run, {})[f"{prefix}_{well}_s{site}"] = field
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        results = [
            measure_fields(directory, fields, " of ".join(run), run[1], markers=1)
            for run, fields in fields_by_run.items()
        ]
        rows = ["B02,vehicle", "B03,vehicle", "C02,drug", "C03,drug"]
        sheet_path = write_sheet(directory, "well,condition", rows)
        return compare(results, sheet_path, "condition", directory / "out").tests


@pytest.fixture(scope="module")
def unsplit_tests():
    return compute_plate_tests("assay", [0] * len(SITES), [0] * len(SITES))


directory_indices = st.lists(st.integers(0, 1), min_size=len(SITES), max_size=len(SITES))


@settings(max_examples=4)
@given(st.from_regex(r"[a-z]{5,8}", fullmatch=True), directory_indices, directory_indices)
def test_compare_is_invariant_to_renaming_and_splitting(
    unsplit_tests, prefix, input_indices, run_indices
):
    assume(len({*input_indices}) + len({*run_indices}) > 2)
    assert set(unsplit_tests["n"]) == {2}
    tests = compute_plate_tests(prefix, input_indices, run_indices)
    pd.testing.assert_frame_equal(tests, unsplit_tests, rtol=1e-4)
