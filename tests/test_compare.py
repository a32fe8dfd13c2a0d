"""`ranca compare` and its group statistics."""

import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers import (
    create_measured_results,
    draw_discs,
    read_csv_rows,
    sample_grid_centres,
    save_tiff,
    write_text,
)
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from ranca_jax import RancaError, compare
from ranca_jax.analysis.group_statistics import compute_contrasts
from ranca_jax.analysis.pooling import pool_by_unit
from ranca_jax.io.text import decode_text

POSITIVE_FRACTIONS = {"control": 0.1, "<b>$drug$": 0.6}
WELL_GROUPS = {
    f"{row}0{column}": group
    for row, group in zip("BC", POSITIVE_FRACTIONS, strict=True)
    for column in (2, 3, 4)
}


class Plate(NamedTuple):
    result_directory: Path
    sheet_path: Path
    true_counts: dict[str, np.ndarray]  # (positive count, nucleus count) by well


@pytest.fixture(scope="module")
def plate(tmp_path_factory):
    """Six wells with two sites each. Site 2 of well B02 is empty, so it is flagged."""
    directory = tmp_path_factory.mktemp("plate")
    rng = np.random.default_rng(0)
    pairs = {}
    true_counts = {}
    for well, group in WELL_GROUPS.items():
        for site in (1, 2):
            probability = 0 if (well, site) == ("B02", 2) else 0.8
            centres = sample_grid_centres(rng, (96, 96), 12, probability)
            image, labels = draw_discs((96, 96), centres)
            is_positive = np.r_[False, rng.random(labels.max()) < POSITIVE_FRACTIONS[group]]
            channels = rng.poisson([image, 100 + 600 * is_positive[labels]]).astype("u2")
            pairs[f"plate_{well}_s{site}"] = channels, labels
            counts = np.array([is_positive.sum(), labels.max()])
            true_counts[well] = true_counts.get(well, 0) + counts
    sheet = "Well;Condition\n" + "".join(
        f"{well[0]}{well[2]};{group}\n" for well, group in reversed(WELL_GROUPS.items())
    )
    return Plate(
        create_measured_results(directory, pairs, channel=0, markers=1),
        write_text(directory / "sheet.csv", sheet),
        true_counts,
    )


def read_marker_rows(path):
    return [row for row in read_csv_rows(path) if row["measure"] == "marker_1_percent"]


def test_compare_uses_wells_as_units(plate, tmp_path, run_cli):
    result_directory, sheet_path, true_counts = plate
    exit_code, stdout, _ = run_cli(
        "compare", result_directory, "--samples", sheet_path, "--by", "condition", "-o", tmp_path
    )
    assert exit_code == 0
    assert "each well is a unit" in stdout
    assert "marker_1_percent" in stdout
    expected = {well: 100 * positive / total for well, (positive, total) in true_counts.items()}
    percents = {row["unit"]: float(row["value"]) for row in read_marker_rows(tmp_path / "tidy.csv")}
    assert percents == pytest.approx(expected, rel=1e-5)
    [test] = read_marker_rows(tmp_path / "tests.csv")
    assert (test["reference"], test["n"], test["significant"]) == ("control", "3", "True")
    assert float(test["low"]) < 50 < float(test["high"])
    assert [row["image"] for row in read_csv_rows(tmp_path / "flagged.csv")] == ["plate_B02_s2"]
    assert "&lt;b&gt;$drug$" in (tmp_path / "dots.svg").read_text()
    assert (tmp_path / "plate_marker_1_percent.svg").exists()


def test_compare_excludes_flagged_images(plate, tmp_path):
    result_directory, sheet_path, true_counts = plate
    tidy = compare(result_directory, sheet_path, "Condition", tmp_path, exclude_flagged=True).tidy
    counts = tidy[tidy["measure"] == "count_per_image"].set_index("unit")["value"]
    assert counts["B02"] == true_counts["B02"][1]
    assert counts["B03"] == true_counts["B03"][1] / 2


def test_comparison_page_escapes_group_names_and_loads_figures(plate, tmp_path, page):
    compare(plate.result_directory, plate.sheet_path, "condition", tmp_path)
    page.goto((tmp_path / "comparison.html").as_uri())
    assert "<b>$drug$" in page.inner_text("body")
    assert page.locator("b").count() == 0
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 3


