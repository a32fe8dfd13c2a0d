"""Automatic marker thresholds, measuring stored nuclei again, and the arguments of `segment`."""

import numpy as np
import pytest
import tifffile
from helpers import (
    create_measured_results,
    draw_discs,
    read_csv_rows,
    sample_grid_centres,
    save_tiff,
    simulate_culture,
    write_text,
)
from scipy.ndimage import gaussian_filter

import ranca_jax
from ranca_jax import RancaError, measure, open_results, segment, segment_files
from ranca_jax.simulate import simulate

MEASUREMENT_OPTIONS = {
    "markers": ["1", "0:ring=5"],
    "regions": np.array([[1, 2]]),
    "min_diameter": "8px",
    "min_confidence": 0.3,
    "exclude_border": True,
    "expand": 3,
}


def simulate_well(seed, positive_fraction, background=0, bleed_through=0.0):
    """Return an image with a nuclear and a marker channel, and its labels."""
    rng = np.random.default_rng(seed)
    _, labels = draw_discs((240, 240), sample_grid_centres(rng, (240, 240), 20), 6)
    count = labels.max()
    is_positive = np.r_[False, rng.permutation(count) < round(positive_fraction * count)]
    nuclear = np.r_[0, rng.lognormal(np.log(1500), 0.3, count)]
    marker = is_positive * rng.lognormal(np.log(600), 0.3, count + 1) + bleed_through * nuclear
    marker[1:] += background * rng.lognormal(0, 0.25, count)
    intensity = gaussian_filter(np.stack([nuclear[labels], marker[labels]]), (0, 1, 1))
    return rng.poisson(100 + intensity).astype("u2"), labels


def measure_positive_percents(directory, wells, **options):
    """Return each well's percentage of positive nuclei, and the first well's notes."""
    results = create_measured_results(directory, wells, channel=0, markers=1, **options)
    summary = open_results(results).summary
    return [row["marker_1_percent"] for row in summary], summary[0]["notes"]


@pytest.mark.parametrize(
    "artefacts",
    [{}, {"background": 60}, {"bleed_through": 0.05}, {"background": 40, "bleed_through": 0.05}],
)
def test_pooled_threshold_recovers_each_wells_positive_fraction(artefacts, tmp_path):
    fractions = (0, 0.02, 0.4, 0.95)
    wells = {
        f"A0{index + 1}": simulate_well(index, fraction, **artefacts)
        for index, fraction in enumerate(fractions)
    }
    percents, _ = measure_positive_percents(tmp_path, wells)
    assert percents == pytest.approx(np.multiply(fractions, 100), abs=1)


@pytest.mark.parametrize(
    ("fraction", "artefacts"), [(0, {}), (0, {"bleed_through": 0.05}), (0.02, {"background": 60})]
)
def test_threshold_of_single_well_recovers_positive_fraction(fraction, artefacts, tmp_path):
    wells = {"A01": simulate_well(0, fraction, **artefacts)}
    percents, _ = measure_positive_percents(tmp_path, wells)
    assert percents == pytest.approx([100 * fraction], abs=1)


def test_uniform_marker_gets_no_calls_without_negative_control(tmp_path):
    wells = {"A01": simulate_well(0, 0, background=200), "A02": simulate_well(1, 0, background=200)}
    percents, notes = measure_positive_percents(tmp_path / "a", wells)
    assert percents == [None, None] and "add a negative control" in notes
    sheet = write_text(tmp_path / "s.csv", "well,condition\nA1,No primary\nA2,treated\n")
    percents, _ = measure_positive_percents(tmp_path / "b", wells, samples=sheet)
    assert percents == pytest.approx([0, 0], abs=1)


