"""Marker calls, region counts and outline exports."""

import json

import numpy as np
import pytest
import roifile
import shapely
import tifffile
from helpers import read_csv_rows, save_tiff, simulate_nuclei_at, write_text
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from skimage.segmentation import expand_labels

from ranca_jax import RancaError, segment, segment_files
from ranca_jax.io.contours import trace_outlines
from ranca_jax.io.read.outlines import read_outlines
from ranca_jax.io.read.structures import read_region_names
from ranca_jax.io.write.imagej import write_rois
from ranca_jax.io.write.qupath import write_geojson
from ranca_jax.measurement.regions import Region
from ranca_jax.run_length import RunLengthLabels
from ranca_jax.simulate import CORTEX, acquire_image

REGION_NAMES_CSV = "id,name,parent\n1,Brain,\n2,Cortex é,1\n3,=Striatum,1\n"


def simulate_marker(labels, positive_fraction, seed, in_ring=False):
    """Return a marker channel, and whether each label id is positive.

    The background drifts with depth by more than the signal.
    """
    rng = np.random.default_rng(seed)
    is_positive = np.r_[False, rng.random(labels.max()) < positive_fraction]
    if in_ring:
        labels = np.stack([expand_labels(plane, 2) for plane in labels]) - labels
    intensities = is_positive * rng.lognormal(np.log(400), 0.25, len(is_positive))
    image = acquire_image(rng, intensities[labels].astype(np.float32), CORTEX)
    drift = np.linspace(0, 900, len(labels))[:, None, None]
    return (image + drift).astype(np.uint16), is_positive


def match_true_ids(true_labels, predicted_labels):
    """Return the true label id that overlaps each predicted nucleus most."""
    return np.array(
        [
            np.bincount(true_labels[predicted_labels == label_id]).argmax()
            for label_id in range(1, predicted_labels.max() + 1)
        ]
    )


@pytest.mark.parametrize("positive_fraction", [0, 0.03, 0.3, 0.7, 0.95])
def test_segment_calls_marker_over_drifting_background(positive_fraction, tissue):
    image, true_labels = tissue
    marker, is_positive = simulate_marker(true_labels, positive_fraction, seed=0)
    result = segment(np.stack([image, marker]), axes="CZYX", channel=0, markers=[1])
    expected = is_positive[match_true_ids(true_labels, result.labels)]
    assert (result.table["marker_1_positive"].to_numpy() == expected).mean() >= 0.98


def test_segment_counts_marker_combinations_with_given_threshold_and_blocks(tissue):
    first_marker, _ = simulate_marker(tissue[1], 0.4, seed=1)
    second_marker, _ = simulate_marker(tissue[1], 0.5, seed=2)
    image = np.stack([tissue[0], first_marker, second_marker])
    options = {"axes": "CZYX", "channel": 0, "markers": ["1", "2=150"]}
    result = segment(image, **options)
    first_calls = result.table["marker_1_positive"].to_numpy()
    second_calls = result.table["marker_2_positive"].to_numpy()
    assert (second_calls == (result.table["marker_2_nucleus"].to_numpy() > 150)).all()
    assert result.markers["count 1+ 2-"] == (first_calls & ~second_calls).sum() > 0
    counts = [count for name, count in result.markers.items() if name.startswith("count")]
    assert sum(counts) == result.count
    assert segment(image, block=(9, 200, 100), **options).markers == result.markers