def test_compare_does_not_overwrite_edited_table(plate, tmp_path):
    arguments = (plate.result_directory, plate.sheet_path, "condition", tmp_path)
    compare(*arguments)
    compare(*arguments, reference="<B>$drug$")
    write_text(tmp_path / "tidy.csv", "edited")
    with pytest.raises(RancaError, match=r"tidy\.csv is not as we wrote it"):
        compare(*arguments)
    assert (tmp_path / "tidy.csv").read_text() == "edited"


@pytest.mark.parametrize(
    ("options", "directory_count", "message"),
    [
        ({"by": "dose"}, 1, "has no column 'dose'"),
        ({"reference": "sham"}, 1, "not one of the groups"),
        ({"paired": True}, 1, "the same well in two groups"),
        ({}, 2, "count the same images twice"),
    ],
)
def test_compare_rejects_invalid_arguments(plate, tmp_path, options, directory_count, message):
    results = [plate.result_directory] * directory_count
    with pytest.raises(RancaError, match=message):
        compare(results, plate.sheet_path, out=tmp_path, **{"by": "condition"} | options)


def test_compare_runs_no_tests_without_wells_or_animals(tmp_path):
    rng = np.random.default_rng(1)
    pairs = {
        f"{group}{index}x": draw_discs((96, 96), sample_grid_centres(rng, (96, 96), 12, density))
        for group, density in (("few", 0.3), ("many", 0.9))
        for index in range(3)
    }
    sheet = "image,kind\n" + "".join(f"{name},{name[:-2]}\n" for name in pairs)
    sheet_path = write_text(tmp_path / "sheet.csv", sheet)
    result_directory = create_measured_results(tmp_path, pairs)
    comparison = compare(result_directory, sheet_path, "kind", tmp_path / "out")
    assert comparison.unit == "field"
    assert comparison.tests["p"].isna().all()
    assert "not independent" in comparison.notes[0]


def test_compare_counts_by_region_with_atlases_from_sample_sheet(tmp_path):
    """The images were measured without regions. One atlas is a flipped brainreg directory."""
    rng = np.random.default_rng(2)
    shape = (40, 80, 120)
    atlas = np.broadcast_to(np.repeat([2, 3, 4], 4), (4, 8, 12)).astype("u2")
    save_tiff(tmp_path / "atlas.tif", atlas, "ZYX")
    save_tiff(tmp_path / "brainreg/registered_atlas.tiff", atlas[..., ::-1], "ZYX")
    settings = {"orientation": "asl", "atlas": "none"}
    write_text(tmp_path / "brainreg/brainreg.json", json.dumps(settings))
    for axis, coordinates in enumerate(np.indices(atlas.shape, "f4")):
        save_tiff(tmp_path / f"brainreg/deformation_field_{axis}.tiff", coordinates / 10)
    names_path = write_text(
        tmp_path / "names.csv", "id,name,parent\n1,brain,\n2,=a,1\n3,b,1\n4,c,1\n"
    )
    brains = {}
    sheet = "image,animal,genotype,atlas\n"
    for index in range(10):
        is_knockout = index >= 5
        centres = sample_grid_centres(rng, shape, 6, 0.8)
        is_removed = is_knockout & (centres[:, 2] < 40) & (rng.random(len(centres)) < 0.3)
        brains[f"mouse{index}x"] = draw_discs(shape, centres[~is_removed], 1)
        genotype = "KO" if is_knockout else "WT"
        sheet += f"mouse{index}x.tif,m{index},{genotype},{'atlas.tif' if index else 'brainreg'}\n"
    true_counts = {name: labels.max() for name, (_, labels) in brains.items()}
    result_directory = create_measured_results(tmp_path, brains, voxel_size=(10, 10, 10))
    sheet_path = write_text(tmp_path / "sheet.csv", sheet)
    output_directory = tmp_path / "out"

    tests = compare(
        result_directory, sheet_path, "genotype", output_directory, region_names=names_path
    ).tests

    tests = tests[tests["measure"] == "density_per_mm3"].set_index("region_name")
    assert tests["significant"][["=a", "b", "c"]].tolist() == [True, False, False]
    assert tests["change_percent"]["=a"] == pytest.approx(-30, abs=5)
    region_rows = {
        (row["region_name"], row["measure"]): row
        for row in read_csv_rows(output_directory / "regions_by_animal.csv")
    }
    assert float(region_rows["brain", "count"]["m3"]) == true_counts["mouse3x"]
    assert ("'=a", "count") in region_rows
    assert (output_directory / "atlas_density_per_mm3_KO_against_WT.svg").exists()
    density = tifffile.imread(output_directory / "viewers/mouse0x_density.tif")
    assert density.shape == atlas.shape
    assert density.sum() * 0.1**3 == pytest.approx(true_counts["mouse0x"])
    point_table = pd.read_csv(output_directory / "viewers/mouse0x_points.csv")
    grid_points = point_table[["axis-0", "axis-1", "axis-2"]].to_numpy()
    flipped_indices = np.floor(grid_points + 0.5)
    points_um = np.load(output_directory / "viewers/mouse0x_points.npy")
    assert points_um == pytest.approx(100 * flipped_indices, rel=1e-5)


