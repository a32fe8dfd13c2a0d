"""Which file is which image: instruments' schemes, templates, manifests and ordinary names."""

import re
import shlex
import uuid
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from helpers import draw_discs, read_csv_rows, save_tiff, write_text
from hypothesis import given, settings
from hypothesis import strategies as st

from ranca_jax import RancaError, inspect, measure
from ranca_jax.io.image_source import FULL_BOX
from ranca_jax.io.inputs import find_inputs
from ranca_jax.io.sample_sheet import read_sample_sheet
from ranca_jax.io.text import write_csv

GUIDS = [str(uuid.UUID(int=index << 124)).upper() for index in range(10, 16)]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_planes(names, directory="in", shape=(8, 8)):
    """Write a plane for each name, whose value is the name's index."""
    for index, name in enumerate(names):
        save_tiff(Path(directory, name), np.full(shape, index, "u2"))


def read_layout(inputs="in", **naming):
    """Return each image's well, and the index of the file at each [time][channel][z]."""
    return [
        (
            entry.origin.location.well,
            [
                [
                    item.get_channel(channel)[FULL_BOX][:, 0, 0].tolist()
                    for channel in range(len(item.channels))
                ]
                for item in entry.list_items(None)
            ],
        )
        for entry in find_inputs(inputs, naming.pop("stack", False), **naming)
    ]


TWO_CHANNELS = [[[0], [1]]]
SCHEME_CASES = {
    "IN Cell": (
        [f"B - 02(fld 1 wv {channel}).tif" for channel in ("Blue - FITC", "UV - DAPI")],
        ("B02", TWO_CHANNELS),
    ),
    "IN Cell planes": (
        [f"p_A - 1(fld 1 wv Cy5 - Cy5 z {z}).tif" for z in (1, 2)],
        ("A01", [[[0, 1]]]),
    ),
    "ArrayScan": ([f"plate_B02f00d{index}.TIF" for index in (0, 1)], ("B02", TWO_CHANNELS)),
    "CQ1": ([f"W0018F0001T0001Z001C{index}.tif" for index in (1, 2)], ("", TWO_CHANNELS)),
    "mesoSPIM": (
        [f"brain_Mag1.25x_Tile0_Ch{laser}_Sh0_Rot0.tiff" for laser in (405, 561)],
        ("", TWO_CHANNELS),
    ),
    "SmartSPIM": (
        [
            f"Ex_{laser}_Em_600/483090/483090_713010/{z:06}.tif"
            for laser in (488, 561)
            for z in (20, 40)
        ],
        ("", [[[0, 1], [2, 3]]]),
    ),
    "Cytation": (
        ["B2_02_1_1_DAPI_001.tif", "B2_02_2_1_Bright Field_001.tif"],
        ("B02", TWO_CHANNELS),
    ),
    "CellVoyager 1536 wells and corrections": (
        [f"p_Q25_T0001F001L01A01Z01C0{index}.tif" for index in (1, 2)]
        + ["DC_DCAM#1_CAM3.tif", "SC_BP445-45_20x_M01_CH01.tif"],
        ("Q25", TWO_CHANNELS),
    ),
    "ImageXpress 1536 wells": (
        [f"p_AF48_s1_w{index}{GUIDS[index]}.tif" for index in (1, 2)],
        ("AF48", TWO_CHANNELS),
    ),
    "ImageXpress thumbnail": (
        [f"assay_E07_s1{GUIDS[0]}.tif", f"assay_E07_s1_thumb{GUIDS[1]}.tif"],
        ("E07", [[[0]]]),
    ),
    "ImageXpress one wavelength": (
        [f"ZStep_{z}/assay_E07_s1{GUIDS[z]}.tif" for z in (1, 2, 3)],
        ("E07", [[[0, 1, 2]]]),
    ),
    **{
        f"ImageXpress projection in {projection}": (
            [
                f"{directory}/assay_B02_s1_w{index}.tif"
                for directory in ("TimePoint_1/ZStep_1", "TimePoint_1/ZStep_2", projection)
                for index in (1, 2)
            ],
            ("B02", [[[0, 2], [1, 3]]]),
        )
        for projection in ("TimePoint_1/ZStep_0", "TimePoint_1")
    },
    "known stains": (["x_DAPI.tif", "x_Ki67.tif"], ("", TWO_CHANNELS)),
}