def test_marker_threshold_from_sampled_nuclei_is_independent_of_blocks(tissue, monkeypatch):
    image = np.stack([tissue[0], simulate_marker(tissue[1], 0.4, seed=1)[0]])
    options = {"axes": "CZYX", "channel": 0, "markers": "1"}
    unsampled = segment(image, **options)
    monkeypatch.setattr("ranca_jax.blockwise.result.SAMPLE_ROW_COUNT", unsampled.count // 3)
    sampled = segment(image, **options)
    assert segment(image, block=(9, 200, 100), **options).markers == sampled.markers
    assert sampled.markers["marker_1_threshold"] != unsampled.markers["marker_1_threshold"]


def test_segment_calls_marker_in_ring_around_nucleus(culture_image):
    image, true_labels = culture_image
    marker, is_positive = simulate_marker(true_labels[None], 0.5, seed=3, in_ring=True)
    result = segment(np.stack([image, marker[0]]), axes="CYX", channel=0, markers=["1:ring"])
    expected = is_positive[match_true_ids(true_labels, result.labels)]
    assert (result.table["marker_1_positive"].to_numpy() == expected).all()


@pytest.mark.parametrize("block", [None, (1, 128, 128)])
def test_region_counts_and_outside_count_sum_to_total(block, tmp_path):
    centres = [(0, 15 + 30 * y, 15 + 30 * x) for y, x in np.ndindex(10, 10)]
    image, _ = simulate_nuclei_at((1, 300, 300), centres)
    atlas = np.repeat([[2] * 4 + [3] * 3 + [0] * 3], 5, axis=0).astype("u1")
    segment_files(
        {"a": image[0]},
        tmp_path / "out",
        voxel_size=(1, 1),
        block=block,
        regions=save_tiff(tmp_path / "atlas.tif", atlas),
        region_names=write_text(tmp_path / "names.csv", REGION_NAMES_CSV),
    )
    table = {row["name"]: row for row in read_csv_rows(tmp_path / "out/a_regions.csv")}
    counts = {name: (int(row["own_count"]), int(row["count"])) for name, row in table.items()}
    assert counts == {
        "Brain": (0, 70),
        "Cortex é": (40, 40),
        "'=Striatum": (30, 30),
        "outside": (30, 30),
    }
    assert float(table["Brain"]["area_mm2"]) == pytest.approx(0.063)
    assert float(table["Brain"]["density_per_mm2"]) == pytest.approx(70 / 0.063)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        REGION_NAMES_CSV.replace("\n", "\r\n"),
        REGION_NAMES_CSV.replace(",", ";"),
        REGION_NAMES_CSV.replace(",", "\t"),
        "My atlas,,\n,,\n"
        + REGION_NAMES_CSV.replace("id,name,parent", " ID , Name ,Parent ID")
        + ",,\n",
        REGION_NAMES_CSV.replace(",1\n", ",1.0\n"),
    ],
)
def test_read_region_names_accepts_spreadsheet_dialects(text, encoding, tmp_path):
    (tmp_path / "n.csv").write_bytes(text.encode(encoding))
    expected = {1: Region("Brain"), 2: Region("Cortex é", 1), 3: Region("=Striatum", 1)}
    assert read_region_names(tmp_path / "n.csv") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2", "columns id and name"),
        ("id,name\n1.234,x", "line 2: '1.234'"),
        ("id,name\n1,x\n1,y", "given twice"),
        ("id,name,parent\n1,x,7", "parent 7"),
        ("id,name,parent\n1,x,2\n2,y,1", "each other's parents"),
    ],
)
def test_read_region_names_reports_invalid_table(text, message, tmp_path):
    with pytest.raises(RancaError, match=message):
        read_region_names(write_text(tmp_path / "n.csv", text))


def write_geojson_without_properties(path, outlines):
    write_geojson(path, ((outline, {}) for outline in outlines))


@pytest.mark.parametrize(
    ("filename", "write_outlines"),
    [("x.zip", write_rois), ("x.geojson", write_geojson_without_properties)],
)
@given(labels=arrays(np.int32, (2, 7, 8), elements=st.sampled_from([0, 1, 1, 1, 70_000])))
def test_outline_files_round_trip(filename, write_outlines, labels, tmp_path_factory):
    path = tmp_path_factory.mktemp("outlines") / filename
    write_outlines(path, trace_outlines(RunLengthLabels.from_labels(labels)))
    expected_bytes = path.read_bytes()
    loaded_labels = read_outlines(path, labels.shape)
    assert (loaded_labels == labels).all()
    write_outlines(path, trace_outlines(RunLengthLabels.from_labels(loaded_labels)))
    assert path.read_bytes() == expected_bytes


def test_exported_outlines_have_label_areas_in_roifile_and_shapely(culture_image, tmp_path):
    segment_files({"a": culture_image[0]}, tmp_path, outlines=["imagej", "qupath"])
    expected_areas = np.bincount(tifffile.imread(tmp_path / "a_labels.tif").ravel())[1:].tolist()
    features = json.loads((tmp_path / "a_outlines.geojson").read_text())["features"]
    geometries = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    assert [geometry.area for geometry in geometries] == expected_areas
    assert all(geometry.is_valid for geometry in geometries)
    roi_areas = [
        sum(shapely.Polygon(ring).area for ring in roi.coordinates(multi=True))
        for roi in roifile.roiread(tmp_path / "a_rois.zip")
    ]
    assert roi_areas == expected_areas
