"""Points and outlines, in the forms that Fiji, napari and QuPath write and read."""

import json
import zipfile

import numpy as np
import pytest
import roifile
import shapely
from helpers import create_measured_results, draw_discs, read_csv_rows, save_tiff, write_text
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ranca_jax import estimate, evaluate, measure, verify
from ranca_jax.io import contours
from ranca_jax.io.read.outlines import read_outlines
from ranca_jax.io.read.points import ImageGeometry, read_points
from ranca_jax.io.write import imagej, qupath
from ranca_jax.run_length import RunLengthLabels

AXIS_SIZES = {"T": 3, "Z": 10, "C": 2, "Y": 64, "X": 64}
# The hole is as large as the second component, so the outer ring encloses the object's area.
RING_AND_PIXEL = np.array([[[1, 1, 1, 0, 1], [1, 0, 1, 0, 0], [1, 1, 1, 0, 0]]])


def create_geometry(axes, pixel_um=None):
    return ImageGeometry(tuple((axis, AXIS_SIZES[axis]) for axis in axes), (2, pixel_um, pixel_um))


def write_point_roi(path, points_xy, stack_positions):
    roi = roifile.ImagejRoi.frompoints(np.array(points_xy), name="points")
    roi.roitype = roifile.ROI_TYPE.POINT
    roi.counters = np.zeros(len(points_xy), "u1")
    roi.counter_positions = np.array(stack_positions, "u4")
    path.parent.mkdir(exist_ok=True)
    roi.tofile(path)
    return path


@pytest.mark.parametrize(
    ("axes", "stack_positions"),
    [("ZYX", [0, 4]), ("ZCYX", [2, 7]), ("CZYX", [1, 8]), ("TZCYX", [21, 47])],
)
def test_read_points_finds_plane_in_fiji_hyperstack(axes, stack_positions, tmp_path):
    path = write_point_roi(tmp_path / "a.roi", [[10, 20], [30, 40]], stack_positions)
    points = read_points(path, create_geometry(axes)).coordinates
    assert points.tolist() == [[0, 20, 10], [3, 40, 30]]


@pytest.mark.parametrize(
    ("text", "axes", "expected"),
    [
        (" ,Area,Mean,X,Y\n1,0,90,20.000,30.000", "YX", [0, 60, 40]),  # a Fiji point
        (" ,Area,X,Y,Ch,Slice\n1,9,20.25,30.25,2,4", "ZCYX", [3, 60, 40]),  # a Fiji centroid
        (" ,Area,Mean,X,Y\n1,0,90,40,60", "YX", [0, 60, 40]),  # Fiji with the scale removed
        (" ,Area,X,Y,Slice\n1,0,20,30,16", "ZYX", [7, 60, 40]),  # a slice in micrometres
        (" ,Area,Mean,X,Y,Slice\n1,0.000,100,10.000,15.000,4", "ZYX", [3, 30, 20]),  # ImageJ 1.53
        (" ,Area,X,Y,Slice\n1,0,20,30,5", "ZYX", [4, 60, 40]),
        ("x,y,area\n20,30,9", "YX", [0, 30, 20]),
        ("X,Y,Slice\n20,30,", "ZYX", [0, 30, 20]),
        ("x\ty\tz\tname\tcolor\n20.5\t30.5\t3\t\t-1", "ZYX", [3, 30, 20]),  # QuPath
        ("index,axis-0,axis-1,axis-2,axis-3\n0,3,1,20,40", "ZCYX", [3, 20, 40]),
        ("index,axis-0,axis-1,axis-2,axis-3\n0,1,0,20,40", "CZYX", [0, 20, 40]),
        ("index,axis-0,axis-1,axis-2,axis-3\n0,3,0,20,40", "", [3, 20, 40]),
        ("index,axis-0,axis-1,axis-2,axis-3\n0,2,1,20,40", "TZCYX", [1, 20, 40]),
        ("index,axis-0,axis-1,axis-2\n0,3,20,40", "ZCYX", [3, 20, 40]),
        ("index,axis-0,axis-1,axis-2\n0,1,20,40", "CYX", [0, 20, 40]),
    ],
)
def test_read_points_converts_table_to_voxels(text, axes, expected, tmp_path):
    path = write_text(tmp_path / "a.csv", text)
    assert read_points(path, create_geometry(axes, 0.5)).coordinates.tolist() == [expected]


