"""Outlines and atlases in the formats of other programs, and counts by region."""

import json

import numpy as np
import pytest
import roifile
import shapely
from helpers import create_measured_results, draw_discs, sample_grid_centres, save_tiff, write_text

from ranca_jax import RancaError, open_results
from ranca_jax.io.label_files import read_labels
from ranca_jax.io.read.structures import read_region_names
from ranca_jax.measurement.regions import Region

SHAPE = (12, 48, 96)
VOXEL_UM = (2, 1, 1)
CENTRES = sample_grid_centres(np.random.default_rng(0), SHAPE, 12)
ATLAS = np.broadcast_to(np.repeat([5, 6, 6], 4), (3, 6, 12)).astype("u4")


def measure_regions(directory, regions, **options):
    """Return the region rows of a test volume by name or id, and its summary notes."""
    if isinstance(regions, np.ndarray):
        regions = save_tiff(directory / "atlas.tif", regions, "ZYX")
    pairs = {"volume": draw_discs(SHAPE, CENTRES)}
    result_directory = create_measured_results(
        directory, pairs, regions=regions, voxel_size=VOXEL_UM, **options
    )
    image = open_results(result_directory)["volume"]
    return {row["name"] or row["id"]: row for row in image.regions}, image.summary["notes"]


def write_rectangles_geojson(path, *rectangles):
    """Write a feature for each pair of (bounds, properties)."""
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(shapely.box(*bounds)),
            "properties": properties,
        }
        for bounds, properties in rectangles
    ]
    return write_text(path, json.dumps({"type": "FeatureCollection", "features": features}))


@pytest.mark.parametrize("order", [1, -1])
def test_read_labels_excludes_qupath_parent_and_ignored_annotations(order, tmp_path):
    rectangles = [
        ((0, 0, 50, 50), {"objectType": "annotation", "classification": {"name": "Tumor"}}),
        ((5, 5, 15, 15), {"objectType": "detection"}),
        ((20, 5, 25, 15), {"objectType": "detection"}),
        ((52, 0, 60, 10), {"objectType": "annotation", "classification": {"name": "Ignore*"}}),
    ]
    path = write_rectangles_geojson(tmp_path / "x.geojson", *rectangles[::order])
    labels = read_labels(path, (1, 60, 60))
    assert sorted(np.bincount(labels[labels > 0])[1:]) == [50, 100]
    assert (labels < 0).sum() == 80


def test_read_labels_infers_planes_of_imagej_rois_without_position(tmp_path):
    square = np.array([[2, 2], [8, 2], [8, 8], [2, 8]])
    rois = [
        roifile.ImagejRoi.frompoints(square, name="ignore"),
        roifile.ImagejRoi.frompoints(square + 10, name="0002-0015-0015"),
    ]
    roifile.roiwrite(tmp_path / "x.zip", rois)
    labels = read_labels(tmp_path / "x.zip", (3, 20, 20))
    assert (labels[:, 5, 5] < 0).all()
    assert labels[:, 15, 15].tolist() == [0, 1, 0]


def test_segment_writes_time_index_to_outlines(culture_image, tmp_path, run_cli):
    image, _ = culture_image
    path = save_tiff(tmp_path / "x.tif", np.stack([image] * 3), "TYX", imagej=True)
    run_cli("segment", path, "-o", tmp_path / "out", "--outlines", "qupath", "--outlines", "imagej")
    features = json.loads((tmp_path / "out/x_t2_outlines.geojson").read_text())["features"]
    assert {feature["geometry"]["plane"]["t"] for feature in features} == {2}
    assert {roi.position for roi in roifile.roiread(tmp_path / "out/x_t2_rois.zip")} == {3}


def test_measure_counts_nested_outline_regions_and_exports_detections(tmp_path):
    centres = sample_grid_centres(np.random.default_rng(0), (48, 96), 12)
    image, labels = draw_discs((48, 96), centres)
    channels = np.stack([image, np.where(labels % 2, 700, 100).astype("u2")])
    regions_path = write_rectangles_geojson(
        tmp_path / "regions.geojson",
        ((0, 0, 48, 48), {"objectType": "annotation", "classification": {"name": "Tumor"}}),
        ((0, 0, 24, 24), {"objectType": "annotation", "name": "Core"}),
        ((200, 0, 220, 20), {"objectType": "annotation", "name": "Elsewhere"}),
    )
    result_directory = create_measured_results(
        tmp_path,
        {"slide": (channels, labels)},
        channel=0,
        markers=1,
        regions=regions_path,
        outlines="qupath",
    )
    rows = {row["name"]: row for row in open_results(result_directory)["slide"].regions}
    expected_counts = {"Tumor": 16, "Core": 4, "Elsewhere": None, "outside": 16}
    assert {name: row["count"] for name, row in rows.items()} == expected_counts
    assert rows["Core"]["parent"] == rows["Tumor"]["id"]
    assert rows["Tumor"]["marker_1_percent"] == 50
    features = json.loads((result_directory / "slide_outlines.geojson").read_text())["features"]
    detections = [feature["properties"] for feature in features]
    assert len(detections) == len(centres)
    assert [detection["classification"]["name"] for detection in detections[:2]] == ["1+", "1-"]
    assert detections[0]["objectType"] == "detection"
    assert detections[0]["measurements"]["area_px"] == 29


