"""Reading the format variants that specific instruments and programs write."""

import json
import shutil
import subprocess
import sys
from functools import partial
from unittest import mock

import h5py
import hdf5plugin
import numpy as np
import pytest
import tifffile
import zarr
from helpers import list_image_items, read_nuclear_channel, read_summary_counts, save_tiff
from PIL import Image, ImageDraw

from eval.czi import write_czi
from ranca_jax import RancaError, segment, segment_files
from ranca_jax.io.image_source import FULL_BOX
from ranca_jax.io.label_files import read_labels

VOLUME = np.random.default_rng(0).integers(0, 4000, (6, 40, 48), np.uint16)
OME_TEMPLATE = (
    '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"{}</OME>'
)


def read_voxel_um(path):
    return list_image_items(path)[0].source.voxel_um


def write_plain_tiff(path, image, description=None, **options):
    """Write a TIFF without the metadata that tifffile adds by default."""
    tifffile.imwrite(path, image, description=description, metadata=None, ome=False, **options)
    return path


def spy_on_method(cls, name):
    """Return a context manager that counts the calls of a method without changing it."""
    return mock.patch.object(cls, name, autospec=True, side_effect=getattr(cls, name))


def test_read_tiff_takes_micro_manager_metadata_from_first_position(tmp_path):
    """The tags are in cm, the ImageJ text says um, and only the first file has channel names."""
    image_template = (
        '<Image ID="Image:{0}"><Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="48" SizeY="40" '
        'SizeZ="1" SizeC="2" SizeT="1"><Channel ID="C:{0}:0" Name="GFP"/>'
        '<Channel ID="C:{0}:1" Name="DAPI"/><TiffData PlaneCount="2">'
        '<UUID FileName="m_MMStack_Pos{0}.ome.tif">urn:uuid:{0}</UUID></TiffData></Pixels></Image>'
    )
    descriptions = [
        OME_TEMPLATE.format(
            f' UUID="urn:uuid:0">{image_template.format(0)}{image_template.format(1)}'
        ),
        OME_TEMPLATE.format(
            '><BinaryOnly MetadataFile="m_MMStack_Pos0.ome.tif" UUID="urn:uuid:0"/>'
        ),
    ]
    imagej_tag = (271, "s", 0, "ImageJ=1.53\nimages=2\nchannels=2\nunit=um\n", True)
    options = {"extratags": [imagej_tag], "resolution": (2e4, 2e4), "resolutionunit": 3}
    for position, description in enumerate(descriptions):
        path = tmp_path / f"m_MMStack_Pos{position}.ome.tif"
        write_plain_tiff(path, VOLUME[:2] + position, description, **options)
        # Change tag 271 into a second ImageDescription (270), as Micro-Manager writes it.
        path.write_bytes(path.read_bytes().replace(b"\x0f\x01\x02\0", b"\x0e\x01\x02\0"))
    assert read_voxel_um(path)[1:] == (0.5, 0.5)
    assert list_image_items(path)[0].channels == ("GFP", "DAPI")
    assert (read_nuclear_channel(path) == VOLUME[1] + 1).all()


@pytest.mark.parametrize(("resolution", "unit"), [(72, 2), (300, 2), (28.3465, 3), (118.11, 3)])
def test_read_tiff_ignores_print_resolution(resolution, unit, tmp_path):
    path = write_plain_tiff(
        tmp_path / "x.tif", VOLUME[0], resolution=(resolution, resolution), resolutionunit=unit
    )
    assert read_voxel_um(path) == (None, None, None)


def write_imagej_volume(path, **metadata):
    """Write VOLUME with a pixel size of 2 um, given in centimetres."""
    options = {"imagej": True, "resolution": (5000, 5000), "metadata": {"unit": "cm", **metadata}}
    return save_tiff(path, VOLUME, "ZYX", **options)


def test_read_tiff_reports_unset_z_step_as_unknown(tmp_path):
    assert read_voxel_um(write_imagej_volume(tmp_path / "x.tif")) == (None, 2, 2)


def test_segment_keeps_z_step_of_file_when_voxel_size_has_only_y_and_x(tmp_path):
    path = write_imagej_volume(tmp_path / "x.tif", spacing=4e-4)
    assert segment(path, voxel_size="0.5,0.5", fast=True).voxel_size == (4, 0.5, 0.5)
    with pytest.raises(RancaError, match="could be one size or two"):
        segment(path, voxel_size="1,625")