def build_unit_table(reference_values, treated_values):
    rows = [
        (group, unit, value)
        for group, values in (("reference", reference_values), ("treated", treated_values))
        for unit, value in enumerate(values)
    ]
    table = pd.DataFrame(rows, columns=["group", "unit", "value"])
    return table.assign(
        time="", region="", side="", measure="count", nuclei=100, noise=1e-9, size=1
    )


group_values = st.lists(st.integers(1, 1000), min_size=4, max_size=4, unique=True)


@given(group_values, group_values, st.booleans())
def test_compute_contrasts_matches_scipy_t_tests(reference_values, treated_values, paired):
    treated_values = np.add(treated_values, [0.1, 0.3, 0.2, 0.7])
    units = build_unit_table(reference_values, treated_values)
    [row] = compute_contrasts(units, "reference", paired).to_dict("records")
    expected = (
        stats.ttest_rel(treated_values, reference_values)
        if paired
        else stats.ttest_ind(treated_values, reference_values, equal_var=False)
    )
    assert (row["p"], row["low"], row["high"]) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )
    # Fieller's limits are the ratios at which the same test is just significant.
    for change_percent in (row["change_low"], row["change_high"]):
        if change_percent > -100:
            scaled_values = np.multiply(reference_values, 1 + change_percent / 100)
            test = stats.ttest_rel if paired else partial(stats.ttest_ind, equal_var=False)
            statistic = abs(test(treated_values, scaled_values).statistic)
            assert statistic == pytest.approx(stats.t.ppf(0.975, expected.df), rel=1e-4)


def simulate_significant_regions(rng, region_sizes, loss_fraction):
    """Return the significant regions where five of ten animals lose nuclei in region 0.

    Animals vary by 15% overall, and each of their regions by a further 6%.
    """
    animal_factors = rng.lognormal(0, 0.15, (10, 1))
    means = region_sizes * animal_factors * rng.lognormal(0, 0.06, (10, len(region_sizes)))
    means[5:, 0] *= 1 - loss_fraction
    animals, regions = np.indices(means.shape).reshape(2, -1)
    counts = rng.poisson(means).ravel()
    terms = pd.DataFrame(
        {
            "unit": animals,
            "group": np.where(animals < 5, "reference", "treated"),
            "region": regions.astype(str),
            "count": counts,
            "size": region_sizes[regions],
            "numerator density_per_px": counts,
            "denominator density_per_px": region_sizes[regions],
        }
    ).assign(time="", side="", images=1)
    tests = compute_contrasts(pool_by_unit(terms), "reference")
    return set(tests.loc[tests["significant"], "region"])


def test_compute_contrasts_controls_false_discoveries_and_detects_true_loss():
    rng = np.random.default_rng(3)
    region_sizes = np.r_[3000, rng.lognormal(5, 2, 99)]
    assert sum(bool(simulate_significant_regions(rng, region_sizes, 0)) for _ in range(40)) <= 4
    assert sum("0" in simulate_significant_regions(rng, region_sizes, 0.3) for _ in range(10)) >= 7


@given(st.text(st.characters(categories=["L", "N", "S"]), min_size=1, max_size=8))
@example("锄堕煎粳")
def test_decode_text_round_trips_unicode_encodings(name):
    text = f"image,condition\na.tif,{name}\nb.tif,drug é\n"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert decode_text(text.encode(encoding)) == text
