"""Made-up tile scans, in the layouts of instruments and stitchers."""

import json
from itertools import product
from typing import NamedTuple

import numpy as np
import tifffile
from helpers import save_tiff, write_text
from scipy.ndimage import gaussian_filter

from ranca_jax.io.inputs import find_inputs
from ranca_jax.io.tiles.assembly import assemble_mosaics
from ranca_jax.options import parse_options

VOXEL_UM = (2.0, 0.5, 0.5)


class CutTile(NamedTuple):
    row: int
    column: int
    origin: np.ndarray  # (z, y, x), in voxels
    given_origin: np.ndarray  # with the stage's error
    voxels: np.ndarray  # (..., z, y, x)

    @property
    def given_um(self):
        return (self.given_origin * VOXEL_UM).tolist()


def create_texture(shape, seed=0):
    """Return smooth random uint16 voxels, with a (z, y, x) or (c, z, y, x) `shape`."""
    noise = np.random.default_rng(seed).normal(size=shape)
    return (4000 + 3000 * gaussian_filter(noise, 1.5, axes=(-2, -1))).astype(np.uint16)


def cut_tiles(volume, grid=(2, 2), overlap=16, max_error=3, gains=(1,), seed=0):
    """Cut `volume` into tiles that cover it. Each given origin is up to `max_error` voxels off."""
    rng = np.random.default_rng(seed)
    lengths = volume.shape[-2:]
    sizes = [-(-(length + (n - 1) * overlap) // n) for length, n in zip(lengths, grid, strict=True)]
    tiles = []
    for index, (row, column) in enumerate(product(*map(range, grid))):
        y, x = np.minimum(
            np.multiply((row, column), np.subtract(sizes, overlap)), np.subtract(lengths, sizes)
        )
        voxels = volume[..., y : y + sizes[0], x : x + sizes[1]] * gains[index % len(gains)]
        error = rng.integers(-max_error, max_error + 1, 3) * [0, 1, 1]
        origin = np.array([0, y, x])
        tiles.append(
            CutTile(row, column, origin, origin + error, np.rint(voxels).astype(np.uint16))
        )
    return tiles


def write_csv_scan(directory, tiles, **options):
    """Write a TIFF file for each tile, and return the path of their table of positions."""
    lines = ["image,z_um,y_um,x_um"]
    sizes = {f"PhysicalSize{axis}": size for axis, size in zip("ZYX", VOXEL_UM, strict=True)}
    for index, tile in enumerate(tiles):
        axes = "CZYX"[-tile.voxels.ndim :]
        save_tiff(
            directory / f"t{index}.tif", tile.voxels, axes, ome=True, metadata=sizes, **options
        )
        lines.append(",".join(map(str, [f"t{index}.tif", *tile.given_um])))
    return write_text(directory.with_suffix(".csv"), "\n".join(lines))


def write_smartspim(directory, tiles):
    settings = {"µm/pix": str(VOXEL_UM[1]), "Z step (µm)": str(VOXEL_UM[0])}
    write_text(directory / "metadata.json", json.dumps({"session_config": settings}))
    for tile in tiles:
        _, y, x = (f"{round(10 * length_um) + 400_000:06}" for length_um in tile.given_um)
        for channel, volume in zip(("Ex_488_Ch0", "Ex_561_Ch1"), tile.voxels, strict=True):
            for z, plane in enumerate(volume):
                save_tiff(directory / channel / x / f"{x}_{y}" / f"{20 * z:06}.tiff", plane)


def write_mesospim(directory, tiles):
    """Write a scan whose stage has y against the image's, with a light sheet from each side."""
    directory.mkdir(parents=True)
    for (index, tile), channel in product(enumerate(tiles), range(2)):
        name = f"brain_Mag1x_Tile{index}_Ch{(488, 561)[channel]}_Sh{tile.column}_Rot0.tiff"
        tifffile.imwrite(
            directory / name, tile.voxels[channel], imagej=True, metadata={"axes": "ZYX"}
        )
        _, y, x = tile.given_um
        write_text(
            directory / f"{name}_meta.txt",
            f"[Metadata for file] D:/{name}\n\n[CFG] \n[Laser] 488 nm\n[Pixelsize in um] 0.5\n\n"
            f"[POSITION] \n[x_pos] {x - 900}\n[y_pos] {-y}\n[z_start] -10.0\n[z_end] 0.0\n"
            "[z_stepsize] 2.0\n[z_planes] 5\n[rot] 0.0\n",
        )


def write_lavision(directory, tiles, as_planes=True):
    """Write a scan in which only each tile's first file has the TileConfiguration."""

    def format_name(tile, channel, z):
        suffix = f"_xyz-Table Z{z:04}" if as_planes else ""
        label = f"{tile.row:02} x {tile.column:02}"
        return f"15-20-28_brain_UltraII[{label}]_C{channel:02}{suffix}.ome.tif"

    configuration = "2" + "".join(
        f"\n{format_name(tile, 0, 0)};;({tile.given_um[2] - 72.5}, {1584 - tile.given_um[1]})"
        for tile in tiles
    )
    for tile in tiles:
        _, depth, height, width = tile.voxels.shape
        keys = list(product(range(2), range(depth if as_planes else 1)))
        files = "".join(
            f'<TiffData FirstC="{c}" FirstZ="{z}"><UUID FileName="{format_name(tile, c, z)}">'
            f"urn:uuid:{c}{z}</UUID></TiffData>"
            for c, z in keys
        )
        for channel, z in keys:
            custom = f'<TileConfiguration TileConfiguration="{configuration}"/>' * (
                channel + z == 0
            )
            xml = (
                '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2008-02">'
                f'<Image ID="Image:0"><Pixels DimensionOrder="XYZCT" PixelType="uint16" SizeC="2" '
                f'SizeT="1" SizeX="{width}" SizeY="{height}" SizeZ="{depth}" PhysicalSizeX="0.5" '
                f'PhysicalSizeY="0.5" PhysicalSizeZ="2">{files}</Pixels>'
                f"<CustomAttributes>{custom}</CustomAttributes></Image></OME>"
            )
            directory.mkdir(exist_ok=True)
            tifffile.imwrite(
                directory / format_name(tile, channel, z),
                tile.voxels[channel, z] if as_planes else tile.voxels[channel],
                description=xml,
                metadata=None,
                photometric="minisblack",
            )


def write_ome_tiff(directory, tiles):
    """Write one file with a series for each tile, on a stage whose axes are the image's swapped."""
    directory.mkdir()
    with tifffile.TiffWriter(directory / "scan.ome.tif") as writer:
        for tile in tiles:
            _, y, x = tile.given_um
            plane_count = np.prod(tile.voxels.shape[:2])
            position = {"PositionX": y / 1000, "PositionXUnit": "mm", "PositionY": -x}
            metadata = {
                "axes": "CZYX",
                **{f"PhysicalSize{axis}": size for axis, size in zip("ZYX", VOXEL_UM, strict=True)},
                "Plane": {key: [value] * plane_count for key, value in position.items()},
            }
            writer.write(tile.voxels, metadata=metadata, photometric="minisblack")


def write_mesospim_zarr(directory, tiles):
    import zarr

    root = zarr.open_group(directory / "brain.ome.zarr", mode="w")
    for (index, tile), channel in product(enumerate(tiles), range(2)):
        group = root.create_group(
            f"Mag1_Tile{index}_Ch{(488, 561)[channel]}_FltEmpty_Sh0_Rot0.ome.zarr"
        )
        group.create_array("0", data=tile.voxels[channel])
        steps = [
            {"type": "scale", "scale": list(VOXEL_UM)},
            {"type": "translation", "translation": tile.given_um},
        ]
        axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
        datasets = [{"path": "0", "coordinateTransformations": steps}]
        group.attrs["ome"] = {
            "version": "0.5",
            "multiscales": [{"axes": axes, "datasets": datasets}],
        }


def write_big_stitcher_xml(path, tiles, loader, refinement=None):
    """Write a data set of one channel. `refinement` gives a tile's top transform as 12 numbers."""

    def format_transform(name, values):
        affine = f"<affine>{' '.join(map(str, values))}</affine>"
        return f'<ViewTransform type="affine"><Name>{name}</Name>{affine}</ViewTransform>'

    setups = registrations = ""
    for index, tile in enumerate(tiles):
        z, y, x = tile.given_origin
        setups += (
            f"<ViewSetup><id>{index}</id>"
            "<voxelSize><unit>um</unit><size>0.5 0.5 2</size></voxelSize>"
            f"<attributes><channel>0</channel><tile>{index}</tile></attributes></ViewSetup>"
        )
        registrations += (
            f'<ViewRegistration timepoint="0" setup="{index}">'
            + (format_transform("Stitching Transform", refinement(tile)) if refinement else "")
            + format_transform(
                "Translation to Regular Grid", [1, 0, 0, x, 0, 1, 0, y, 0, 0, 1, 4 * z]
            )
            + format_transform("calibration", [1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 4, 0])
            + "</ViewRegistration>"
        )
    return write_text(
        path,
        f"<SpimData><SequenceDescription>{loader}<ViewSetups>{setups}</ViewSetups>"
        f"</SequenceDescription><ViewRegistrations>{registrations}</ViewRegistrations></SpimData>",
    )


def open_mosaics(inputs, tiles="metadata", **keywords):
    """Return the registered mosaics of `inputs`."""
    options = parse_options(tiles=tiles, **keywords)
    naming = options.naming
    return assemble_mosaics(find_inputs(inputs, naming.pop("stack"), **naming), options)


def read_all_channels(mosaic):
    """Return the (c, z, y, x) voxels of a mosaic."""
    [item] = mosaic.list_items(None)
    return np.stack([item.get_channel(k)[(slice(None),) * 3] for k in range(len(item.channels))])