@pytest.fixture
def ome_series_paths(tmp_path):
    """One file for each plane of VOLUME. The first file's OME-XML refers to all of them."""
    filenames = [f"brain_C00_Z{z:04}.ome.tif" for z in range(len(VOLUME))]
    plane_elements = "".join(
        f'<TiffData FirstZ="{z}"><UUID FileName="{filename}">urn:uuid:{z}</UUID></TiffData>'
        for z, filename in enumerate(filenames)
    )
    attributes = (
        'SizeX="48" SizeY="40" SizeZ="6" SizeC="1" SizeT="1" DimensionOrder="XYZCT" Type="uint16"'
    )
    xml = OME_TEMPLATE.format(
        ' UUID="urn:uuid:0"><Image ID="Image:0">'
        f"<Pixels {attributes}>{plane_elements}</Pixels></Image>"
    )
    return [
        write_plain_tiff(tmp_path / filename, VOLUME[z], None if z else xml)
        for z, filename in enumerate(filenames)
    ]


def test_read_stack_rejects_ome_series_without_last_planes(ome_series_paths, tmp_path):
    for path in ome_series_paths[4:]:
        path.unlink()
    with pytest.raises(RancaError, match="plane 4 is missing"):
        list_image_items(tmp_path, stack=True)


def test_find_inputs_groups_z_numbered_files_without_stack_option(ome_series_paths, tmp_path):
    assert (read_nuclear_channel(tmp_path) == VOLUME).all()


def test_read_stack_accepts_rounded_terastitcher_positions(tmp_path):
    for z, plane in enumerate(VOLUME):
        save_tiff(tmp_path / f"001200_003400_{int(z * 37.5):06}.tif", plane)
    assert (read_nuclear_channel(tmp_path, stack=True) == VOLUME).all()
    (tmp_path / "001200_003400_000075.tif").unlink()
    with pytest.raises(RancaError, match="missing"):
        list_image_items(tmp_path, stack=True)


def test_read_tiff_reads_mesospim_bigtiff(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "x.btf", bigtiff=True) as file:
        for plane in VOLUME:
            metadata = {"spacing": 3, "unit": "um"}
            file.write(plane[None], contiguous=False, resolution=(0.25, 0.25), metadata=metadata)
    assert (read_nuclear_channel(path) == VOLUME).all()
    assert read_voxel_um(path) == (3, 4, 4)


@pytest.mark.parametrize(
    "options", [{"compression": "zlib"}, {"compression": "lzw", "imagej": True}]
)
def test_read_tiff_decodes_only_requested_page(options, tmp_path):
    path = save_tiff(tmp_path / "x.tif", np.tile(VOLUME, (50, 1, 1)), "ZYX", **options)
    [item] = list_image_items(path)
    volume = item.get_channel(0)
    with spy_on_method(tifffile.TiffFrame, "__init__") as frame_init:
        for z in (7, 200, 299):
            assert (volume[z : z + 1, :, :] == VOLUME[z % 6]).all()
    assert frame_init.call_count == 3


def test_read_tiff_reads_qptiff_channel_names_and_skips_thumbnail(tmp_path):
    template = "<{0}><ImageType>{{}}</ImageType><Name>{{}}</Name></{0}>".format(
        "PerkinElmer-QPI-ImageDescription"
    )
    tags = {
        "software": "PerkinElmer-QPI",
        "metadata": None,
        "resolution": (2e4, 2e4),
        "resolutionunit": 3,
    }
    with tifffile.TiffWriter(path := tmp_path / "slide.qptiff") as file:
        for plane, name in zip(VOLUME, ("Opal 520", "DAPI"), strict=False):
            file.write(plane, description=template.format("FullResolution", name), **tags)
        thumbnail = np.zeros((10, 12, 3), "u1")
        file.write(thumbnail, description=template.format("Thumbnail", ""), **tags)
    assert (read_nuclear_channel(path) == VOLUME[1]).all()
    assert read_voxel_um(path)[1:] == (0.5, 0.5)


def write_ome_zarr(path, voxels, axes, transformations):
    group = zarr.open_group(path, mode="w")
    group.create_array("s0", data=voxels, chunks=(*voxels.shape[:-2], 20, 24))
    datasets = [{"path": "s0", "coordinateTransformations": transformations}]
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets}]}
    return path


