"""The file naming schemes of instruments, as data."""

import re
from dataclasses import dataclass
from functools import cached_property

from ranca_jax.io.names import COLUMN_REGEX, MESOSPIM_REGEX, ROW_REGEX


@dataclass(frozen=True)
class Scheme:
    """How one instrument names its files.

    Attributes:
        name: The instrument. `--pattern` accepts it in place of a template.
        regex: Matches a whole file name without its suffix. The groups `name` and `name_suffix`
            form the image's name, `number` orders the channels, `filter` is a channel's number
            that has no name, `well_number` counts wells along the rows, and the other groups are
            manifest columns.
        auxiliary_regex: Matches the start of the name of a file that is no field.
        auxiliary_reason: What such a file is.
        directory_count: The number of parent directories that `regex` includes.
        is_distinctive: False if an ordinary name may fit too, as WT_P14_s1 does.
        is_self_evident: Whether a file that fits needs no support from the other files or from
            their metadata.
    """

    name: str
    regex: str
    auxiliary_regex: str = "(?!)"
    auxiliary_reason: str = ""
    directory_count: int = 0
    is_distinctive: bool = True
    is_self_evident: bool = False

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(self.regex)


_PLATE = r"(?:(?P<plate>.*)_)?"
_WELL = rf"(?P<well>{ROW_REGEX}(?=\d\d){COLUMN_REGEX})"  # with two digits
_GUID = r"(?i:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})"
_SITE = r"_s(?P<site>\d+)"
_WAVELENGTH = r"_(?P<channel>w(?P<number>\d))"
_PLANE_AND_TIME = r"(?:_z(?P<z>\d+))?(?:_t(?P<time>\d+))?"
_THUMBNAIL = (rf".*_(?i:thumb){_GUID}?$", "a thumbnail")
_STAGE_PLANE = r"(?:\d{6}_\d{6}_)?(?P<z>\d{6})"
_SMARTSPIM_CHANNEL = r"(?P<channel>Ex_(?P<number>\d{3})_(?:Em_\d+|Ch\d+))"

# The first scheme that all images of a directory fit is used.
SCHEMES = (
    # Opera and Operetta: r02c02f01p01-ch1sk1fk1fl1
    Scheme(
        "Opera",
        r"(?P<name>(?P<well>r\d\dc\d\d)f(?P<site>\d+))p(?P<z>\d+)-(?P<channel>ch(?P<number>\d+))"
        r"(?:(?:sk|t)(?P<time>\d+))?(?:fk\d+)?(?:fl\d+)?",
    ),
    # assay_B02_T0001F001L01A01Z01C01, beside dark-current and shading references
    Scheme(
        "CellVoyager",
        rf"(?P<name>{_PLATE}{_WELL})_T(?P<time>\d+)(?P<name_suffix>F(?P<site>\d+))"
        r"L\d+A\d+Z(?P<z>\d+)(?P<channel>C(?P<number>\d+))",
        r"DC_.*CAM\d|SC_BP",
        "a correction image",
    ),
    # W0018F0001T0001Z001C1
    Scheme(
        "CQ1",
        r"(?P<name>W(?P<well_number>\d{4})F(?P<site>\d{4}))T(?P<time>\d{4})Z(?P<z>\d{3})"
        r"(?P<channel>C(?P<number>\d+))",
    ),
    # B2_01_1_1_DAPI_001
    Scheme(
        "Cytation",
        rf"(?P<name>(?P<well>{ROW_REGEX}{COLUMN_REGEX})(?:ROI\d+)?_(?:-\d|\d\d?))_(?P<number>\d)"
        r"(?P<name_suffix>_(?P<site>\d+))(?:Z(?P<z>\d+))?_(?P<channel>.+)_(?P<time>\d{3})",
    ),
    # B - 02(fld 1 wv UV - DAPI z 1)
    Scheme(
        "IN Cell",
        rf"(?P<name>{_PLATE}(?P<well>{ROW_REGEX}(?: - )?{COLUMN_REGEX}))"
        r"\((?:(?P<name_suffix>fld (?P<site>\d+)) ?)?(?:wv (?P<channel>.+?))?"
        r"(?: ?z (?P<z>\d+))?(?:[ -]*time (?P<time>\d+)(?: - \d+ ?ms)?)?\)(?<!\(\))",
        r".*\)_thumb$",
        "a thumbnail",
    ),
    # ArrayScan, CellInsight and EVOS: plate_B02f00d0
    Scheme(
        "ArrayScan",
        rf"(?P<name>(?P<plate>.*?))(?:_z(?P<z>\d+)_\d)?(?:^|_)"
        rf"(?P<name_suffix>{_WELL}f(?P<site>\d+))(?P<channel>d(?P<number>\d))",
    ),
    # assay_B02_s1_w1, or any ImageXpress name with a GUID
    Scheme(
        "ImageXpress",
        rf"(?=.*(?:_s\d+_w\d|{_GUID}))(?P<name>{_PLATE}{_WELL}(?:{_SITE})?)(?:{_WAVELENGTH})?"
        rf"{_GUID}?{_PLANE_AND_TIME}",
        *_THUMBNAIL,
    ),
    # With one wavelength, assay_B02_s1; with one site, assay_B02_w1
    Scheme(
        "ImageXpress",
        rf"(?P<name>{_PLATE}{_WELL}(?=_[sw]\d)(?:{_SITE})?)(?:{_WAVELENGTH})?{_PLANE_AND_TIME}",
        *_THUMBNAIL,
        is_distinctive=False,
    ),
    # brain_Mag1x_Tile0_Ch405_Sh0_Rot0, beside maximum projections
    Scheme("mesoSPIM", rf"(?!MAX_){MESOSPIM_REGEX}", "MAX_", "a projection"),
    # Raw tiles: Ex_488_Em_525/483090/483090_713010/000020
    Scheme(
        "SmartSPIM",
        rf"{_SMARTSPIM_CHANNEL}/\d{{6}}/(?P<name>(?P<tile>\d{{6}}_\d{{6}}))/"
        rf"{_STAGE_PLANE}",
        directory_count=3,
        is_self_evident=True,
    ),
    # Stitched planes: Ex_488_Em_525_stitched/483090_713010_000020
    Scheme(
        "SmartSPIM",
        rf"{_SMARTSPIM_CHANNEL}(?:_stitched)?/\d{{6}}_\d{{6}}_(?P<z>\d{{6}})",
        directory_count=1,
        is_self_evident=True,
    ),
    # 072000/072000_154000/072000_154000_138990
    Scheme(
        "TeraStitcher",
        rf"\d{{6}}/(?P<name>(?P<tile>\d{{6}}_\d{{6}}))/{_STAGE_PLANE}",
        directory_count=2,
        is_self_evident=True,
    ),
    # An UltraMicroscope's mosaic: 15-20-28_brain_UltraII[00 x 01]_C00_xyz-Table Z0000
    Scheme(
        "LaVision",
        r"(?P<name>(?P<acquisition>.+)_(?:Ultra\w*|Blaze)\[(?P<tile>\d+ x \d+)\])"
        r"(?:_C\d+(?=.* Filter)|_(?P<channel>C(?P<number>\d+)))?(?:_xyz-Table Z(?P<z>\d+))?"
        r"(?:_\w+ Filter(?P<filter>\d+))?",
        is_self_evident=True,
    ),
)
