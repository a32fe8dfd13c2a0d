"""A model's architecture and inference settings.

Lengths are in working pixels, which are the pixels of the rescaled image. Field names are stored
in `model.json` and are part of `Model.hash`, so they must not be renamed.
"""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from ranca_jax.errors import RancaError

Precision = Literal["float32", "bfloat16", "int8"]
UnitInterval = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    """The base class of configs: frozen and hashable, and unknown keys are errors."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class UNetConfig(Settings):
    """`widths` and `depths` give each level's channel and block counts, from half resolution."""

    kind: Literal["unet"] = "unet"
    widths: tuple[PositiveInt, ...] = Field(default=(16, 32, 64), min_length=1, max_length=4)
    depths: tuple[NonNegativeInt, ...] = (0, 2, 3)
    neighbours: int = Field(default=2, ge=0, le=4)  # extra input planes above, and below
    planes: Literal[1, 2, 4] = 1  # output planes per forward pass
    lift: PositiveFloat = 0.15  # the intensity that the stem's range compression maps to 0.5

    @model_validator(mode="after")
    def _check_level_counts(self) -> Self:
        if len(self.widths) != len(self.depths):
            raise ValueError(
                f"widths has {len(self.widths)} entries but depths has {len(self.depths)}; "
                "give one of each for every level"
            )
        return self

    @property
    def input_plane_count(self) -> int:
        return self.planes + 2 * self.neighbours


class DeepCellConfig(Settings):
    """The paper's patch classifier, which takes one plane at a time."""

    kind: Literal["deepcell"] = "deepcell"
    receptive_field: Literal[31, 41, 51, 61, 71, 81] = 71
    filters: PositiveInt = 64
    hidden: PositiveInt = 200
    neighbours: Literal[0] = 0
    planes: Literal[1] = 1
    input_plane_count: ClassVar[int] = 1


BackboneConfig = UNetConfig | DeepCellConfig


class ClumpRules(Settings):
    """A connected component that exceeds any one of these limits is a clump."""

    of: Literal["nucleus", "foreground"] = "foreground"  # the probability map to threshold
    ovality: PositiveFloat = 3  # major axis divided by minor axis
    concavity_px: NonNegativeFloat = 12  # convex hull area minus area
    area_px: NonNegativeFloat = 900
    step_px: Literal[1, 2] = 1  # 2 samples every second row and column


class Routing(Settings):
    """Thresholds on the first pass's predicted uncertainty, which select a network for each tile.

    A tile's uncertainty is summed, and expressed as a number of nuclei that may be wrong. A tile
    that reaches a specialist's threshold is predicted whole by that specialist. Otherwise, a tile
    that reaches `cascade_doubt` is refined by the second stream and the later stages.
    """

    cascade_doubt: NonNegativeFloat = 0.3
    isolated_doubt: NonNegativeFloat = 0.5
    clump_doubt: NonNegativeFloat = 0.5
    # In 3D, all three thresholds are multiplied by this factor times the planes per pass.
    volume_factor: PositiveFloat = 1
    # In 2D, the weight of the mean over all tiles of a slab in each tile's uncertainty.
    # Refining a single uncertain tile seldom improves accuracy.
    pooled_share: UnitInterval = 0
    # The diameters (2D, 3D) below which a tile is upsampled for the specialists.
    finer_below_px: tuple[NonNegativeFloat, NonNegativeFloat] = (0, 0)


class Refinement(Settings):
    """The tiles on which the networks after the first are run.

    Without `routing`, both first-stage streams run on the whole image, the later networks run on
    tiles where their disagreement sums to `min_doubt` pixels, and each specialist's context and
    output are restricted to its region.
    """

    tile_px: int = Field(default=48, gt=0, multiple_of=16)
    margin_px: int = Field(default=8, ge=0, multiple_of=8)
    min_doubt: NonNegativeFloat = 50
    routing: Routing | None = None


class Decoding(Settings):
    """How maps become labels. `trim` is the paper's method; `centres` clusters pixels by vector.

    With `centres`, lengths and areas are given for a nucleus of 16 px, and are scaled by the
    locally predicted diameter.
    """

    seeds: Literal["trim", "centres"] = "centres"
    foreground: float = Field(default=0.5, gt=0, lt=1)  # the foreground probability threshold
    merge_px: PositiveFloat = 3.5  # basins merge if their predicted centres are closer than this,
    merge_ratio: UnitInterval = 0  # or closer than this fraction of their centroids' distance
    merge_doubt: float = Field(default=0, ge=0)  # both grow by this times the basins' uncertainty
    min_area_px: PositiveInt = 8
    fragment_px: NonNegativeInt = 30  # a smaller basin merges with a nucleus that it touches
    speck_share: UnitInterval = 0  # the minimum width, as a fraction of the typical diameter
    # The maximum mean uncertainty at the typical diameter. It is lower for narrower instances.
    max_doubt: UnitInterval = 1
    # An uncertain instance below this fraction of the image's contrast may be background texture.
    faint_share: UnitInterval = 0
    min_presence: UnitInterval = 0.7  # the minimum of a nucleus's mean foreground probability
    # The minimum of its peak probability, which a blurred edge does not lower in a small nucleus.
    min_peak: UnitInterval = 0.0


