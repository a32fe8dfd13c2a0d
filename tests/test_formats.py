"""Reading the standard image formats, and rejecting damaged files."""

import struct
import sys

import h5py
import imageio.v3 as iio
import numpy as np
import pytest
import tifffile
import zarr
from helpers import list_image_items, read_nuclear_channel, save_tiff

from ranca_jax import RancaError
from ranca_jax.io.image_source import FULL_BOX

VOLUME = np.random.default_rng(0).integers(0, 4000, (5, 40, 48), np.uint16)
GRAY = (VOLUME[0] // 16).astype(np.uint8)


@pytest.mark.parametrize(
    "options",
    [
        {"byteorder": ">"},
        {"bigtiff": True},
        {"imagej": True},
        {"ome": True},
        {"tile": (16, 16)},
        *({"compression": codec} for codec in ("lzw", "zlib", "zstd")),
    ],
)
def test_read_tiff_supports_each_variant(options, tmp_path):
    path = save_tiff(tmp_path / "v.tif", VOLUME, "ZYX", **options)
    assert (read_nuclear_channel(path) == VOLUME).all()


@pytest.mark.parametrize("plane_count", [3, 4, 5])
def test_read_tiff_takes_axes_from_metadata_not_from_shape(plane_count, tmp_path):
    image = VOLUME[:plane_count]
    assert list_image_items(save_tiff(tmp_path / "z.tif", image, "ZYX"))[0].shape == image.shape
    assert len(list_image_items(save_tiff(tmp_path / "t.tif", image, "TYX"))) == plane_count
    multichannel_path = save_tiff(tmp_path / "c.tif", image, "CYX")
    assert (read_nuclear_channel(multichannel_path, channel=2) == image[2]).all()
    with pytest.raises(RancaError, match="--channel"):
        read_nuclear_channel(multichannel_path)
    planar_options = {"photometric": "rgb", "planarconfig": "separate"} if plane_count < 5 else {}
    for options in ({}, planar_options):
        path = save_tiff(tmp_path / "no_axes.tif", image, **options)
        with pytest.raises(RancaError, match="--axes"):
            list_image_items(path)
        assert (read_nuclear_channel(path, axes="ZYX") == image).all()


def test_read_tiff_stacks_appended_planes(tmp_path):
    for plane in VOLUME:
        tifffile.imwrite(tmp_path / "v.tif", plane, append=True)
    assert (read_nuclear_channel(tmp_path / "v.tif", axes="ZYX") == VOLUME).all()


def test_read_tiff_reads_ome_channel_names_and_voxel_size(tmp_path):
    metadata = {
        "Channel": {"Name": ["GFP", "DAPI"]},
        "PhysicalSizeX": 500,
        "PhysicalSizeXUnit": "nm",
        "PhysicalSizeY": 0.5,
    }
    path = save_tiff(tmp_path / "v.ome.tif", VOLUME[:2], "CYX", metadata=metadata)
    assert list_image_items(path)[0].source.voxel_um == (None, 0.5, 0.5)
    assert (read_nuclear_channel(path) == VOLUME[1]).all()
    assert (read_nuclear_channel(path, channel="gfp") == VOLUME[0]).all()
    with pytest.raises(RancaError, match=r"0 \(GFP\), 1 \(DAPI\)"):
        read_nuclear_channel(path, channel="RFP")


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(
    "components",
    [[GRAY] * 3, [GRAY] * 3 + [0 * GRAY + 255], [0 * GRAY, 0 * GRAY, GRAY]],
    ids=["rgb", "rgba", "blue"],
)
def test_select_nuclear_channel_extracts_single_stain_from_color(components, suffix, tmp_path):
    iio.imwrite(path := tmp_path / f"x.{suffix}", np.dstack(components))
    assert (read_nuclear_channel(path) == GRAY).all()


def test_select_nuclear_channel_requires_channel_for_two_stains(tmp_path):
    iio.imwrite(path := tmp_path / "x.png", np.dstack([0 * GRAY, GRAY[::-1], GRAY]))
    with pytest.raises(RancaError, match="--channel"):
        read_nuclear_channel(path)
    assert (read_nuclear_channel(path, channel="blue") == GRAY).all()


def test_read_jpeg_matches_within_compression_error(tmp_path):
    iio.imwrite(path := tmp_path / "x.jpg", GRAY, quality=100)
    np.testing.assert_allclose(read_nuclear_channel(path)[0].astype(int), GRAY, atol=3)


def test_read_png_preserves_16_bits(tmp_path):
    iio.imwrite(path := tmp_path / "x.png", VOLUME[0])
    assert (read_nuclear_channel(path) == VOLUME[0]).all()


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_read_zarr_reads_ome_voxels_and_voxel_size(version, tmp_path):
    path = tmp_path / "v.ome.zarr"
    group = zarr.open_group(path, mode="w", zarr_format=2 if version == "0.4" else 3)
    group.create_array("0", data=VOLUME[None], chunks=(1, 2, 16, 16))
    axes = [{"name": "c"}, *({"name": name, "unit": "micrometer"} for name in "zyx")]
    transformations = [{"type": "scale", "scale": [1, 2.5, 0.75, 0.75]}]
    datasets = [{"path": "0", "coordinateTransformations": transformations}]
    metadata = {"multiscales": [{"axes": axes, "datasets": datasets}]}
    group.attrs.update(metadata if version == "0.4" else {"ome": metadata})
    assert (read_nuclear_channel(path) == VOLUME).all()
    assert list_image_items(path)[0].source.voxel_um == (2.5, 0.75, 0.75)


def test_read_zarr_reads_plain_big_endian_array_with_given_axes(tmp_path):
    zarr.create_array(path := tmp_path / "v.zarr", data=VOLUME.T.astype(">u2"), zarr_format=2)
    with pytest.raises(RancaError, match="--axes"):
        list_image_items(path)
    assert (read_nuclear_channel(path, axes="XYZ") == VOLUME).all()


def test_read_imaris_removes_padding_and_reads_metadata(tmp_path):
    def set_attributes(group, **attributes):
        for name, value in attributes.items():
            group.attrs[name] = np.frombuffer(str(value).encode(), "S1")

    with h5py.File(path := tmp_path / "v.ims", "w") as file:
        for index, name in enumerate(["Fos", "Hoechst"]):
            padded = np.pad(VOLUME * index, [(0, 3), (0, 24), (0, 16)])
            file[f"DataSet/ResolutionLevel 0/TimePoint 0/Channel {index}/Data"] = padded
            set_attributes(file.create_group(f"DataSetInfo/Channel {index}"), Name=name)
        info_group = file.create_group("DataSetInfo/Image")
        set_attributes(info_group, X=48, Y=40, Z=5, Unit="um", ExtMax0=24, ExtMax1=30, ExtMax2=10)
        set_attributes(info_group, ExtMin0=0, ExtMin1=10, ExtMin2=0)
    assert (read_nuclear_channel(path) == VOLUME).all()
    assert list_image_items(path)[0].source.voxel_um == (2, 0.5, 0.5)


def test_read_stack_sorts_numerically_and_rejects_mismatched_or_missing_plane(tmp_path):
    for z in range(21):
        save_tiff(tmp_path / f"{z}.tif", GRAY * 0 + z)
    assert read_nuclear_channel(tmp_path, stack=True)[:, 0, 0].tolist() == list(range(21))
    save_tiff(tmp_path / "7.tif", GRAY[1:])
    with pytest.raises(RancaError, match=r"7\.tif is \(39, 48\)"):
        list_image_items(tmp_path, stack=True)
    (tmp_path / "7.tif").unlink()
    with pytest.raises(RancaError, match="plane 7 is missing"):
        list_image_items(tmp_path, stack=True)


def test_read_stack_opens_only_requested_file_of_multi_file_ome_series(tmp_path, monkeypatch):
    format_name = "15-20-28_brain_UltraII[00 x 00]_C{:02}_xyz-Table Z{:04}.ome.tif".format
    plane_elements = "".join(
        f'<TiffData FirstC="{channel}" FirstZ="{z}">'
        f'<UUID FileName="{format_name(channel, z)}">urn:uuid:{channel}{z}</UUID></TiffData>'
        for channel, z in np.ndindex(2, 5)
    )
    xml = (
        '<?xml version="1.0"?><OME '
        'xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:00">'
        '<Image ID="Image:0"><Pixels DimensionOrder="XYZCT" Type="uint16" SizeX="48" SizeY="40" '
        'SizeZ="5" SizeC="2" SizeT="1" PhysicalSizeX="0.5" PhysicalSizeY="0.5" PhysicalSizeZ="4">'
        f"{plane_elements}</Pixels></Image></OME>"
    )
    for channel, z in np.ndindex(2, 5):
        tifffile.imwrite(
            tmp_path / format_name(channel, z),
            VOLUME[z] + channel,
            description=None if channel or z else xml,
            metadata=None,
            ome=False,
        )
    assert (read_nuclear_channel(tmp_path, channel="C01", stack=True) == VOLUME + 1).all()
    [item] = list_image_items(tmp_path, stack=True)
    assert item.source.voxel_um == (4, 0.5, 0.5)
    opened_paths = set()
    original_init = tifffile.TiffFile.__init__

    def record_open(self, file, *arguments, **options):
        opened_paths.add(str(file))
        original_init(self, file, *arguments, **options)

    monkeypatch.setattr(tifffile.TiffFile, "__init__", record_open)
    first_path = tmp_path / format_name(0, 0)
    assert (item.get_channel(0)[0:1, :, :] == VOLUME[0]).all()
    assert (read_nuclear_channel(first_path) == VOLUME[0]).all()
    assert opened_paths == {str(first_path)}


def test_read_stack_has_no_z_step_for_single_imagej_planes(tmp_path):
    options = {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "um"}}
    for z in range(2):
        save_tiff(tmp_path / f"{z}.tif", GRAY, **options)
    assert list_image_items(tmp_path, stack=True)[0].source.voxel_um == (None, 0.5, 0.5)


