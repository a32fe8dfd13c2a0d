"""The options that affect a segmentation's results, and the parsers of their text forms."""

import numbers
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ranca_jax.config import Settings, UnitInterval, validate_settings

MAX_MARKER_COUNT = 8
SEGMENTATION_OPTIONS = {
    "channel",
    "axes",
    "stack",
    "voxel_size",
    "fast",
    "diameter",
    "planes",
    "block",
    "crop",
}
# These decide which file is which image.
NAMING_OPTIONS = ("stack", "recursive", "group", "pattern", "tiles")
FILTER_OPTIONS = ("min_diameter", "max_diameter", "min_confidence", "exclude_border")
MEASUREMENT_OPTIONS = {
    "markers",
    "spots",
    "regions",
    "region_names",
    "hemispheres",
    "samples",
    *FILTER_OPTIONS,
    "expand",
    "anndata",
}

_MARKER_PATTERN = re.compile(
    r"(?P<channel>.+?)(:(?P<where>ring|nucleus|cell))?(=(?P<threshold>[^=]*))?"
)
_SPOTS_PATTERN = re.compile(r"(?P<channel>.+?)(=(?P<threshold>[^=]*))?")
_LENGTH_PATTERN = re.compile(r"\s*(?P<value>.*?)\s*(?P<unit>px|[uµμ]m)?\s*", re.IGNORECASE)
_CROP_SYNTAX = "Z0:Z1,Y0:Y1,X0:X1 or Y0:Y1,X0:X1"


def _normalize_decimal(text: str) -> str:
    """Replace a decimal comma with a point, unless it could be a thousands separator."""
    if re.fullmatch(r"\s*[1-9]\d{0,2},\d{3}\s*", text):
        raise ValueError(
            f"the comma in {text} could be a decimal or a thousands separator: "
            "use a decimal point, or remove the comma"
        )
    return text.replace(",", ".")


def _to_list(value: Any) -> list[Any]:
    """Convert None, a single value or an iterable of values to a list."""
    if value is None:
        return []
    if isinstance(value, str | bytes | Mapping | Settings) or not isinstance(value, Iterable):
        return [value]
    return list(value)


def _split_numbers(value: Any) -> list[Any]:
    if not isinstance(value, str):
        return _to_list(value)
    # If the separator is ";", "x" or whitespace, a comma inside a number is a decimal comma.
    if re.search(r"[;x]|\d\s+\d", value):
        tokens = re.split(r"\s*[;x]\s*|\s+", value.strip())
        return [token.strip(",").replace(",", ".") for token in tokens]
    return [token.strip() for token in value.split(",")]