@pytest.mark.parametrize("case", SCHEME_CASES)
def test_find_inputs_reads_scheme_as_one_image_and_manifest_round_trips(case):
    names, expected = SCHEME_CASES[case]
    write_planes(names)
    assert read_layout(recursive=True) == [expected]
    inspection = inspect("in", "manifest.csv", recursive=True)
    assert len(inspection.rows) == len(names)
    for row in inspection.rows:
        assert row["image"] or Path(row["path"]).name in inspection.description
    assert read_layout("manifest.csv") == [expected]
    [original], [reloaded] = (
        find_inputs("in", False, recursive=True),
        find_inputs("manifest.csv", False),
    )
    assert (reloaded.path, reloaded.origin) == (original.path, original.origin)


def test_cq1_wells_follow_plate_metadata_and_projections_are_skipped():
    write_planes([f"{kind}/W0018F0001T0001Z001C1.tif" for kind in ("Image", "Projection")])
    write_text(Path("in/MeasurementResult.ome.xml"), '<OME><Plate Rows="8" Columns="12"/></OME>')
    assert read_layout(recursive=True) == [("B06", [[[0]]])]


def test_stray_file_beside_scheme_stops_and_scheme_name_skips_it():
    write_planes(["r02c03f01p01-ch1.tiff", "r02c03f01p01-ch2.tiff", "overview.tif"])
    with pytest.raises(RancaError, match=r"overview\.tif is not: pass --pattern 'Opera'"):
        inspect("in")
    assert read_layout(pattern="Opera") == [("B03", TWO_CHANNELS)]
    assert "skipped overview.tif" in inspect("in", pattern="Opera").description


def test_well_and_site_names_need_a_row_that_abbreviates_nothing():
    write_planes(["WT_P14_s1.tif", "KO_P21_s1.tif"], "ages")
    assert [well for well, _ in read_layout("ages")] == ["", ""]
    write_planes(["x_B02_s1.tif", "x_P14_s1.tif"])
    assert [well for well, _ in read_layout()] == ["B02", "P14"]
    assert read_layout("in/x_P14_s1.tif")[0][0] == "P14"


def test_names_without_site_need_wavelengths_that_count_from_one():
    write_planes([f"x_{well}_w{index}.tif" for well in ("A01", "A02") for index in (1, 2)])
    assert [well for well, _ in read_layout()] == ["A01", "A02"]
    write_planes(
        [f"x_{animal}_w{week}.tif" for animal in ("A01", "A02") for week in (4, 8)], "mice"
    )
    with pytest.raises(RancaError, match="may be a well, a week"):
        inspect("mice")


ORDINARY_WORDS = st.one_of(
    st.from_regex(
        r"[PE][1-9][0-9]?|E1[0-8]\.5|(day|week|wk|w|d|f|m|M|F)[0-9]{1,2}", fullmatch=True
    ),
    st.from_regex(
        r"(mouse|brain|image|rep)[1-9]|[A-P]0[1-9]|20[12][0-9]-?0[1-9]-?1[0-9]", fullmatch=True
    ),
    st.sampled_from(
        ["WT", "KO", "HeLa", "ctrl", "siCtrl", "E2F4", "H2B", "p53", "CD4", "C57", "EdU", "B6"]
    ),
    st.sampled_from(["negative control", "positive control", "isotype", "vehicle", "neg"]),
)


@settings(max_examples=100)
@given(
    prefix=st.lists(ORDINARY_WORDS, max_size=2),
    varying=st.lists(ORDINARY_WORDS, min_size=1, max_size=5, unique_by=str.casefold),
    suffix=st.lists(ORDINARY_WORDS, max_size=2),
)
def test_ordinary_names_become_no_well_channel_or_control(
    tmp_path_factory, prefix, varying, suffix
):
    directory = tmp_path_factory.mktemp("names")
    names = ["_".join([*prefix, word, *suffix]) for word in varying]
    for name in names:
        (directory / f"{name}.tif").touch()
    try:
        rows = inspect(directory).rows
    except RancaError as error:  # w1 and w2 may be wavelengths, so the user is asked
        assert "--no-group" in str(error) and re.search(r"\bw\d", " ".join(varying))
    else:
        assert sorted(row["image"] for row in rows) == sorted(names)
        assert not any(row["well"] or row["channel"] or row["skipped"] for row in rows)
    sheet_rows = [{"image": name, "group": word} for name, word in zip(names, varying, strict=True)]
    write_csv(directory / "sheet.csv", sheet_rows)
    sheet = read_sample_sheet(directory / "sheet.csv")
    assert not any(map(sheet.get_control_role, sheet.rows))