@pytest.mark.parametrize("remaining_fraction", [0.3, 0.6, 0.9])
@pytest.mark.parametrize(
    "options", [{}, {"imagej": True}, {"ome": True}, {"compression": "zlib"}, {"tile": (16, 16)}]
)
def test_read_tiff_rejects_truncated_file(options, remaining_fraction, tmp_path):
    path = save_tiff(tmp_path / "v.tif", VOLUME, "ZYX", **options)
    path.write_bytes(path.read_bytes()[: int(remaining_fraction * path.stat().st_size)])
    with pytest.raises(RancaError, match=r"v\.tif"):
        read_nuclear_channel(path, axes="ZYX")


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_read_png_or_jpeg_rejects_truncated_file(suffix, tmp_path):
    iio.imwrite(path := tmp_path / f"x.{suffix}", GRAY)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(RancaError, match=path.name):
        read_nuclear_channel(path)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_read_tiff_rejects_header_with_shape_larger_than_file(compression, tmp_path):
    tifffile.imwrite(path := tmp_path / "x.tif", GRAY, compression=compression, metadata=None)
    with tifffile.TiffFile(path) as file:
        tags = file.pages[0].tags
        offsets = [tags[name].valueoffset for name in ("ImageWidth", "ImageLength", "RowsPerStrip")]
    content = bytearray(path.read_bytes())
    for offset in offsets:
        struct.pack_into("<I", content, offset, 60_000)
    path.write_bytes(content)
    with pytest.raises(RancaError, match=r"declares the shape \(60000, 60000\)"):
        list_image_items(path)