class Sizing(Settings):
    """An image whose nucleus diameter is outside `working_px` is rescaled to the nearer limit."""

    working_px: tuple[PositiveFloat, PositiveFloat] = (16, 22)
    most_in_runs_px: PositiveFloat | None = None  # the upper limit at inference, if lower
    # The lower limit in 3D, where upsampling a large volume costs more than it gains.
    least_in_volumes_px: PositiveFloat = 12
    most_in_volumes_px: PositiveFloat | None = None  # the upper limit in 3D, if not as in 2D
    least_planes: PositiveFloat = 3.5  # the minimum nucleus depth after binning, in planes
    network: UNetConfig = UNetConfig(widths=(16, 32, 32), depths=(0, 1, 1), neighbours=0)
    checked: bool = True  # whether to correct the estimate with the first pass's predicted sizes
    diameter_px: PositiveFloat | None = None  # in image pixels; replaces the estimate
    planes: PositiveFloat | None = None  # the nucleus depth in planes; replaces the estimate

    @model_validator(mode="after")
    def _check_range_order(self) -> Self:
        if self.working_px[0] > self.working_px[1]:
            raise ValueError(
                f"working_px is {list(self.working_px)}; give the smaller diameter first"
            )
        return self

    def get_diameter_range_px(self, is_3d: bool) -> tuple[float, float]:
        """Return the minimum and maximum working diameter, in pixels, for a 3D or a 2D image."""
        if not is_3d:
            return self.working_px
        max_diameter_px = self.most_in_volumes_px or self.working_px[1]
        return min(self.least_in_volumes_px, max_diameter_px), max_diameter_px


class ModelConfig(Settings):
    """Everything that defines a model, except its weights."""

    backbone: BackboneConfig = Field(default=UNetConfig(), discriminator="kind")
    specialist: UNetConfig | None = None  # the specialists' backbone, if not the cascade's
    stages: PositiveInt = 2
    clump_stages: int = Field(default=1, ge=0)  # 0 disables both kinds of specialist
    normalisation: Literal["local", "mean"] = "local"  # "mean" is the paper's
    # The fraction of the image's contrast that is added to each local intensity range.
    contrast_share: NonNegativeFloat = 0.15
    removes_stripes: bool = False
    sizing: Sizing | None = Sizing()
    clumps: ClumpRules = ClumpRules()
    refinement: Refinement = Refinement()
    decoding: Decoding = Decoding()
    volume_decoding: Decoding | None = None  # replaces `decoding` in 3D
    # The minimum Weber contrast of a nucleus against its local background. None is not serialized,
    # so that models without a threshold keep their hash.
    min_contrast: float | None = Field(default=None, exclude_if=lambda value: value is None)

    @model_validator(mode="after")
    def _check_backbones(self) -> Self:
        if self.specialist and self.specialist.planes != self.backbone.planes:
            raise ValueError(
                f"specialist.planes is {self.specialist.planes} but backbone.planes is "
                f"{self.backbone.planes}; set them to the same value"
            )
        if self.refinement.routing and isinstance(self.backbone, DeepCellConfig):
            raise ValueError(
                "refinement.routing is set, but backbone.kind is deepcell, which predicts no "
                "uncertainty; use a unet backbone or remove routing"
            )
        return self

    def get_decoding_key(self, is_2d: bool) -> str:
        """Return the name of the field with the decoding settings for a 2D or a 3D image."""
        return "decoding" if is_2d or self.volume_decoding is None else "volume_decoding"

    def get_decoding(self, is_2d: bool) -> Decoding:
        """Return the decoding settings for a 2D or a 3D image."""
        return getattr(self, self.get_decoding_key(is_2d))

    @property
    def skips_background(self) -> bool:
        """Whether passes over planes without signal are skipped."""
        return self.normalisation == "local" and self.refinement.min_doubt > 0

    @property
    def neighbours(self) -> int:
        """The maximum, over all networks, of the extra input planes on each side of the output."""
        return max(self.backbone.neighbours, (self.specialist or self.backbone).neighbours)


def validate_settings[S: Settings](settings_class: type[S], values: object, source: object) -> S:
    """Build settings from unvalidated values.

    Args:
        settings_class: The class to instantiate.
        values: A mapping of field names to values.
        source: Where `values` came from, such as a file's path. It starts the error message.

    Returns:
        The validated instance.

    Raises:
        RancaError: With one line that names each invalid key.
    """
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        messages = (
            f"{'.'.join(map(str, details['loc'])) or 'top level'}: "
            + (
                "unknown key"
                if details["type"] == "extra_forbidden"
                else details["msg"].removeprefix("Value error, ")
            )
            for details in error.errors()
        )
        raise RancaError(f"{source}: {'; '.join(messages)}") from None
