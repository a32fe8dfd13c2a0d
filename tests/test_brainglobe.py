"""brainreg directories, with made-up atlases in the layouts of brainglobe-atlasapi."""

import io
import json

import numpy as np
import pytest
import tifffile
from helpers import create_measured_results, draw_discs, save_tiff, write_text

from ranca_jax import open_results
from ranca_jax.analysis import viewer_exports
from ranca_jax.io.atlas import RegionReader, read_atlas

ATLAS_NAME = "made_up_25um"


@pytest.fixture(autouse=True)
def brainglobe_directory(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("BRAINGLOBE_CONFIG_DIR", raising=False)
    return tmp_path / ".brainglobe"


def install_atlas(directory, release, version, region_name, **metadata):
    if release == 3:
        root = directory / "brainglobe-atlasapi"
        location = f"terminologies/made-up/{version}_0"
        table = f"identifier,annotation_value,name\nA:1,1,{region_name}\n"
        write_text(root / location / "terminology.csv", table)
        manifest = json.dumps(metadata | {"terminology": {"location": f"/{location}"}})
        write_text(root / f"atlases/{ATLAS_NAME}/{version}_0/manifest.json", manifest)
    else:
        root = directory / f"{ATLAS_NAME}_v{version}.0"
        write_text(root / "structures.json", json.dumps([{"id": 1, "name": region_name}]))
        write_text(root / "metadata.json", json.dumps(metadata))


def write_registration(directory, image_orientation, labels):
    save_tiff(directory / "registered_atlas.tiff", labels.astype("u4"), "ZYX")
    settings = {"atlas": ATLAS_NAME, "orientation": image_orientation}
    write_text(directory / "brainreg.json", json.dumps(settings))
    return directory


@pytest.mark.parametrize("release", [2, 3])
@pytest.mark.parametrize("is_relocated", [False, True])
def test_read_atlas_takes_names_and_orientation_from_latest_atlas(
    release, is_relocated, brainglobe_directory, tmp_path, monkeypatch
):
    if is_relocated:
        brainglobe_directory = tmp_path / "atlases"
        config = f"[default_dirs]\nbrainglobe_dir = {brainglobe_directory}\n"
        write_text(tmp_path / "config/bg_config.conf", config)
        monkeypatch.setenv("BRAINGLOBE_CONFIG_DIR", str(tmp_path / "config"))
    install_atlas(brainglobe_directory, release, 9, "outdated", orientation="asr")
    install_atlas(brainglobe_directory, release, 10, "root", orientation="asl")
    labels = np.broadcast_to(np.repeat([1, 2], 4), (5, 6, 8))
    atlas = read_atlas(write_registration(tmp_path / "brainreg", "asl", labels), None, None)
    assert atlas.regions[1].name == "root"
    np.testing.assert_array_equal(atlas.labels, labels)


@pytest.mark.parametrize("orientation", ["asr", "asl"])
def test_read_atlas_gives_anatomical_hemispheres(orientation, brainglobe_directory, tmp_path):
    install_atlas(brainglobe_directory, 3, 1, "root", orientation=orientation, symmetric=True)
    codes = np.broadcast_to(np.repeat([2, 1], 4), (5, 6, 8))  # BrainGlobe's, in any orientation
    directory = write_registration(tmp_path / "brainreg", "asl", np.ones(codes.shape))
    save_tiff(directory / "registered_hemispheres.tiff", codes.astype("u1"), "ZYX")
    assert read_atlas(directory, None, None).hemispheres[0, 0].tolist() == [1] * 4 + [2] * 4


def test_read_atlas_warns_until_metadata_is_copied(tmp_path, caplog):
    labels = np.broadcast_to(np.repeat([1, 2], 4), (5, 6, 8))
    directory = write_registration(tmp_path / "brainreg", "asl", labels)
    np.testing.assert_array_equal(read_atlas(directory, None, None).labels, labels[..., ::-1])
    write_text(directory / "manifest.json", '{"orientation": "asl"}')
    np.testing.assert_array_equal(read_atlas(directory, None, None).labels, labels)
    assert caplog.text.count("assumed to be asr") == 1


@pytest.mark.parametrize(
    ("orientation", "image_shape"), [("psl", (16, 24, 32)), ("ila", (24, 32, 16))]
)
def test_viewer_files_overlay_registered_atlas_file(
    orientation, image_shape, tmp_path, monkeypatch
):
    stored_labels = np.arange(1, 8 * 12 * 16 + 1).reshape(8, 12, 16)
    directory = write_registration(tmp_path / "brainreg", orientation, stored_labels)
    pairs = {"brain": draw_discs(image_shape, [(4, 7, 10)])}
    image = open_results(create_measured_results(tmp_path, pairs))["brain"]
    labels = read_atlas(directory, None, None).labels
    expected_id = labels[2, 3, 5]
    files = viewer_exports.build_viewer_files(image, labels.shape, directory)
    assert stored_labels[tifffile.imread(io.BytesIO(files["_density.tif"])) > 0] == [expected_id]
    point = np.loadtxt(io.BytesIO(files["_points.csv"]), delimiter=",", skiprows=1)[1:]
    assert stored_labels[tuple(point.round().astype(int))] == expected_id
    # The points stay in the atlas's voxels when the density grid of a large atlas is coarser.
    monkeypatch.setattr(viewer_exports, "_MAX_BIN_COUNT", 200)
    coarse_files = viewer_exports.build_viewer_files(image, labels.shape, directory)
    assert coarse_files["_density.tif"] != files["_density.tif"]
    assert coarse_files["_points.csv"] == files["_points.csv"]


def test_region_reader_caches_arrays_by_content():
    reader = RegionReader()

    def read_atlas_of(array):
        return reader.read_region_map(array, None, (1, 8, 8), None).atlas

    for region_id in range(1, 6):  # each temporary array may reuse the last one's id()
        assert read_atlas_of(np.full((4, 4), float(region_id))).region_ids == {region_id}
    labels = np.ones((4, 4))
    assert read_atlas_of(labels) is read_atlas_of(labels.copy())
    labels[:] = 7
    assert read_atlas_of(labels).region_ids == {7}
