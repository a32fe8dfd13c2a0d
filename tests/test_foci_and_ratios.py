"""Foci, nuclear to cytoplasmic ratios and the AnnData export, on imported labels."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
from helpers import draw_discs, read_csv_rows, save_tiff
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree
from study_helpers import compare_genotypes, get_test_row, measure_fields, name_mice, write_sheet

from eval.synthetic_channels import FociStyle, draw_foci, draw_translocation
from ranca_jax import RancaError, compare, measure, open_results, segment
from ranca_jax.measurement.spot_curvature import (
    compute_derivatives,
    create_derivative_kernels,
    is_concave,
)
from ranca_jax.measurement.spots import create_spot_filter, detect_spots
from ranca_jax.options import SpotChannel, parse_options
from ranca_jax.run_length import RunLengthLabels

CLEAR_FOCI = FociStyle(max_count=6, snr=10, min_distance_px=6)


@pytest.fixture(autouse=True)
def skip_comparison_figures(monkeypatch):
    for name in ("add_plots", "add_maps"):
        monkeypatch.setattr(f"ranca_jax.report.study_figures.StudyFigures.{name}", lambda *_: None)


def draw_nuclei(row_count=3, step=36, radius=13, plane_count=1):
    """Return a (z, y, x) image and its labels, with a square grid of discs or cylinders."""
    centres = step * (np.array(list(np.ndindex(row_count, row_count))) + 0.5)
    image, labels = draw_discs((step * row_count,) * 2, centres, radius)
    is_inside = np.pad(np.ones((plane_count, 1, 1), int), [(2 * (plane_count > 1),), (0,), (0,)])
    return np.maximum(image * is_inside, 100), labels * is_inside


def create_field(image, labels, channel):
    return np.stack([image, channel]).astype("u2").squeeze(), labels.squeeze()


def draw_foci_field(seed, style=CLEAR_FOCI, **layout):
    """Return a field for `measure_fields`, and a row (label, z, y, x) for each focus."""
    image, labels = draw_nuclei(**layout)
    channel, truth = draw_foci(np.random.default_rng(seed), labels, style)
    return create_field(image, labels, channel), truth


def draw_ratio_field(seed, ratio, coverage, **options):
    image, labels = draw_nuclei(4, step=40, radius=8)
    rng = np.random.default_rng(seed)
    channel = draw_translocation(rng, labels, np.full(16, ratio), coverage, **options)
    return create_field(image, labels, channel)


def measure_field(directory, field, **options):
    return open_results(measure_fields(directory, {"a": field}, **options))["a"]


def get_column(image, name):
    return next(image.iter_column_chunks())[name]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("GFP", ("GFP", None)), (1, ("1", None)), ("gH2AX=12,5", ("gH2AX", 12.5))],
)
def test_parse_options_reads_spots(text, expected):
    assert parse_options(spots=text).spots == (
        SpotChannel(channel=expected[0], threshold=expected[1]),
    )


@pytest.mark.parametrize("spots", ["GFP=-1", "GFP=high", "GFP=nan", ["GFP", "GFP=3"]])
def test_parse_options_rejects_invalid_spots(spots):
    with pytest.raises(RancaError, match="spots"):
        parse_options(spots=spots)


@pytest.mark.parametrize("plane_count", [1, 7])
def test_measure_writes_counts_positions_and_intensities_of_foci(tmp_path, plane_count):
    field, truth = draw_foci_field(0, plane_count=plane_count)
    image = measure_field(tmp_path, field, spots=1, voxel_size=(1.5, 0.5, 0.5))
    expected_counts = np.bincount(truth[:, 0].astype(int), minlength=10)[1:]
    assert get_column(image, "spots_1_count").tolist() == expected_counts.tolist()
    spots = image.spots.to_pandas()
    axes = ["z_px", "y_px", "x_px"][plane_count == 1 :]
    distances, indices = KDTree(truth[:, -len(axes) :]).query(spots[axes])
    assert distances.max() < 1
    assert spots["nucleus_id"].tolist() == truth[indices, 0].tolist()
    assert np.allclose(spots["x_um"], spots["x_px"] / 2)
    height = 10 * np.sqrt(229)
    expected_total = 2 * np.pi * 1.2**2 * height * (1 if plane_count == 1 else 0.8 * 2.507)
    assert spots["total_intensity"].median() == pytest.approx(expected_total, rel=0.2)
    assert spots["intensity"].min() > image.summary["spots_1_threshold"] > 0
    assert image.summary["spots_1_total"] == len(truth)
    report = (tmp_path / "results/report.html").read_text("utf-8")
    assert f"Channel 1 has {len(truth)} foci" in report and "circled in magenta" in report


def test_faint_foci_total_within_5_percent_and_none_in_control(tmp_path):
    treated, truth = draw_foci_field(1, FociStyle(), row_count=8)
    control, _ = draw_foci_field(2, FociStyle(max_count=0), row_count=8)
    results = open_results(measure_fields(tmp_path, {"a": treated, "b": control}, spots=1))
    first, second = results.summary
    assert first["spots_1_threshold"] == second["spots_1_threshold"]
    assert first["spots_1_total"] == pytest.approx(len(truth), rel=0.05)
    assert second["spots_1_per_nucleus"] < 0.05


@given(st.lists(st.integers(-9, 9), min_size=6, max_size=6), st.booleans())
def test_is_concave_matches_eigenvalues_of_quadratic_image(coefficients, is_2d):
    hessian = np.zeros((3, 3))
    hessian[np.triu_indices(3)] = coefficients
    hessian += hessian.T
    offsets = np.moveaxis(np.indices((9, 9, 9)) - 4, 0, -1)
    image = (0.5 * (offsets @ hessian * offsets).sum(-1)).astype("f4")
    image = image[4:5] if is_2d else image
    kernels = create_derivative_kernels(0 if is_2d else 1, 1)
    derivatives = compute_derivatives(image, np.array([len(image) // 2, 4.0, 4.0]), kernels)
    curvatures = np.linalg.eigvalsh(-hessian[is_2d:, is_2d:])
    assert is_concave(derivatives, curvatures.min() - 0.1, is_2d)
    assert not is_concave(derivatives, curvatures.min() + 0.1, is_2d)


def test_threshold_rises_above_uneven_staining(tmp_path):
    field, _ = draw_foci_field(3, FociStyle(max_count=0, texture=0.1), row_count=6)
    summary = measure_field(tmp_path, field, spots=1).summary
    assert summary["spots_1_per_nucleus"] < 0.3 and "uneven" in summary["notes"]


def test_measure_applies_new_threshold_and_filter_without_input(tmp_path, run_cli):
    field, _ = draw_foci_field(4, CLEAR_FOCI._replace(brightness_spread=0.3))
    intensities = measure_field(tmp_path, field, spots=1).spots["intensity"].to_numpy()
    (tmp_path / "images/a.tif").unlink()
    threshold = round(float(np.median(intensities)), 1) + 0.05
    status, stdout, _ = run_cli("measure", tmp_path / "results", "--spots", f"1={threshold}")
    assert status == 0 and "foci per nucleus in channel 1" in stdout
    assert len(read_csv_rows(tmp_path / "results/a_spots.csv")) == (intensities > threshold).sum()
    [row] = measure(tmp_path / "results", spots=1, min_diameter=99)
    assert (row["spots_1_total"], row["spots_1_per_nucleus"]) == (0, None)
    measure(tmp_path / "results")
    assert not (tmp_path / "results/a_spots.csv").exists()


def test_measure_names_missing_channel_of_foci(tmp_path):
    with pytest.raises(RancaError, match="no channels that match 'GFP'"):
        measure_field(tmp_path, draw_foci_field(0)[0], spots="GFP")


@settings(max_examples=20)
@given(
    shape=st.tuples(st.integers(1, 4), st.integers(1, 24), st.integers(1, 24)),
    label_count=st.integers(1, 2),
    amplitude=st.sampled_from([0, 1, 1e4]),
)
def test_detect_spots_stays_inside_any_image(shape, label_count, amplitude):
    rng = np.random.default_rng(0)
    labels = np.ones(shape, int) + np.arange(shape[2]) * label_count // shape[2]
    image = amplitude * rng.exponential(size=shape) ** 3
    spot_filter = create_spot_filter(shape[0] == 1, None)
    rows = detect_spots(image, RunLengthLabels.from_labels(labels), labels.max(), 30, spot_filter)
    is_spot = np.isfinite(rows["intensity"])
    assert (~is_spot).sum() == labels.max() and (amplitude or not is_spot.any())
    for axis, length in zip("zyx", shape, strict=True):
        assert all(0 <= position <= length - 1 for position in rows[f"{axis}_px"][is_spot])


def test_segment_finds_same_foci_and_ratios_in_blocks(culture_image):
    image, labels = (array[None] for array in culture_image)
    rng = np.random.default_rng(0)
    foci, _ = draw_foci(rng, labels, CLEAR_FOCI)
    protein = draw_translocation(rng, labels, np.full(labels.max(), 2), 0.7)
    options = {"axes": "CYX", "channel": 0, "spots": 1, "markers": 2}
    whole, blocked = (
        segment(np.concatenate([image, foci, protein]), block=block, **options)
        for block in (None, (1, 128, 128))
    )
    assert whole.spot_summary == blocked.spot_summary
    assert whole.spot_summary["spots_1_total"] == len(whole.spots) > whole.count
    assert whole.markers["marker_2_median_ratio"] == pytest.approx(2, rel=0.1)
    for name in ("spots_1_count", "spots_1_intensity", "marker_2_ratio", "marker_2_ring"):
        first, second = (
            result.table.to_pandas().sort_values(["y_px", "x_px"])[name]
            for result in (whole, blocked)
        )
        np.testing.assert_allclose(first, second, rtol=1e-5)


@pytest.mark.parametrize(("ratio", "coverage"), [(0.5, 0.5), (4, 0.5), (0.5, 0.95), (4, 0.95)])
def test_ratio_reads_within_10_percent(tmp_path, ratio, coverage):
    image = measure_field(tmp_path, draw_ratio_field(0, ratio, coverage), markers="1=50")
    np.testing.assert_allclose(get_column(image, "marker_1_ratio"), ratio, rtol=0.1)
    assert (get_column(image, "marker_1_ring") > 100).all()
    assert image.summary["marker_1_outside"] == pytest.approx(120, abs=10)  # blurred thin gaps


def test_ratio_ignores_zero_padding(tmp_path):
    image, labels = draw_ratio_field(0, 3, 0.5)
    field = np.pad(image, [(0,), (12,), (12,)]), np.pad(labels, 12)
    ratios = get_column(measure_field(tmp_path, field, markers="1=50"), "marker_1_ratio")
    np.testing.assert_allclose(ratios, 3, rtol=0.1)


def test_ratio_is_blank_where_cytoplasm_is_within_noise(tmp_path):
    field, _ = draw_foci_field(0, step=60)
    measure_field(tmp_path, field, markers="1=50")
    rows = read_csv_rows(tmp_path / "results/a_nuclei.csv")
    assert [row["marker_1_ratio"] for row in rows] == [""] * 9


def test_fully_covered_image_takes_background_from_run_or_has_no_ratio(tmp_path):
    covered = draw_ratio_field(1, 3, 1)
    alone = measure_field(tmp_path, covered, run="alone", markers="1=50")
    assert np.isnan(get_column(alone, "marker_1_ratio")).all()
    assert "no nuclear to cytoplasmic ratio" in alone.summary["notes"]
    fields = {"a": covered, "b": draw_ratio_field(2, 1, 0.5)}
    image = open_results(measure_fields(tmp_path, fields, markers="1=50"))["a"]
    np.testing.assert_allclose(get_column(image, "marker_1_ratio"), 3, rtol=0.1)
    assert "other images" in image.summary["notes"]


def test_compare_takes_ratio(tmp_path):
    fields = [draw_ratio_field(seed, 1 if seed < 3 else 3, 0.5) for seed in range(6)]
    results = measure_fields(tmp_path, name_mice(fields), markers="1=50")
    comparison = compare_genotypes(tmp_path, results, measures="marker_1_ratio")
    row = get_test_row(comparison, "marker_1_ratio")
    assert [row["mean_reference"], row["mean"]] == pytest.approx([1, 3], rel=0.05)
    assert row["significant"]


def test_compare_counts_foci_of_separate_runs_with_one_threshold(tmp_path):
    style = CLEAR_FOCI._replace(min_count=3, brightness_spread=0.3)
    fields = [draw_foci_field(seed, style, row_count=2)[0] for seed in range(3)]
    runs = [
        measure_fields(tmp_path, name_mice(fields), "wt", spots=1),
        measure_fields(tmp_path, name_mice(fields, 3), "ko", spots="1=75"),
    ]
    means = [np.mean([r["spots_1_per_nucleus"] for r in open_results(p).summary]) for p in runs]
    assert means[0] > means[1] > 0
    comparison = compare_genotypes(tmp_path, runs, measures="spots_1_count")
    row = get_test_row(comparison, "spots_1_count")
    assert [row["mean_reference"], row["mean"]] == pytest.approx([means[1]] * 2)
    assert any("the highest, 75" in note for note in comparison.notes)
    with pytest.raises(RancaError, match="use --measure spots_1_count"):
        compare_genotypes(tmp_path, runs, measures="spots_1_total")


def test_compare_refuses_rings_of_two_releases_until_measured_again(tmp_path):
    with tarfile.open(Path(__file__).parent / "released/0.2.0.tar.gz") as archive:
        archive.extractall(tmp_path / "old", filter="data")
    old = tmp_path / "old/results"
    new = measure_fields(tmp_path, {"new": draw_ratio_field(0, 2, 0.5)}, markers="1")
    record_path = new / ".ranca/new.record.json"
    model_hash = open_results(old)["A01"].summary["model"]
    record_path.write_text(record_path.read_text().replace("given labels", model_hash))
    for path in old.glob(".ranca/volume*.json"):  # it has no marker channel
        path.unlink()
    rows = ["A01,m1,a,old/atlas.tif", "new,m2,b,"]
    sheet = write_sheet(tmp_path, "image,animal,group,atlas", rows)
    arguments = ([old, new], sheet, "group", tmp_path / "out")
    with pytest.raises(RancaError, match=r"background of the rings.*before release 0\.3\.0"):
        compare(*arguments, measures="marker_1_ring")
    assert len(compare(*arguments, measures="marker_1_nucleus").tests)
    measure(old, markers="1")
    assert len(compare(*arguments, measures="marker_1_ring").tests)


@pytest.mark.parametrize(("plane_count", "min_diameter"), [(1, None), (3, None), (1, 99)])
def test_anndata_reads_export(tmp_path, plane_count, min_diameter):
    anndata = pytest.importorskip("anndata")
    field, _ = draw_foci_field(0, plane_count=plane_count)
    sheet = write_sheet(tmp_path, "image,dose (mg/kg)", ["a,é10"])
    options = {"markers": 1, "spots": 1, "samples": sheet, "min_diameter": min_diameter}
    image = measure_field(tmp_path, field, anndata=True, voxel_size=(2, 0.5, 0.5), **options)
    data = anndata.read_h5ad(tmp_path / "results/a_nuclei.h5ad")
    columns = next(image.iter_column_chunks())
    assert data.obs_names.tolist() == [f"a_{label_id}" for label_id in columns["id"]]
    assert {"spots_1_count", "marker_1_ratio", "ovality"} <= {*data.var_names}
    assert {*data.var_names, *data.obs} >= {*columns}
    for index, name in enumerate(data.var_names):
        np.testing.assert_allclose(data.X[:, index], columns[name], rtol=1e-6)
    names = ["x_um", "y_um", "z_um"][: field[1].ndim]
    np.testing.assert_allclose(data.obsm["spatial"].T, [columns[n] for n in names], rtol=1e-6)
    assert data.obs["dose (mg_kg)"].tolist() == ["é10"] * image.count


def test_anndata_without_extra_fails_before_measuring(tmp_path, monkeypatch, run_cli):
    monkeypatch.setattr("ranca_jax.io.write.anndata_files.find_spec", lambda name: None)
    image_path = save_tiff(tmp_path / "a.tif", draw_nuclei()[0][0].astype("u2"))
    status, _, stderr = run_cli("segment", image_path, "-o", tmp_path / "out", "--anndata")
    assert status == 1 and '".[anndata]"' in stderr
    assert not list(tmp_path.glob("out/.ranca/*.work/blocks"))
