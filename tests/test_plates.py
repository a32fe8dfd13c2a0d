"""Grouping files into fields by name, for plate imagers that save one file per channel."""

import numpy as np
import pytest
from helpers import list_image_items, save_tiff, simulate_culture

from ranca_jax import RancaError, segment_files

FIELDS = [("B", 2, 1), ("B", 2, 2), ("C", 11, 1)]  # row, column and site
STAINS = ("DAPI", "GFP")
FILENAME_TEMPLATES = {
    "ImageXpress": "run_{row}{column:02}_s{site}_w{channel}.TIF",
    "Opera": "r{row_number:02}c{column:02}f{site:02}p01-ch{channel}sk1fk1fl1.tiff",
    "Cytation": "{row}{column}_02_{channel}_{site}_{stain}_001.tif",
    "CellVoyager": "run_{row}{column:02}_T0001F{site:03}L01A0{channel}Z01C0{channel}.tif",
    "stain_names": "{row}{column:02}_s{site}_{stain}.tif",
}


def segment_plate(directory):
    """Segment `directory`/in, and return the sorted positions and counts of its fields."""
    rows = segment_files(directory / "in", directory / "out", channel=0, markers=1)
    columns = ("well", "row", "column", "site", "count", "marker_1_positive")
    return sorted(tuple(row[column] for column in columns) for row in rows)


@pytest.fixture(scope="module")
def plate(tmp_path_factory):
    """The channels of each field, and the results for one multichannel file per field."""
    directory = tmp_path_factory.mktemp("plate")
    channels_by_field = {}
    for seed, (row, column, site) in enumerate(FIELDS):
        image, labels = simulate_culture(128, seed)
        marker = np.random.default_rng(seed).poisson(100 + 500 * (labels % 3 == 1)).astype("u2")
        channels_by_field[row, column, site] = (image, marker)
        save_tiff(directory / f"in/{row}{column:02}_s{site}.tif", np.stack([image, marker]), "CYX")
    return channels_by_field, segment_plate(directory)


@pytest.mark.parametrize("convention", FILENAME_TEMPLATES)
def test_segment_files_gives_same_results_for_per_channel_files(convention, plate, tmp_path):
    channels_by_field, expected = plate
    for (row, column, site), channels in channels_by_field.items():
        for index, image in enumerate(channels):
            filename = FILENAME_TEMPLATES[convention].format(
                row=row,
                row_number=ord(row) - ord("A") + 1,
                column=column,
                site=site,
                channel=index + 1,
                stain=STAINS[index],
            )
            save_tiff(tmp_path / "in" / filename, image)
    assert segment_plate(tmp_path) == expected
    assert expected[2][:4] == ("C11", "C", 11, 1)
    assert all(0 < positive_count < count for *_, count, positive_count in expected)


def test_find_inputs_parses_planes_and_time_points_from_names(tmp_path):
    for z, channel, time in np.ndindex(3, 2, 2):
        filename = f"r01c02f01p{z + 1:02}-ch{channel + 1}sk{time + 1}fk1fl1.tiff"
        save_tiff(tmp_path / filename, np.full((8, 8), 100 * time + 10 * channel + z, "u2"))
    z_profiles = [item.get_channel(1)[:, 0:1, 0:1].ravel() for item in list_image_items(tmp_path)]
    assert np.array(z_profiles).tolist() == [[10, 11, 12], [110, 111, 112]]


def test_segment_files_requires_group_option_for_ambiguous_names(culture_image, tmp_path):
    for filename in ("mouse_w1.tif", "mouse_w2.tif"):
        save_tiff(tmp_path / "in" / filename, culture_image[0])
    with pytest.raises(RancaError, match=r"--group.*--no-group"):
        segment_files(tmp_path / "in", tmp_path / "out")
    assert len(segment_files(tmp_path / "in", tmp_path / "grouped", group=True, channel=0)) == 1
    assert len(segment_files(tmp_path / "in", tmp_path / "separate", group=False)) == 2


def test_segment_files_reads_subdirectories_only_if_recursive(culture_image, tmp_path):
    for subdirectory in ("monday", "tuesday"):
        save_tiff(tmp_path / "in" / subdirectory / "x.tif", culture_image[0])
    with pytest.raises(RancaError, match="--recursive"):
        segment_files(tmp_path / "in", tmp_path / "out")
    rows = segment_files(tmp_path / "in", tmp_path / "out", recursive=True)
    assert [row["folder"].rpartition("in")[2][1:] for row in rows] == ["monday", "tuesday"]
