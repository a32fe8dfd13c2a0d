"""Edits of a label image, and saved corrections, change the count as the user meant."""

import shutil
from itertools import count

import numpy as np
import pytest
import tifffile
import zarr
from helpers import (
    count_differing_nuclei,
    create_measured_results,
    draw_discs,
    read_csv_rows,
    save_tiff,
    write_text,
)
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from skimage.measure import label
from test_backward_compatibility import extract_release
from test_result_directory import kill_at_rename, simulate_image

from ranca_jax import (
    RancaError,
    compare,
    measure,
    measure_corrections,
    open_results,
    save_corrections,
    segment_files,
)
from ranca_jax.blockwise.corrections.intervals import Intervals
from ranca_jax.blockwise.jobs import import_labels
from ranca_jax.finetuning.corrections import find_corrected_images
from ranca_jax.run_length import RunLengthLabels

# Nuclei 1 and 2 touch the border, and 5 touches 6.
CENTRES = [(2, 20), (30, 2), (20, 20), (20, 50), (44, 30), (44, 39)]
IMAGE, LABELS = draw_discs((64, 96), CENTRES, 6)


@pytest.fixture
def results(tmp_path):
    return create_measured_results(tmp_path, {"x": (IMAGE, LABELS)})


def edit_label_file(results, edit):
    labels = tifffile.imread(results / "x_labels.tif")
    edit(labels)
    return save_tiff(results / "x_labels.tif", labels).read_bytes()


def edit_saved_labels(results, edit):
    image = open_results(results)["x"]
    labels = image.labels[:].copy()
    edit(labels)
    save_corrections(image, labels)


def assert_labels_match_table(results, name="x"):
    image = open_results(results)[name]
    ids, sizes = np.unique(image.labels[:], return_counts=True)
    table = image.table.sort_by("id")
    assert table["id"].to_pylist() == ids[1:].tolist()
    assert table["area_px" if image.labels.ndim == 2 else "volume_px"].to_pylist() == [*sizes[1:]]
    assert image.count == len(table)


def erase_column(labels):
    labels[10:30, 20] = 0


def erase_diagonal(labels):
    labels[np.arange(12, 29), np.arange(12, 29)] = 0


def paint_three(label_id):
    def paint(labels):
        for y in (5, 25, 45):
            labels[y : y + 8, 75:83] = label_id

    return paint


def merge_touching(labels):
    labels[labels == 6] = 5


def delete_nucleus(labels):
    labels[14:27, 44:57] = 0


def delete_all_but_a_speck(labels):
    labels[15:27, 44:57] = 0


def delete_everything(labels):
    labels[:] = 0


@given(arrays(np.int32, (3, 4, 6), elements=st.integers(0, 2)))
def test_label_components_matches_scikit_image(labels):
    intervals = Intervals.from_runs(RunLengthLabels.from_labels(labels), labels.shape)
    components = np.zeros_like(labels)
    values = intervals.label_components(labels.shape) + 1
    intervals._replace(values=values).to_runs(labels.shape).rasterize(components)
    assert count_differing_nuclei(components, label(labels, connectivity=1)) == 0


@pytest.mark.parametrize("apply_edit", [edit_label_file, edit_saved_labels])
@pytest.mark.parametrize(
    ("edit", "expected_count"),
    [
        (erase_column, 7),
        (erase_diagonal, 7),
        (paint_three(65535), 9),
        (paint_three(1), 9),
        (merge_touching, 5),
        (delete_all_but_a_speck, 5),
        (delete_everything, 0),
    ],
)
def test_edit_changes_count_and_keeps_other_ids(apply_edit, edit, expected_count, results):
    edited_bytes = apply_edit(results, edit)
    assert measure(results)[0]["count"] == expected_count
    assert_labels_match_table(results)
    labels = open_results(results)["x"].labels[:]
    assert not expected_count or ((labels == 1) == (LABELS == 1)).all()
    assert not edited_bytes or edited_bytes in [p.read_bytes() for p in results.rglob("*.tif")]
    assert measure(results)[0]["count"] == expected_count


def test_saving_the_same_edited_file_again_keeps_the_count(results):
    edited_bytes = edit_label_file(results, erase_column)
    measure(results)
    (results / "x_labels.tif").write_bytes(edited_bytes)
    assert measure(results)[0]["count"] == 7
    assert_labels_match_table(results)


