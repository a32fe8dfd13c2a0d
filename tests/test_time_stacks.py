"""The label stack of a time series, and the times in its tables."""

import numpy as np
import pytest
import tifffile
import yaozarrs
import zarr
from helpers import draw_discs, read_csv_rows, save_tiff

from ranca_jax import measure
from ranca_jax.errors import RancaError
from ranca_jax.io.image_source import ImageSource, Volume
from ranca_jax.io.read.formats import read_image_sources
from ranca_jax.io.write import time_stacks
from ranca_jax.results.directory import make_output_predicate

CENTRES = [(2, 6, 6), (2, 6, 18), (2, 18, 12)]


def measure_movie(directory, shape=(24, 24), **options):
    """Measure a movie with 1, 2 and 3 nuclei, 1.5 minutes apart. Return its rows and labels."""
    centres = [centre[-len(shape) :] for centre in CENTRES]
    images, labels = np.swapaxes([draw_discs(shape, centres[:count]) for count in (1, 2, 3)], 0, 1)
    if not (path := directory / "movie.tif").exists():
        metadata = {"unit": "um", "spacing": 2, "finterval": 1.5, "tunit": "min"}
        axes = "T" + "ZYX"[-len(shape) :]
        save_tiff(
            path, images.astype("u2"), axes, imagej=True, resolution=(2, 2), metadata=metadata
        )
    arrays = {f"movie_t{time}": frame for time, frame in enumerate(labels)}
    return measure(path, directory / "out", labels=arrays, **options), labels


@pytest.mark.parametrize("shape", [(24, 24), (5, 24, 24)])
def test_time_series_gets_label_stack_and_times(shape, tmp_path):
    rows, labels = measure_movie(tmp_path, shape, regions=np.ones((2, 2), "u1"))
    with tifffile.TiffFile(tmp_path / "out/movie_label_stack.tif") as file:
        assert file.series[0].axes == "T" + "ZYX"[-len(shape) :]
        assert file.imagej_metadata["finterval"] == 90
        assert file.pages[0].resolution == (2, 2)
        assert np.array_equal(file.asarray(), labels)
    assert make_output_predicate()(tmp_path / "out/movie_label_stack.tif")
    assert [(row["time"], row["time_s"]) for row in rows] == [(0, 0), (1, 90), (2, 180)]
    for table in ("nuclei", "regions"):
        table_rows = read_csv_rows(tmp_path / f"out/movie_t2_{table}.csv")
        assert {(int(row["time"]), float(row["time_s"])) for row in table_rows} == {(2, 180)}


def test_label_stack_follows_its_time_points_and_keeps_edits(tmp_path):
    _, labels = measure_movie(tmp_path)
    results = tmp_path / "out"
    path = results / "movie_label_stack.tif"
    save_tiff(path, 0 * labels, "TYX")
    assert measure(results)[2]["time_s"] == 180
    assert not tifffile.imread(path).any()
    save_tiff(results / "movie_t2_labels.tif", labels[0].astype("u2"))
    measure(results)
    assert np.array_equal(tifffile.imread(path), labels[[0, 1, 0]])
    [backup_path] = results.glob("movie_label_stack-earlier-*.tif")
    assert not tifffile.imread(backup_path).any()
    measure(results, write_labels=False)
    assert not path.exists()


def test_series_with_failed_time_point_gets_no_label_stack(tmp_path):
    image, labels = draw_discs((24, 24), [(6, 6)])
    path = save_tiff(tmp_path / "movie.tif", np.stack([image] * 3), "TYX")
    with pytest.raises(RancaError, match="movie_t2"):
        measure(path, tmp_path / "out", labels={"movie_t0": labels, "movie_t1": labels})
    assert not list((tmp_path / "out").glob("*stack*"))
    assert "time_s" not in read_csv_rows(tmp_path / "out/movie_t1_nuclei.csv")[0]


def test_large_label_stack_is_valid_ome_zarr(tmp_path, monkeypatch):
    monkeypatch.setattr(time_stacks, "_MAX_TIFF_VOXELS", 0)
    monkeypatch.setattr("ranca_jax.io.write.zarr_images._TARGET_CHUNK_SHAPE", (4, 16, 16))
    _, labels = measure_movie(tmp_path, (5, 24, 24))
    path = tmp_path / "out/movie_label_stack.ome.zarr"
    yaozarrs.validate_zarr_store(path)
    assert np.array_equal(zarr.open_array(path / "0")[:], labels)
    [source] = read_image_sources(path)
    assert (source.axes, source.voxel_um, source.time_step_s) == ("TZYX", (2, 0.5, 0.5), 90)


@pytest.mark.parametrize(
    ("pattern", "expected_s"), [("*MMStack.ome.tif", 5), ("Leica*.lif", 80.91), ("*.nd2", None)]
)
def test_time_step_of_instrument_file(pattern, expected_s, data_directory):
    pytest.importorskip("liffile")
    source = read_image_sources(next((data_directory / "formats").glob(pattern)))[-1]
    assert source.time_step_s == pytest.approx(expected_s)


def test_label_stack_keeps_32_bit_ids(tmp_path):
    frames = [np.full((1, 4, 4), 1, "u2"), np.full((1, 4, 4), 70_000, "u4")]
    volumes = [Volume(ImageSource(frame, "ZYX")) for frame in frames]
    time_stacks.write_label_stack(tmp_path / "a.tif", volumes, None, 2.5)
    [source] = read_image_sources(tmp_path / "a.tif")
    assert (source.axes, source.time_step_s, source.is_result) == ("TYX", 2.5, True)
    assert np.array_equal(tifffile.imread(tmp_path / "a.tif"), np.concatenate(frames))