@pytest.mark.parametrize(
    "names",
    [
        ["HeLa_H2B", "HeLa_WT", "HeLa_siCtrl"],
        ["ctrl_f1", "ctrl_f2", "drug_f3"],
        ["WT_P14_brain1", "KO_P14_brain1"],
        ["E2F4_EdU_mouse2_image1"],
        ["B01", "C01", "C02"],
    ],
)
def test_lone_words_give_separate_images_without_wells(names):
    write_planes([f"{name}.tif" for name in names])
    rows = inspect("in").rows
    assert {(row["image"], row["well"], row["channel"]) for row in rows} == {
        (name, "", "") for name in names
    }


def test_stain_names_of_unequal_shapes_are_separate_images():
    write_planes(["Hoechst_day4.tif"])
    write_planes(["mCherry_day4.tif"], shape=(9, 9))
    assert [row["image"] for row in inspect("in").rows] == ["Hoechst_day4", "mCherry_day4"]


@pytest.mark.parametrize(
    "names",
    [
        ["a_1_DAPI.tif", "a_1_Sox2.tif", "b_1_DAPI.tif", "b_1_Sox2.tif"],
        ["a_w1_x.tif", "a_w2_x.tif", "b_w1_x.tif", "b_w2_x.tif"],
        ["a_DAPI.tif", "a_GFP.tif", "b_DAPI.tif"],
    ],
)
def test_ambiguous_names_stop_with_a_working_pattern_for_each_reading(names):
    write_planes(names)
    with pytest.raises(RancaError) as error_info:
        inspect("in")
    grouped, separate = re.findall(r"--pattern '(.*?)'", str(error_info.value))
    assert inspect("in", pattern=grouped).image_count == 2
    assert inspect("in", pattern=separate).image_count == len(names)


def test_pattern_orders_channels_naturally_and_gives_tiles_one_acquisition():
    write_planes([f"Ex_{c}/{tile}/{z}.tif" for tile in "ab" for c in (90, 100) for z in (9, 10)])
    pattern = "Ex_{channel}/{tile}/{z}.tif"
    assert read_layout(pattern=pattern) == [("", [[[0, 1], [2, 3]]]), ("", [[[4, 5], [6, 7]]])]
    entries = find_inputs("in", False, pattern=pattern)
    assert [entry.origin.location.tile for entry in entries] == ["a", "b"]
    assert len({entry.get_acquisition_key(entry.list_items(None)[0]) for entry in entries}) == 1


def test_acquisition_key_separates_plates_and_unrelated_files():
    write_planes(["p1_B02_s1.tif", "p1_B03_s1.tif", "p2_B02_s1.tif"], "plates")
    write_planes(["a.tif", "b.tif"])
    entries = find_inputs(["plates", "in"], False)
    keys = [entry.get_acquisition_key(entry.list_items(None)[0]) for entry in entries]
    assert [keys.index(key) for key in keys] == [0, 0, 2, 3, 4]


def test_stack_manifest_round_trips():
    write_planes([f"001200_003400_{int(z * 37.5):06}.tif" for z in range(5)])
    inspect("in", "manifest.csv", stack=True)
    assert read_layout("manifest.csv") == read_layout(stack=True) == [("", [[[0, 1, 2, 3, 4]]])]
    assert find_inputs("manifest.csv", False)[0].sources[0].voxel_um[0] == 3.75


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("{wel}.tif", "unknown field"), ("{image.tif", "not a valid"), ("{well}", "matches no file")],
)
def test_invalid_pattern_is_refused(pattern, message):
    write_planes(["B02.tif"])
    with pytest.raises(RancaError, match=message):
        inspect("in", pattern=pattern)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file\nin/a.tif", "a column path"),
        ("path\nin/c.tif", r"line 2: .*c\.tif does not exist"),
        ("path\nin/a.tif\nin/a.tif", "lines 2 and 3"),
        ("path,z\nin/a.tif,top", "z must be a whole number"),
        ("path,well\nin/a.tif,left", "not a well name"),
        ("path,image\nin/a.tif,../x", "must not contain a path"),
        ("path,image\nin/a.tif,x\nin/b.tif,x", "each needs a channel"),
        ("path,image,z\nin/a.tif,x,1\nin/b.tif,x,1", "same channel, plane"),
        ("path,image,z,well\nin/a.tif,x,1,A1\nin/b.tif,x,2,A2", "the same plate, well"),
    ],
)
def test_invalid_manifest_is_refused(text, message):
    write_planes(["a.tif", "b.tif"])
    with pytest.raises(RancaError, match=message):
        inspect(write_text(Path("manifest.csv"), text))