@pytest.mark.parametrize("apply_edit", [edit_label_file, edit_saved_labels])
def test_filtered_nuclei_survive_successive_edits(apply_edit, results):
    measure(results, exclude_border=True)
    apply_edit(results, delete_nucleus)
    assert measure(results, exclude_border=True)[0]["count"] == 3
    apply_edit(results, merge_touching)
    [row] = measure_corrections(results)
    assert (row["count"], row["left_out_border"]) == (2, 2)
    assert measure(results)[0]["count"] == 4
    assert_labels_match_table(results)


def test_filtered_nucleus_that_the_edited_file_shows_can_be_deleted(results):
    edit_label_file(results, delete_nucleus)
    measure(results, exclude_border=True)
    measure(results)
    edit_label_file(results, merge_touching)
    measure(results, exclude_border=True)
    edit_label_file(results, lambda labels: np.putmask(labels, labels == 1, 0))
    assert measure(results)[0]["count"] == 3


def test_nucleus_painted_over_a_filtered_one_replaces_it(results):
    measure(results, exclude_border=True)
    edit_label_file(results, lambda labels: labels[1:7, 17:24].fill(50))
    assert measure(results)[0]["count"] == 6
    assert_labels_match_table(results)


def test_unedited_disconnected_label_stays_one_nucleus(tmp_path):
    results = create_measured_results(tmp_path, {"x": (IMAGE, np.where(LABELS == 2, 1, LABELS))})
    edit_label_file(results, delete_nucleus)
    assert measure(results)[0]["count"] == 4


@pytest.mark.slow
def test_segmented_result_keeps_scores_and_corrections(tmp_path):
    path = save_tiff(tmp_path / "x.tif", simulate_image(0))
    results = tmp_path / "out"
    options = {"fast": True, "exclude_border": True, "crop": "8:,:"}
    [row] = segment_files(path, results, **options)
    table = open_results(results)["x"].table
    edit_saved_labels(results, lambda labels: np.putmask(labels, labels == 1, 0))
    with pytest.raises(RancaError, match="would discard the corrections"):
        segment_files(path, results, **options)
    [corrected] = measure_corrections(results)
    assert open_results(results)["x"].table == table[1:]
    assert corrected["diameter_px"] == row["diameter_px"] and "corrected" in corrected["notes"]
    assert segment_files(path, results, **options) == [corrected]
    assert measure(results)[0]["count"] == row["count"] + row["left_out_border"] - 1
    assert segment_files(path, results, overwrite=True, **options) == [row]


def test_measure_corrections_keeps_options_and_compare_waits_for_it(tmp_path):
    sheet = write_text(tmp_path / "s.csv", "image,animal,group\nx,m1,WT\ny,m2,KO\n")
    regions = save_tiff(tmp_path / "atlas.tif", np.array([[1, 1, 2]] * 2, "u1"))
    pairs = dict.fromkeys("xy", (IMAGE, LABELS))
    results = create_measured_results(
        tmp_path, pairs, samples=sheet, regions=regions, markers="0=9"
    )
    assert measure_corrections(results) == []
    edit_saved_labels(results, paint_three(7))
    with pytest.raises(RancaError, match="x has saved corrections"):
        compare(results, sheet, "group", tmp_path / "comparison")
    with pytest.raises(RancaError, match="x has saved corrections"):
        find_corrected_images(open_results(results))
    row = measure_corrections(results)[0]
    assert find_corrected_images(open_results(results))[0].labels[:].max() == 9
    assert (row["count"], row["group"], row["marker_0_positive"]) == (9, "WT", 6)
    counts = {row["id"]: row["count"] for row in read_csv_rows(results / "x_regions.csv")}
    assert (counts["1"], counts["2"]) == ("6", "3")
    edit_saved_labels(results, merge_touching)
    sheet.unlink()
    with pytest.raises(RancaError, match=r"--samples .*s\.csv, which cannot be found"):
        measure_corrections(results)


