"""The arguments and options that several subcommands share, with their help texts."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Inputs = Annotated[
    list[Path],
    Argument(help="The image files to read, directories that contain them, or a manifest."),
]
OutputDirectory = Annotated[Path, Option("-o", "--out", help="Write the output to this directory.")]
ModelDirectory = Annotated[
    Path | None,
    Option(help="Use the model in this directory. The default is the model that comes with ranca."),
]

Channel = Annotated[
    str | None,
    Option(help="Find nuclei in this channel. Give its name, or its number counted from 0."),
]
Axes = Annotated[
    str | None,
    Option(
        help="Give the order of the image's axes, such as ZYX or CYX, if the file does not record "
        "it. C is the channel, Z is depth and T is time."
    ),
]
Stack = Annotated[
    bool, Option("--stack", help="Read the files in each directory as the planes of one volume.")
]
Recursive = Annotated[
    bool, Option("--recursive", "-r", help="Look for images in subdirectories too.")
]
Group = Annotated[
    bool | None,
    Option(
        help="Choose whether files whose names differ only by a channel, plane or time point are "
        "read as one image. By default they are, unless the names are ambiguous."
    ),
]
Pattern = Annotated[
    str | None,
    Option(
        help="Say what the parts of each file name mean, such as '{well}_{channel}.tif'. The "
        "fields are image, channel, z, time, plate, well, site, tile and acquisition, and {} "
        "matches anything."
    ),
]
Tiles = Annotated[
    str | None,
    Option(
        metavar="POSITIONS",
        help="Count overlapping tiles as one image. Give 'metadata', a BigStitcher or TeraStitcher "
        "XML file, or a CSV file with the columns image, z_um, y_um and x_um.",
    ),
]
VoxelSize = Annotated[
    str | None, Option(help="Give the size of a voxel in micrometres, as Z,Y,X or Y,X.")
]

Diameter = Annotated[
    float | None,
    Option(
        help="Give the diameter of a typical nucleus, in pixels. By default it is estimated from "
        "the image."
    ),
]
Planes = Annotated[
    float | None,
    Option(
        help="Give the number of planes that a typical nucleus spans. By default it is estimated "
        "from the image."
    ),
]

Markers = Annotated[
    list[str] | None,
    Option(
        "--marker",
        help="Classify each nucleus as positive or negative in this channel, such as GFP. Write "
        "GFP=500 to set the threshold yourself, GFP:ring to measure around the nucleus, or "
        "GFP:cell to measure the whole cell. Repeat the option for more channels.",
    ),
]
Spots = Annotated[
    list[str] | None,
    Option(
        metavar="CHANNEL[=THRESHOLD]",
        help="Count the foci of each nucleus in this channel, such as GFP. Write GFP=40 to set the "
        "threshold yourself. Repeat the option for more channels.",
    ),
]
Regions = Annotated[
    list[Path] | None,
    Option(
        help="Count nuclei by region. Give an atlas image, outlines from QuPath or ImageJ, a "
        "brainreg directory, or a directory that has one of these for each image."
    ),
]
RegionNames = Annotated[
    Path | None,
    Option(help="Read each region's name and parent region from this table or structure tree."),
]
Hemispheres = Annotated[
    Path | None,
    Option(
        help="Count the left and right hemispheres separately. Give an image that labels them and "
        "has the same shape as the atlas."
    ),
]
Samples = Annotated[
    Path | None,
    Option(help="Read a sample sheet: a CSV or xlsx table that describes each image or well."),
]
MinDiameter = Annotated[
    str | None, Option(help="Leave out nuclei that are narrower than this, such as 5um or 8px.")
]
MaxDiameter = Annotated[
    str | None, Option(help="Leave out nuclei that are wider than this, such as 30um or 60px.")
]
MinConfidence = Annotated[
    float | None, Option(help="Leave out nuclei whose confidence, from 0 to 1, is below this.")
]
ExcludeBorder = Annotated[
    bool, Option("--exclude-border", help="Leave out nuclei that touch the edge of the image.")
]
Expand = Annotated[
    str | None,
    Option(help="Approximate cells by growing each nucleus by this distance, such as 5um or 8px."),
]
Outlines = Annotated[
    list[str] | None,
    Option(help="Write the nuclei's outlines for imagej or qupath. Repeat the option for both."),
]
AnnData = Annotated[
    bool,
    Option("--anndata", help="Also write the table of nuclei for scanpy and squidpy, as .h5ad."),
]

Workers = Annotated[
    int | None,
    Option(
        min=1,
        help="Use this many worker processes. The default is as many as the computer can run.",
    ),
]
Scheduler = Annotated[
    str | None, Option(help="Run on a cluster, through the Dask scheduler at this address.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace earlier results, even files that you have edited.")
]