def test_edited_manifest_changes_wells_and_channels_of_stored_results():
    write_planes(["a.tif", "b.tif"], shape=(16, 16))
    labels = {"x": draw_discs((16, 16), [(8, 8)])[1]}
    for channels, well, expected_intensity in (("12", "b2", 0), ("21", "C03", 1)):
        text = "Path;Image;Channel;Well\n" + "".join(
            f"in\\{name}.tif;x;{channel};{well}\n"
            for name, channel in zip("ab", channels, strict=True)
        )
        [row] = measure(write_text(Path("m.csv"), text), "out", labels=labels, channel=0)
        assert row["row"] == well[0].upper()
        [nucleus] = read_csv_rows(Path("out/x_nuclei.csv"))
        assert float(nucleus["mean_intensity"]) == expected_intensity
    assert measure("out")[0]["well"] == "C03"


def test_commands_print_how_files_were_read_and_keep_manifest(run_cli):
    write_planes(["x_f00d0.tif", "x_f00d1.tif", "notes.tif"], shape=(16, 16))
    save_tiff(Path("labels/x_f00.tif"), draw_discs((16, 16), [(8, 8)])[1])
    command = shlex.split("inspect in --pattern {image}d{channel}.tif -o m.csv")
    status, stdout, _ = run_cli(*command)
    assert status == 0
    assert "x_f00: 2 files; 16 x 16 pixels; channels 0 (0), 1 (1)" in stdout
    status, stdout, _ = run_cli(*shlex.split("measure m.csv --labels labels -o out --channel 0"))
    assert status == 0
    assert "read 2 files as m.csv lists them: 1 image; skipped notes.tif" in stdout
    [kept_path] = Path("out/.ranca/manifests").iterdir()
    assert read_layout(kept_path) == [("", TWO_CHANNELS)]
    write_text(Path("m.csv"), "edited")
    status, _, stderr = run_cli(*command)
    assert status == 1 and "--overwrite" in stderr
    assert Path("m.csv").read_text() == "edited"


def test_companion_ome_tiffs_are_the_channels_of_one_image():
    names = [f"morphology_focus_{index:04}.ome.tif" for index in range(2)]
    body = '<Channel Name="18S"/><Channel Name="DAPI"/>' + "".join(
        f'<TiffData FirstC="{index}"><UUID FileName="{name}">urn:uuid:{index}</UUID></TiffData>'
        for index, name in enumerate(names)
    )
    xml = (
        '<OME><Image><Pixels DimensionOrder="XYZCT" Type="uint16" SizeX="8" SizeY="8" SizeZ="1" '
        f'SizeC="2" SizeT="1" PhysicalSizeX="0.2" PhysicalSizeY="0.2">{body}</Pixels></Image></OME>'
    )
    for index, name in enumerate(names):
        tifffile.imwrite(name, np.full((8, 8), index, "u2"), description=xml, metadata=None)
    [entry] = find_inputs(".", False)
    [item] = entry.list_items(None)
    assert (entry.name, item.channels) == ("morphology_focus", ("18S", "DAPI"))
    assert item.source.voxel_um[1:] == (0.2, 0.2)
    assert (item.select_nuclear_channel(None)[0][FULL_BOX] == 1).all()


def write_ome_group(group, pixels):
    axes = [{"name": name, "type": "space"} for name in "yx"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1]}]}
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": [level]}]}
    group.create_array("0", data=pixels)


def test_mesospim_zarr_groups_are_channels():
    root = zarr.open_group("brain.ome.zarr", mode="w")
    for index, laser in enumerate((405, 561)):
        group = root.create_group(f"Mag1_Tile0_Ch{laser}_FltEmpty_Sh0_Rot0.ome.zarr")
        write_ome_group(group, np.full((8, 8), index, "u2"))
    assert read_layout(".") == [("", TWO_CHANNELS)]


def test_zarr_plate_has_its_own_wells_whatever_its_name():
    image, labels = draw_discs((16, 16), [(8, 8)])
    root = zarr.open_group("screen_P1.ome.zarr", mode="w")
    for path in ("B/2/0", "C/3/0"):
        write_ome_group(root.create_group(path), image)
    arrays = {f"screen_P1_s{index}": labels for index in range(2)}
    rows = measure("screen_P1.ome.zarr", "out", labels=arrays)
    assert [row["well"] for row in rows] == ["B02", "C03"]