@pytest.mark.parametrize("unit", [{}, {"unit": "nanometer"}])
def test_segment_files_copies_ome_zarr_transform_to_labels(unit, tmp_path):
    axes = [{"name": name, "type": "space"} | unit for name in "zyx"]
    transformations = [
        {"type": "scale", "scale": [900, 300, 300]},
        {"type": "translation", "translation": [5, -60, 700]},
    ]
    path = write_ome_zarr(tmp_path / "v.ome.zarr", VOLUME, axes, transformations)
    segment_files(path, tmp_path / "out", fast=True)
    label_group = zarr.open_group(tmp_path / "out/v_labels.ome.zarr", mode="r")
    [multiscale] = label_group.attrs["ome"]["multiscales"]
    assert multiscale["axes"] == axes
    assert multiscale["datasets"][0]["coordinateTransformations"] == transformations


def test_read_zarr_identifies_ome_axes_by_type(tmp_path):
    axis_types = {"z": "channel", "row": "space", "col": "space"}
    axes = [{"name": name, "type": axis_type} for name, axis_type in axis_types.items()]
    transformations = [{"type": "scale", "scale": [1, 1, 1]}]
    path = write_ome_zarr(tmp_path / "v.zarr", VOLUME[:2], axes, transformations)
    assert (read_nuclear_channel(path, channel=1) == VOLUME[1]).all()


def test_read_imaris_reads_two_lz4_compressed_images(tmp_path):
    with h5py.File(path := tmp_path / "v.ims", "w") as file:
        for suffix, voxels in (("", VOLUME), ("1", VOLUME[::-1])):
            name = f"DataSet{suffix}/ResolutionLevel 0/TimePoint 0/Channel 0/Data"
            file.create_dataset(name, data=voxels, shuffle=True, **hdf5plugin.LZ4())
            info_group = file.create_group(f"DataSetInfo{suffix}/Image")
            for axis, length in zip("ZYX", voxels.shape, strict=True):
                info_group.attrs[axis] = np.frombuffer(str(length).encode(), "S1")
    # Read in a subprocess, because this process has already registered the LZ4 filter.
    script = (
        "import sys\n"
        "from ranca_jax.io.inputs import find_inputs\n"
        "items = find_inputs(sys.argv[1], False)[0].list_items(None)\n"
        "print([int(item.get_channel(0)[:, :, :][0].sum()) for item in items])"
    )
    process = subprocess.run([sys.executable, "-c", script, path], capture_output=True, check=True)
    assert json.loads(process.stdout) == [VOLUME[0].sum(), VOLUME[-1].sum()]


def test_read_big_data_viewer_interprets_int16_as_uint16(tmp_path):
    expected = VOLUME * 16  # exceeds the int16 range
    with h5py.File(path := tmp_path / "v.h5", "w") as file:
        file["t00000/s00/0/cells"] = expected.view(np.int16)
        file["s00/resolutions"] = [[1, 1, 1]]
    (tmp_path / "v.xml").write_text(
        '<SpimData><SequenceDescription><ImageLoader format="bdv.hdf5">'
        '<hdf5 type="relative">v.h5</hdf5></ImageLoader><ViewSetups><ViewSetup>'
        "<id>0</id><size>48 40 6</size><voxelSize><unit>um</unit><size>0.5 0.5 2</size></voxelSize>"
        "</ViewSetup></ViewSetups></SequenceDescription></SpimData>"
    )
    assert (read_nuclear_channel(path) == expected).all()
    assert read_voxel_um(path) == (2, 0.5, 0.5)


@pytest.fixture
def create_czi(tmp_path):
    """A function that writes tiles to a temporary CZI file and returns its path."""
    pytest.importorskip("czifile")
    return partial(write_czi, tmp_path / "x.czi")


def test_read_czi_assembles_tile_scan(create_czi):
    tiles = [
        (VOLUME[0, y : y + 24, x : x + 28], (x - 500, y), {"C": 0})
        for y in (0, 16)
        for x in (0, 20)
    ]
    assert (read_nuclear_channel(create_czi(tiles)) == VOLUME[0]).all()