def test_read_zarr_rejects_shape_above_voxel_limit(tmp_path):
    zarr.create_array(path := tmp_path / "v.zarr", shape=(10**6,) * 3, chunks=(8, 8, 8), dtype="u1")
    with pytest.raises(RancaError, match="exceeds the limit"):
        list_image_items(path)


def test_read_czi_names_missing_vendor_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "czifile", None)
    (tmp_path / "x.czi").touch()
    with pytest.raises(RancaError, match="vendor"):
        list_image_items(tmp_path / "x.czi")


@pytest.mark.parametrize(
    ("pattern", "item_count", "shape", "channel_count", "voxel_um"),
    [
        ("*.ome.tif", 20, (1, 256, 256), 1, (5.23, 5.23)),
        ("xy_*", 1, (1, 253, 269), 1, (0.2, 0.2)),
        ("*golgi*", 1, (1, 220, 204), 2, (0.516, 0.516)),
        ("*nup*", 1, (1, 420, 476), 2, (0, 0)),
        ("xyz_8*", 1, (37, 118, 132), 1, (4, 0.829, 0.829)),
        ("xyzc*", 1, (45, 130, 133), 2, (0.499, 0.512, 0.512)),
        ("*.zarr", 3, (2, 512, 512), 1, (1, 1, 1)),
        ("*.czi", 2, (2, 251, 251), 1, (0.3, 0.196, 0.196)),
        ("*.nd2", 3, (10, 31, 38), 2, (0.5, 0.168, 0.168)),
        ("*.lif", 4, (11, 64, 64), 10, (0.5, 0.105, 0.105)),
    ],
)
def test_readers_return_shape_and_metadata_of_real_files(
    pattern, item_count, shape, channel_count, voxel_um, data_directory
):
    if pattern[-3:] in ("czi", "nd2", "lif"):
        pytest.importorskip("liffile")
    items = list_image_items(next((data_directory / "formats").glob(pattern)))
    last_item = items[-1]
    assert len(items) == item_count
    assert len(last_item.channels) == channel_count
    assert last_item.get_channel(0)[FULL_BOX].shape == shape
    sizes_um = [size or 0 for size in last_item.source.voxel_um]
    assert sizes_um[-len(voxel_um) :] == pytest.approx(voxel_um, rel=0.005)