def _parse_block_shape(value: Any) -> Any:
    if len(lengths := _split_numbers(value)) not in (1, 3):
        raise ValueError(f"expected Z,Y,X or one number for all axes, not {value!r}")
    return lengths * (3 // len(lengths))


def _parse_voxel_size(value: Any) -> Any:
    sizes = _split_numbers(value)
    if isinstance(value, str) and re.fullmatch(r"\s*\d+,\d+\s*", value) and sizes[0] != sizes[1]:
        raise ValueError(
            f"{value} could be one size or two: write {'.'.join(sizes)}, or "
            f"{sizes[0]}.0,{sizes[1]}.0"
        )
    if len(sizes) not in (1, 2, 3):
        raise ValueError(
            f"expected Z,Y,X or Y,X or one size for Y and X, with decimal points, not {value!r}"
        )
    return sizes if len(sizes) == 3 else [None, sizes[0], sizes[-1]]


def _parse_axis_range(value: Any) -> tuple[Any, Any]:
    """Convert a slice, a pair or "START:STOP" to (start, stop). A stop of None is unbounded."""
    if isinstance(value, slice) and value.step in (None, 1):
        return value.start or 0, value.stop
    if len(bounds := value.split(":") if isinstance(value, str) else _to_list(value)) != 2:
        raise ValueError(f"{value!r} is not a START:STOP range: give {_CROP_SYNTAX}")
    start, stop = (bound.strip() or None if isinstance(bound, str) else bound for bound in bounds)
    return start or 0, stop


def _parse_crop(value: Any) -> Any:
    tokens = value.split(",") if isinstance(value, str) else _to_list(value)
    axis_ranges = [_parse_axis_range(token) for token in tokens]
    if len(axis_ranges) not in (2, 3):
        raise ValueError(f"expected {_CROP_SYNTAX}, not {value!r}")
    return [(0, None), *axis_ranges][-3:]


def _parse_path_or_array(value: Any) -> Any:
    if isinstance(value, str | Path):
        return Path(value).expanduser()
    if value is None or hasattr(value, "shape"):
        return value
    raise ValueError(f"expected one path or an array of ids, not a {type(value).__name__}")


def _parse_channel_text(value: Any, pattern: re.Pattern[str]) -> Any:
    """Convert a channel's text form to the fields that `pattern` names."""
    if not isinstance(value, str | numbers.Integral):
        return value
    if not (match := pattern.fullmatch(str(value))):
        return value
    fields = {name: text for name, text in match.groupdict().items() if text is not None}
    if "threshold" in fields:
        fields["threshold"] = _normalize_decimal(fields["threshold"])
    return fields


AxisRange = tuple[NonNegativeInt, PositiveInt | None]
VoxelSize = Annotated[
    tuple[PositiveFloat | None, PositiveFloat, PositiveFloat], BeforeValidator(_parse_voxel_size)
]
BlockShape = Annotated[
    tuple[PositiveInt, PositiveInt, PositiveInt], BeforeValidator(_parse_block_shape)
]
Crop = Annotated[tuple[AxisRange, AxisRange, AxisRange], BeforeValidator(_parse_crop)]
PathOrArray = Annotated[Any, BeforeValidator(_parse_path_or_array)]


class Marker(Settings):
    """A channel in which each nucleus is called positive or negative.

    The text form is `GFP`, `GFP=120` or `GFP:ring=120`.

    Attributes:
        channel: The channel's name or index.
        where: The compartment in which the signal is measured.
        threshold: Intensity above the local background; None to estimate it from the whole run.
    """

    channel: str = Field(coerce_numbers_to_str=True)
    where: Literal["nucleus", "ring", "cell"] = "nucleus"
    threshold: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _parse_text(cls, value: Any) -> Any:
        return _parse_channel_text(value, _MARKER_PATTERN)


class SpotChannel(Settings):
    """A channel in which the foci of each nucleus are counted. The text form is `GFP` or `GFP=40`.

    Attributes:
        channel: The channel's name or index.
        threshold: A focus's intensity above the diffuse staining of its nucleus; None to estimate
            it from the whole run.
    """

    channel: str = Field(coerce_numbers_to_str=True)
    threshold: NonNegativeFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _parse_text(cls, value: Any) -> Any:
        return _parse_channel_text(value, _SPOTS_PATTERN)


class Length(Settings):
    """A length, whose text form is `5um` or `8px`.

    A number without a unit is in micrometres if the voxel size is known, otherwise in pixels.
    """

    value: NonNegativeFloat
    unit: Literal["px", "um"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _parse_text(cls, value: Any) -> Any:
        if isinstance(value, str) and (match := _LENGTH_PATTERN.fullmatch(value)):
            unit = match["unit"] and ("px" if match["unit"].lower() == "px" else "um")
            return {"value": _normalize_decimal(match["value"]), "unit": unit}
        return {"value": value} if isinstance(value, numbers.Real) else value


class Options(Settings):
    """Validated options. `segment` and `segment_files` document each field as a keyword."""

    # Input.
    channel: int | str | None = None
    axes: str | None = None
    stack: bool = False
    recursive: bool = False
    group: bool | None = None
    pattern: str | None = Field(default=None, min_length=1)
    tiles: Literal["metadata"] | Path | None = None
    voxel_size: VoxelSize | None = None
    # Segmentation.
    fast: bool = False
    diameter: float | None = Field(default=None, ge=3, le=1000)
    planes: float | None = Field(default=None, ge=1, le=1000)
    block: BlockShape | None = None
    crop: Crop | None = None
    # Measurement.
    markers: Annotated[tuple[Marker, ...], BeforeValidator(_to_list)] = ()
    spots: Annotated[tuple[SpotChannel, ...], BeforeValidator(_to_list)] = ()
    regions: PathOrArray = None
    region_names: Path | dict[int, str] | None = None
    hemispheres: PathOrArray = None
    samples: Path | None = None
    min_diameter: Length | None = None
    max_diameter: Length | None = None
    min_confidence: UnitInterval | None = None
    exclude_border: bool = False
    expand: Length | None = None
    # Output.
    outlines: Annotated[tuple[Literal["imagej", "qupath"], ...], BeforeValidator(_to_list)] = ()
    probabilities: bool = False
    labels: bool = True
    anndata: bool = False

    @property
    def naming(self) -> dict[str, Any]:
        """The keywords of `build_manifest`."""
        return {name: getattr(self, name) for name in NAMING_OPTIONS}

    @property
    def measured_channels(self) -> list[Marker | SpotChannel]:
        """The markers, followed by the channels of foci."""
        return [*self.markers, *self.spots]

    @field_validator("axes")
    @classmethod
    def _validate_axes(cls, axes: str | None) -> str | None:
        if axes is None:
            return None
        axes = axes.upper()
        if not set("YX") <= set(axes) <= set("PTCZYXS") or len(set(axes)) < len(axes):
            raise ValueError(
                "expected Y, X and any of Z, C, T, P (position) and S (colour), once each, "
                f"not {axes!r}"
            )
        return axes

    @field_validator("markers", "spots")
    @classmethod
    def _validate_channels(cls, entries: tuple[Any, ...]) -> tuple[Any, ...]:
        channels = [entry.channel for entry in entries]
        if len(set(channels)) < len(channels) or len(channels) > MAX_MARKER_COUNT:
            raise ValueError(
                f"give each channel once, and at most {MAX_MARKER_COUNT} channels, "
                f"not {', '.join(channels)}"
            )
        return entries

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        """Reject options that would have no effect, or that contradict each other."""
        if self.regions is None and not self.samples:
            for name in ("region_names", "hemispheres"):
                if getattr(self, name) is not None:
                    raise ValueError(f"{name} needs regions: give regions too, or omit {name}")
        if not self.expand and any(marker.where == "cell" for marker in self.markers):
            raise ValueError("a marker with ':cell' needs expand: give a length, such as 3um")
        if self.stack and self.group is not None:
            raise ValueError(
                f"stack reads each directory as one volume, so group={self.group} has no effect: "
                "omit one of them"
            )
        if self.pattern and (self.stack or self.group is not None):
            raise ValueError("pattern states how each file is read: omit stack and group")
        lower = self.min_diameter
        upper = self.max_diameter
        if lower and upper and lower.unit == upper.unit and lower.value > upper.value:
            raise ValueError(
                f"min_diameter ({lower.value:g}) must not exceed max_diameter ({upper.value:g})"
            )
        return self


def parse_options(**keywords: Any) -> Options:
    """Build `Options` from the arguments of a public function, or from stored settings.

    Raises:
        RancaError: If a value is invalid, or a keyword is not a field of `Options`.
    """
    return validate_settings(Options, keywords, "options")