def test_read_czi_converts_bgr_to_rgb(create_czi):
    gray = (VOLUME[0] // 16).astype("u1")
    path = create_czi([(np.dstack([gray, 0 * gray, 0 * gray]), (0, 0), {"C": 0})])
    assert (read_nuclear_channel(path) == gray).all()
    assert (read_nuclear_channel(path, channel="blue") == gray).all()


def test_read_czi_supports_mixed_bit_depths(create_czi):
    tiles = [(np.ones((40, 48), "u1"), (0, 0), {"C": 0}), (VOLUME[0], (0, 0), {"C": 1})]
    path = create_czi(tiles, channel_names=["Bright", "DAPI"])
    assert (read_nuclear_channel(path) == VOLUME[0]).all()


def test_read_czi_fills_missing_planes_of_aborted_acquisition_with_zeros(create_czi):
    acquired_planes = [(0, 0), (0, 1), (1, 0)]
    tiles = [(VOLUME[z], (0, 0), {"Z": z, "C": channel}) for z, channel in acquired_planes]
    [item] = list_image_items(create_czi(tiles))
    assert (item.get_channel(0)[FULL_BOX] == VOLUME[:2]).all()
    assert (item.get_channel(1)[FULL_BOX] == [VOLUME[0], 0 * VOLUME[1]]).all()


def test_read_czi_decodes_only_requested_plane(create_czi):
    from czifile import CziSubBlockSegmentData

    tiles = [(plane, (0, 0), {"Z": z}) for z, plane in enumerate(VOLUME)]
    [item] = list_image_items(create_czi(tiles, scale_x=5e-7, scale_y=5e-7, scale_z=2e-6))
    with spy_on_method(CziSubBlockSegmentData, "data") as decode_tile:
        assert (item.get_channel(0)[3:4, :, :] == VOLUME[3]).all()
    assert decode_tile.call_count == 1
    assert item.source.voxel_um == pytest.approx((2, 0.5, 0.5))


def test_segment_command_reports_xz_scan_and_continues(
    data_directory, culture_image, tmp_path, run_cli
):
    pytest.importorskip("liffile")
    save_tiff(tmp_path / "in/field.tif", culture_image[0])
    shutil.copy(data_directory / "formats/xz-example.lif", tmp_path / "in")
    status, _, stderr = run_cli("segment", tmp_path / "in", "-o", tmp_path / "out", "--channel", 0)
    assert status == 1
    assert "xz-example.lif" in stderr
    assert read_summary_counts(tmp_path / "out")["field"] > 0


def test_read_nd2_ignores_uncalibrated_voxel_size(data_directory, tmp_path):
    pytest.importorskip("nd2")
    calibrated_path = data_directory / "formats/cluster.nd2"
    uncalibrated_path = tmp_path / "x.nd2"
    flag = "bCalibrated\0".encode("utf-16-le")
    uncalibrated_path.write_bytes(calibrated_path.read_bytes().replace(flag + b"\1", flag + b"\0"))
    assert read_voxel_um(calibrated_path)[2]
    assert read_voxel_um(uncalibrated_path)[2] is None


@pytest.mark.parametrize("filename", ["palette.png", "palette.tif", "tinted.png", "captioned.jpg"])
def test_segment_count_is_independent_of_color_encoding(filename, culture_image, tmp_path):
    intensities = culture_image[0]
    gray = np.interp(intensities, np.percentile(intensities, [0, 100]), [5, 220]).astype("u1")
    gray = np.pad(gray, [(0, 40), (0, 0)], constant_values=np.median(gray))
    if filename.startswith("palette"):
        image = Image.fromarray(gray)
        palette = np.clip(np.arange(256)[:, None] * 3 - [510, 255, 0], 0, 255)
        image.putpalette(palette.astype("u1").tobytes())
    else:
        tint = [0, 0.6 if filename == "tinted.png" else 0, 1]
        image = Image.fromarray((gray[..., None] * tint).astype("u1"))
    if filename == "captioned.jpg":
        ImageDraw.Draw(image).rectangle((150, 284, 240, 289), "white")
        ImageDraw.Draw(image).text((165, 262), "50 um", "white", font_size=18)
    path = tmp_path / filename
    image.save(path, **({"quality": 90} if path.suffix == ".jpg" else {}))
    assert segment(path).count == pytest.approx(segment(gray).count, rel=0.03)


def test_read_labels_returns_palette_indices_of_indexed_png(tmp_path):
    expected = (VOLUME[0] % 3).astype("u1")
    image = Image.fromarray(expected)
    image.putpalette([255, 255, 255, 200, 0, 0, 0, 0, 0])
    image.save(tmp_path / "x.png")
    assert (read_labels(tmp_path / "x.png") == expected).all()