def test_measure_reorients_brainreg_atlas_to_image(tmp_path):
    """The image's orientation is psl (posterior, superior, left), and the atlas's is asr."""
    flipped_atlas = np.ascontiguousarray(ATLAS[::-1, :, ::-1])
    save_tiff(tmp_path / "brainreg/registered_atlas.tiff", flipped_atlas, "ZYX")
    hemispheres = np.broadcast_to(np.repeat([2, 1], 6), flipped_atlas.shape).astype("u1")
    save_tiff(tmp_path / "brainreg/registered_hemispheres.tiff", hemispheres, "ZYX")
    settings = {"orientation": "psl", "atlas": "made_up"}
    write_text(tmp_path / "brainreg/brainreg.json", json.dumps(settings))
    rows, _ = measure_regions(tmp_path, tmp_path / "brainreg")
    assert (rows[5]["count"], rows[5]["count_left"], rows[6]["count_right"]) == (12, 12, 16)


@pytest.mark.parametrize(
    ("atlas", "region_names", "message"),
    [
        (ATLAS.transpose(0, 2, 1), None, "do not have the proportions"),
        ((ATLAS * 50_000_001).astype("f4"), None, "32-bit floats"),
        (ATLAS.astype("f4") + 0.5, None, "non-integer values"),
        (ATLAS, {70: "other"}, "share no id"),
    ],
)
def test_measure_rejects_invalid_atlas(atlas, region_names, message, tmp_path):
    with pytest.raises(RancaError, match=message):
        measure_regions(tmp_path, atlas, region_names=region_names)


def test_measure_notes_unnamed_id_and_gives_absent_region_no_count(tmp_path):
    rows, notes = measure_regions(tmp_path, ATLAS, region_names={5: "present", 9: "absent"})
    assert rows["present"]["count"] == 12
    assert rows["absent"]["count"] is None
    assert "1 region ids have no name" in notes


def test_measure_rejects_repeated_regions_option(run_cli, tmp_path):
    exit_code, _, stderr = run_cli("measure", tmp_path, "--regions", "a.tif", "--regions", "b.tif")
    assert exit_code == 1
    assert "--regions once" in stderr


@pytest.mark.parametrize(
    ("filename", "text"),
    [
        (
            "terminology.csv",
            "identifier,parent_identifier,annotation_value,name,abbreviation\n"
            "M:9,,9,root,r\nM:4,M:9,4,grey,g\n",
        ),
        ("structures.csv", "acronym,id,name,structure_id_path\nr,9,root,/9/\ng,4,grey,/9/4/\n"),
        (
            "structures.json",
            '[{"id": 9, "name": "root", "structure_id_path": [9]}, '
            '{"id": 4, "name": "grey", "structure_id_path": [9, 4]}]',
        ),
        (
            "graph.json",
            '{"msg": [{"id": 9, "name": "root", '
            '"children": [{"id": 4, "name": "grey", "children": []}]}]}',
        ),
    ],
)
def test_read_region_names_parses_tables_and_trees(filename, text, tmp_path):
    expected = {9: Region("root"), 4: Region("grey", 9)}
    assert read_region_names(write_text(tmp_path / filename, text)) == expected


def test_density_is_unbiased_by_nuclei_on_image_border(tmp_path):
    rng = np.random.default_rng(0)
    centres = sample_grid_centres(rng, (420, 420), 14) + rng.integers(-1, 2, (900, 2))
    image, labels = draw_discs((420, 420), centres, 5)
    strips = {
        f"strip{index}": (image[top : top + 30], labels[top : top + 30])
        for index, top in enumerate(range(20, 420 - 30, 29))
    }
    summary = open_results(create_measured_results(tmp_path, strips)).summary
    true_density = 1 / 14**2
    uncorrected_density = np.mean([row["count"] / (30 * 420) for row in summary])
    corrected_density = np.mean([row["density_per_px"] for row in summary])
    assert uncorrected_density > 1.25 * true_density
    assert corrected_density == pytest.approx(true_density, rel=0.03)