@pytest.mark.parametrize("block", [None, (9, 100, 100)])
def test_measure_matches_segment_files_without_a_network(block, tissue, tmp_path, monkeypatch):
    marker = np.random.default_rng(0).poisson(100 + 400 * (tissue[1] % 2)).astype("u2")
    path = save_tiff(tmp_path / "v.tif", np.stack([tissue[0], marker]), "CZYX")
    direct = tmp_path / "direct"
    remeasured = tmp_path / "remeasured"
    [expected] = segment_files(path, direct, channel=0, block=block, **MEASUREMENT_OPTIONS)
    assert expected["left_out_border"] > 0
    segment_files(path, remeasured, channel=0, block=block)

    monkeypatch.delattr("ranca_jax.inference.predictor.run_first_pass")
    assert measure(remeasured, **MEASUREMENT_OPTIONS) == [expected]
    for name in ("v_nuclei.csv", "v_regions.csv", "v_labels.tif", "v_cells.tif"):
        assert (direct / name).read_bytes() == (remeasured / name).read_bytes()
    cells = tifffile.imread(remeasured / "v_cells.tif")
    labels = tifffile.imread(remeasured / "v_labels.tif")
    assert (cells[labels > 0] == labels[labels > 0]).all()
    assert np.count_nonzero(cells) > 1.5 * np.count_nonzero(labels)

    # Another threshold reuses the stored marker measurements.
    monkeypatch.delattr("ranca_jax.blockwise.jobs.measure_markers.MarkerJob.process_block")
    [row] = measure(remeasured, **MEASUREMENT_OPTIONS | {"markers": ["1=1e6", "0:ring=5"]})
    assert row["marker_1_positive"] == 0

    [unfiltered] = measure(remeasured)
    excluded_count = sum(count for name, count in expected.items() if name.startswith("left_out"))
    assert unfiltered["count"] == expected["count"] + excluded_count


def test_measure_uses_and_keeps_edited_label_image(culture_image, tmp_path):
    [row] = segment_files(save_tiff(tmp_path / "x.tif", culture_image[0]), tmp_path / "out")
    label_path = tmp_path / "out/x_labels.tif"
    labels = tifffile.imread(label_path)
    edited_bytes = save_tiff(label_path, labels * (labels > 3)).read_bytes()
    assert measure(tmp_path / "out")[0]["count"] == row["count"] - 3
    assert measure(tmp_path / "out", exclude_border=True)[0]["count"] < row["count"] - 3
    assert label_path.read_bytes() == edited_bytes


def test_measure_imports_cellpose_masks_from_the_image_directory(culture_image, tmp_path, run_cli):
    image, labels = culture_image
    directory = tmp_path / "in"
    save_tiff(directory / "x.tif", image)
    save_tiff(directory / "x_cp_masks.tif", labels * 7)
    status, _, _ = run_cli("measure", directory, "--labels", directory, "-o", tmp_path / "out")
    assert status == 0
    [row] = read_csv_rows(tmp_path / "out/summary.csv")
    assert int(row["count"]) == labels.max()


@pytest.mark.parametrize("is_3d", [False, True])
def test_segment_with_crop_finds_the_same_nuclei_as_without(is_3d):
    image = simulate((20, 160, 160), seed=3)[0] if is_3d else simulate_culture(700, 2)[0]
    crop = (slice(5, 15), slice(30, 130), slice(50, 150))[-image.ndim :]

    def get_centroids(result):
        return np.column_stack([result.table[f"{axis}_px"] for axis in "zyx"[-image.ndim :]])

    full_centroids = get_centroids(segment(image))
    crop_centroids = get_centroids(segment(image, crop=crop))
    start, stop = np.array([(axis_slice.start, axis_slice.stop) for axis_slice in crop]).T - 0.5
    is_inside = ((full_centroids >= start) & (full_centroids < stop)).all(1)
    assert sorted(crop_centroids.tolist()) == sorted(full_centroids[is_inside].tolist())
    assert len(crop_centroids) > 3


@pytest.mark.parametrize(
    "options",
    [
        {"model": 3},
        {"block": 0},
        {"markers": [None]},
        {"regions": 5},
        {"diameter": "wide"},
        {"region_names": {1: "a"}},
        {"progress": True},
        {"planes": 3},
        {"crop": "500:600,0:10"},
    ],
)
def test_segment_raises_ranca_error_on_invalid_argument(options, culture_image):
    with pytest.raises(RancaError):
        segment(culture_image[0], **options)


def test_public_api_exports_functions_and_result_attributes(culture_image):
    from matplotlib.figure import Figure

    expected_names = {"segment", "measure", "compare", "verify", "estimate", "open_results"}
    assert expected_names <= {*dir(ranca_jax)}
    steps = []
    result = segment(culture_image[0], voxel_size=0.5, progress=lambda *step: steps.append(step))
    assert steps
    assert result.voxel_size == (0.5, 0.5)
    assert len(result.table.to_pandas()) == result.count
    assert result.plot(ax=Figure().subplots()).get_title() == f"{result.count} nuclei"
