"""The names of wells, channels and stains."""

import re
from collections.abc import Iterable

from natsort import natsorted

from ranca_jax.errors import RancaError

Channel = tuple[int, str]  # its number (0 if it has none) and its name, as in the file name
NO_CHANNEL: Channel = (0, "")

DNA_DYE_REGEX = r"dapi|hoechst\d*|draq5|to-?pro-?3?|sytox"
NUCLEAR_STAIN_REGEX = rf"{DNA_DYE_REGEX}|h2b|nucle[iau]\w*?"
# Word boundaries that, unlike \b, treat an underscore as a separator.
WORD_START = r"(?<![^\W_])"
WORD_END = r"(?![^\W_])"
# A plate of 1536 wells has the rows A to AF and 48 columns.
ROW_REGEX = r"(?:A[A-F]|[A-Z])"
COLUMN_REGEX = r"(?:[1-3]\d|4[0-8]|0?[1-9])"
WELL_REGEX = rf"(?:{ROW_REGEX} ?[_-]? ?0?{COLUMN_REGEX}|r\d\dc\d\d)"
# The name of a mesoSPIM file or Zarr group, without its suffix.
MESOSPIM_REGEX = (
    r"(?P<name>(?P<acquisition>(?:.*_)?Mag[\d._]+x?)_Tile(?P<tile>\d+))"
    r"_(?P<channel>Ch(?P<number>\d+)(?:_Flt.*?)?)(?P<name_suffix>_Sh\d+_Rot-?[\d.]+)"
)

_WELL_PATTERN = re.compile(
    r"R(?P<row_number>\d\d)C(?P<opera_column>\d\d)|(?P<row>[A-Z]{1,2})[ _-]*0*(?P<column>\d{1,2})"
)
_WELL_WORD = re.compile(
    rf"{WORD_START}(?:well)?({ROW_REGEX}-?{COLUMN_REGEX})(?:(?:s|f|site|fld|field)\d+)?{WORD_END}",
    re.IGNORECASE,
)
_NUMBERED_CHANNEL = re.compile(r"(\d+):(.+)|(?:ch|channel|c|w|d)[ _-]?(\d+)", re.IGNORECASE)


def format_well(row_number: int, column: int) -> str:
    """Return the name of a well in the form A01. Both arguments count from 1; row 27 is AA."""
    prefix_length, letter_index = divmod(row_number - 1, 26)
    return f"{'A' * prefix_length}{chr(ord('A') + letter_index)}{column:02}"


def normalize_well(text: str, location: object = "well") -> str:
    """Convert `text`, such as b2, B - 02 or r02c02, to the form B02. Errors name `location`."""
    if not (match := _WELL_PATTERN.fullmatch(text.upper())):
        raise RancaError(f"{location}: {text!r} is not a well name, such as A01")
    if match["row_number"]:
        return format_well(int(match["row_number"]), int(match["opera_column"]))
    return f"{match['row']}{int(match['column']):02}"


def get_well_columns(well: str) -> dict[str, str | int]:
    """Return the summary columns `well`, `row` and `column` for a `well` in the form A01."""
    return {"well": well, "row": well[:-2], "column": int(well[-2:])}


def find_well_words(name: str) -> set[str]:
    """Return the words of `name` that have the form of a well, normalized. They may be no wells."""
    return set(map(normalize_well, _WELL_WORD.findall(name)))


def parse_channel(text: str) -> Channel:
    """Parse a channel's name. A number that orders it is either in the name, or a prefix: 2:GFP."""
    match = _NUMBERED_CHANNEL.fullmatch(text)
    return (int(match[1] or match[3]), match[2] or text) if match else (0, text)


def format_channel(channel: Channel) -> str:
    """Return the shortest text that `parse_channel` converts to `channel`."""
    number, name = channel
    return name if parse_channel(name) == channel else f"{number}:{name}"


def sort_channels(channels: Iterable[Channel]) -> tuple[Channel, ...]:
    """Return `channels` in the order of their indices: by number, then in natural order."""
    return tuple(natsorted(channels, key=lambda channel: (channel[0], channel[1].casefold())))