@pytest.mark.parametrize("suffix", [".roi", ".csv"])
def test_estimate_and_evaluate_use_geometry_of_calibrated_hyperstack(suffix, tmp_path):
    centres = [(4, 8, 8), (7, 20, 14)]
    image, labels = draw_discs((12, 28, 28), centres)
    save_tiff(
        tmp_path / "a.tif",
        np.stack([image, image], 1),
        "ZCYX",
        imagej=True,
        resolution=(2, 2),
        metadata={"unit": "um", "spacing": 0.5},
    )
    labels_path = save_tiff(tmp_path / "a_labels.tif", labels)
    measure(tmp_path / "a.tif", tmp_path / "results", labels=labels_path, channel=0)
    verify(tmp_path / "results", tmp_path / "check")
    path = tmp_path / f"check/points/a{suffix}"
    if suffix == ".roi":
        write_point_roi(path, [(x, y) for _, y, x in centres], [2 * z + 1 for z, *_ in centres])
    else:
        lines = [f"0,{x / 2},{y / 2},1,{z + 1}" for z, y, x in centres]
        write_text(path, "\n".join(["Area,X,Y,Ch,Slice", *lines]))
    statistics = estimate(tmp_path / "check")
    assert (statistics["count"], statistics["precision"], statistics["recall"]) == (2, 1, 1)
    assert evaluate(path.parent, tmp_path / "results")["hit_f1"] == 1
    frame_rows = read_csv_rows(tmp_path / "check/frames/a.csv")
    planes = {(int(row["axis-0"]), int(row["axis-1"])) for row in frame_rows}
    assert planes == set(np.ndindex(12, 2))


@pytest.mark.parametrize(
    ("markers", "expected_names"), [(None, ["Nucleus", "Nucleus"]), ("1=400", ["1+", "1-"])]
)
def test_qupath_classes_have_names_and_colors(markers, expected_names, tmp_path):
    image, labels = draw_discs((30, 40), [(10, 10), (10, 30)])
    pairs = {"a": (np.stack([image, np.where(labels == 1, image, 100)]), labels)}
    results = create_measured_results(
        tmp_path, pairs, channel=0, markers=markers, outlines="qupath"
    )
    features = json.loads((results / "a_outlines.geojson").read_text())["features"]
    classes = [feature["properties"]["classification"] for feature in features]
    assert [item["name"] for item in classes] == expected_names
    assert np.array([item["color"] for item in classes], np.uint8).shape == (2, 3)
    assert len({tuple(item["color"]) for item in classes}) == len(set(expected_names))


@pytest.mark.parametrize(
    ("shape", "expected_positions"), [((12, 12), (3, 0, 0)), ((2, 12, 12), (0, 2, 3))]
)
def test_rois_of_time_series_select_their_frame_and_read_back(shape, expected_positions, tmp_path):
    image, labels = draw_discs(shape, [(1, 6, 6)[-len(shape) :]])
    path = save_tiff(tmp_path / "a.tif", np.stack([image] * 3), "T" + "ZYX"[-len(shape) :])
    label_arrays = {f"a_t{time}": labels for time in range(3)}
    measure(path, tmp_path / "out", labels=label_arrays, outlines="imagej")
    roi = roifile.roiread(roi_path := tmp_path / "out/a_t2_rois.zip")[-1]
    assert (roi.position, roi.z_position, roi.t_position) == expected_positions
    assert np.array_equal(read_outlines(roi_path, (1, *shape)[-3:]).squeeze(), labels)


def test_read_outlines_finds_detections_nested_in_qupath_annotation(tmp_path):
    def create_feature(bounds, **properties):
        geometry = shapely.geometry.mapping(shapely.box(*bounds))
        return {"type": "Feature", "geometry": geometry, "properties": properties}

    child = create_feature((2, 2, 4, 5), objectType="detection")
    parent = create_feature((0, 0, 20, 20), objectType="annotation", childObjects=[child])
    path = write_text(tmp_path / "a.geojson", json.dumps(parent))
    assert np.count_nonzero(read_outlines(path, (1, 20, 20))) == 6


@given(
    labels=arrays(np.int32, (3, 5, 6), elements=st.sampled_from([0, 1, 1, 2]), fill=st.nothing()),
    offset=st.sampled_from([0, 40_000]),
    time_index=st.sampled_from([None, 2]),
)
@example(labels=RING_AND_PIXEL, offset=0, time_index=None)
def test_outline_fast_paths_equal_shapely_and_roifile(labels, offset, time_index, tmp_path_factory):
    runs = RunLengthLabels.from_labels(labels).translate([0, offset, offset])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(contours, "OUTLINES_PER_BATCH", 4)
        outlines = list(contours.trace_outlines(runs))
    assert sum(outline.geometry.area for outline in outlines) == np.count_nonzero(labels)
    directory = tmp_path_factory.mktemp("outlines")
    imagej.write_rois(directory / "a.zip", outlines, time_index)
    qupath.write_geojson(directory / "a.geojson", [(outline, {}) for outline in outlines])
    geojson = (directory / "a.geojson").read_text()
    with zipfile.ZipFile(directory / "a.zip") as archive:
        for outline, name in zip(outlines, archive.namelist(), strict=True):
            y, x = np.argwhere(labels[outline.z] == outline.id).T + offset
            assert outline.geometry.is_valid
            assert outline.geometry.equals(shapely.union_all(shapely.box(x, y, x + 1, y + 1)))
            assert shapely.to_geojson(outline.geometry)[:-1] in geojson
            assert archive.read(name) == imagej._create_roi(outline, time_index, False).tobytes()