@pytest.mark.parametrize("edits_zarr_store", [False, True])
def test_corrections_across_blocks_match_a_fresh_import(edits_zarr_store, tmp_path, monkeypatch):
    monkeypatch.setattr("ranca_jax.blockwise.input_image.IN_MEMORY_VOXELS", 1000)
    monkeypatch.setattr("ranca_jax.results.corrections._CHUNK_SHAPE", (4, 16, 16))
    monkeypatch.setattr(import_labels, "_BLOCK_SHAPE_3D", (12, 24, 24))
    monkeypatch.setattr(import_labels, "_HALO_3D", (8, 8, 8))
    monkeypatch.setattr(import_labels, "MAX_WINDOW_VOXELS", 6 * 24 * 24)
    centres = [(4, 8, 8), (8, 24, 24), (4, 40, 20), (4, 40, 26), (8, 8, 60)]
    image, labels = draw_discs((12, 48, 72), centres, 3)
    results = create_measured_results(tmp_path, {"x": (image, labels)}, markers="0=9")
    edited = np.where(labels == 4, 3, labels)
    edited[:, 24, 16:32] = 0
    edited[1, 16, 2:70] = 5  # longer than the halo, and with the id of a distant nucleus
    if edits_zarr_store:
        zarr.open_array(results / "x_labels.ome.zarr/0")[:] = edited
    else:
        save_corrections(open_results(results)["x"], edited[1:, 16:], (1, 16, 0))
        assert len(list(results.glob(".ranca/x.work/corrections/*/*"))) == 9
    assert measure_corrections(results)[0]["count"] == 6
    assert_labels_match_table(results)

    monkeypatch.undo()
    pairs = {"x": (image, label(edited, connectivity=1))}
    expected = open_results(create_measured_results(tmp_path / "fresh", pairs, markers="0=9"))["x"]
    order = [(name, "ascending") for name in ("z_px", "y_px", "x_px")]
    actual_table = open_results(results)["x"].table.sort_by(order)
    expected_table = expected.table.sort_by(order)
    for name in {*expected_table.column_names} - {"id"}:
        assert actual_table[name].to_pylist() == pytest.approx(expected_table[name].to_pylist())


@pytest.mark.slow
def test_measure_killed_at_any_rename_loses_no_correction(results, tmp_path):
    edit_saved_labels(results, paint_three(1))
    edited_bytes = edit_label_file(results, erase_column)
    for rename_index in count():
        copy = shutil.copytree(results, tmp_path / str(rename_index))
        rows = None
        with kill_at_rename(rename_index):
            rows = measure(copy)
        assert measure(copy)[0]["count"] == 10
        assert_labels_match_table(copy)
        assert edited_bytes in [path.read_bytes() for path in copy.rglob("*.tif")]
        if rows:
            break
    assert rename_index > 5


def test_edited_table_stops_corrections_before_anything_changes(results):
    edit_saved_labels(results, erase_column)
    write_text(results / "x_nuclei.csv", "notes")
    with pytest.raises(RancaError, match=r"x_nuclei\.csv is not as we wrote it"):
        measure(results)
    assert open_results(results)["x"].count == 6
    assert measure(results, overwrite=True)[0]["count"] == 7


def test_save_corrections_refuses_labels_that_were_written_again(results):
    image = open_results(results)["x"]
    measure(results, exclude_border=True)
    with pytest.raises(RancaError, match="open them again"):
        save_corrections(image, LABELS)


@pytest.mark.parametrize(
    ("labels", "origin"),
    [
        (LABELS[1:], None),
        (LABELS, (1, 0)),
        (LABELS, (0, 0, 0)),
        (-LABELS, None),
        (LABELS / 2, None),
    ],
)
def test_save_corrections_refuses_invalid_labels(labels, origin, results):
    with pytest.raises(RancaError, match=r"^labels "):
        save_corrections(open_results(results)["x"], labels, origin)


@pytest.mark.parametrize(("release", "name"), [("0.1.0", "field"), ("0.2.0", "A01")])
def test_split_counts_in_results_of_earlier_release(release, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected_count = extract_release(release)[name] + 1
    image = open_results("results")[name]
    nucleus = image.table.sort_by("area_px").to_pylist()[-1]
    labels = image.labels[:].copy()
    column = labels[:, round(nucleus["x_px"])]
    column[column == nucleus["id"]] = 0
    save_tiff(image.label_path, labels)
    assert {row["name"]: row["count"] for row in measure("results")}[name] == expected_count
    assert_labels_match_table("results", name)
