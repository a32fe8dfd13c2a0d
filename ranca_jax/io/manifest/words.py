"""Rows from the channel and plane words in the names of one directory's files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from ranca_jax.errors import RancaError
from ranca_jax.io.manifest.rows import ManifestRow, create_file_row, get_file_stem
from ranca_jax.io.names import (
    DNA_DYE_REGEX,
    NO_CHANNEL,
    NUCLEAR_STAIN_REGEX,
    WORD_END,
    WORD_START,
    Channel,
)
from ranca_jax.io.read.formats import read_image_sources

_STAIN_REGEX = (
    NUCLEAR_STAIN_REGEX
    + r"|e?[gyrcb]fp|fitc|tritc|cy[357](?:\.5)?|mcherry|tdtomato|tx ?red|texas ?red"
    r"|(?:af|alexa) ?\d{3}|bright ?field|phase(?: contrast)?|dic|trans"
)
# These also name genes and treatments, so they are channels only beside a DNA dye.
_TARGET_WORD = re.compile(
    r"ki-?67|edu|brdu|tunel|neun|c-?fos|gfap|iba-?1|phalloidin|actin|tubulin", re.IGNORECASE
)
_CHANNEL_WORD = re.compile(
    rf"{WORD_START}(?:(?P<prefix>ch|channel|c|w)[ _-]?(?P<number>\d{{1,2}})"
    rf"(?P<stain>(?:{_STAIN_REGEX}))?|(?:{_STAIN_REGEX})){WORD_END}",
    re.IGNORECASE,
)
_PLANE_WORD = re.compile(rf"{WORD_START}z(\d+){WORD_END}", re.IGNORECASE)
_LETTER_AND_NUMBER_WORD = re.compile(rf"{WORD_START}[abd-p]-?\d{{1,2}}{WORD_END}", re.IGNORECASE)
_DNA_DYE_WORD = re.compile(DNA_DYE_REGEX, re.IGNORECASE)
_DERIVED_IMAGE_WORD = re.compile(r"merged?|overlay|composite|rgb|labels?|masks?|seg", re.IGNORECASE)
_SAMPLED_FIELD_COUNT = 16
_SOURCE = "by the channels and planes in their names"


class ParsedName(NamedTuple):
    """A file name, split into the image's name and its channel and plane words."""

    path: Path
    image: str
    channel: Channel
    z: int | None
    doubt: str = ""  # why the channel word may mean something else


def _remove_word(name: str, word: re.Match[str]) -> str:
    """Remove `word` and its adjacent separators from `name`."""
    before = name[: word.start()]
    after = name[word.end() :]
    return (before.rstrip(" _.-") + after if before else after.lstrip(" _.-")) or "field"


def _split_plane(path: Path) -> tuple[str, int | None]:
    name = get_file_stem(path.name)
    word = _PLANE_WORD.search(name)
    return (_remove_word(name, word), int(word[1])) if word else (name, None)


def parse_name(path: Path) -> ParsedName:
    """Split the name of `path` at its plane word and its last channel word."""
    name, z = _split_plane(path)
    if not (words := list(_CHANNEL_WORD.finditer(name))):
        return ParsedName(path, name, NO_CHANNEL, z)
    word = words.pop()
    prefix = word["prefix"] or ""
    number = word["number"]
    name = _remove_word(name, word)
    # In `ch1_DAPI`, the number and the stain vary together, so both identify the channel.
    if not prefix and words and words[-1]["prefix"] and words[-1].end() + 1 == word.start():
        number = words[-1]["number"]
        name = _remove_word(name, words[-1])
    is_doubtful = len(prefix) == 1 and not word["stain"] and z is None
    doubt = f"{word[0]} may be a well, a week or an animal" if is_doubtful else ""
    return ParsedName(path, name, (int(number or 0), word["stain"] or word[0]), z, doubt)


def _drop_channel(name: ParsedName) -> ParsedName:
    image, z = _split_plane(name.path)
    return ParsedName(name.path, image, NO_CHANNEL, z)


def _drop_series_members(names: list[ParsedName]) -> list[ParsedName]:
    """C01 is no channel if another file has B01 or D02 at the same position in its name."""
    images = {
        _remove_word(name.image, word)
        for name in names
        if name.channel == NO_CHANNEL
        for word in _LETTER_AND_NUMBER_WORD.finditer(name.image)
    }
    return [
        _drop_channel(name)
        if name.image in images and re.fullmatch(r"[Cc]-?\d+", name.channel[1])
        else name
        for name in names
    ]


def _infer_unlisted_channels(names: list[ParsedName]) -> list[ParsedName]:
    """Take a word as a channel if another file's name has a DNA dye in its place."""
    dye_names = {}  # by the text before and after the dye
    for name in names:
        if _DNA_DYE_WORD.fullmatch(name.channel[1]):
            before, _, after = get_file_stem(name.path.name).partition(name.channel[1])
            dye_names[before, after] = name

    def infer_channel(name: ParsedName) -> ParsedName:
        stem = get_file_stem(name.path.name)
        starts = [match.start() for match in re.finditer(rf"{WORD_START}[^\W_]", stem)]
        ends = [match.end() for match in re.finditer(rf"[^\W_]{WORD_END}", stem)]
        for start, end in product(starts, ends):
            dye = dye_names.get((stem[:start], stem[end:]))
            word = stem[start:end]
            if dye and word not in ("", stem) and not _DERIVED_IMAGE_WORD.search(word):
                doubt = "" if _TARGET_WORD.fullmatch(word) else f"{word} is not a known stain"
                return ParsedName(name.path, dye.image, (dye.channel[0], word), dye.z, doubt)
        return name

    return [name if name.channel[1] or not dye_names else infer_channel(name) for name in names]


def _have_equal_shapes(names: Sequence[ParsedName]) -> bool:
    """Return whether one file of each channel has the same shape, and is single-channel."""
    shapes = set()
    for path in {name.channel: name.path for name in names}.values():
        with suppress(RancaError):  # reported when the image is processed
            source, *other_sources = read_image_sources(path)
            if other_sources or source.axis_sizes.get("C", 1) > 1:
                return False
            lengths = zip(source.axes, source.array.shape, strict=True)
            shapes.add(tuple(length for axis, length in lengths if axis != "S" and length > 1))
    return len(shapes) < 2


def _suggest_template(name: ParsedName) -> str:
    """Return a template that reads the channel word of `name` as the channel."""

    def generalize(text: str) -> str:
        text = text.replace("{", "{{").replace("}", "}}")
        return re.sub(
            r"[^\W_]+", lambda word: "z{z}" if _PLANE_WORD.fullmatch(word[0]) else "{}", text
        )

    stem = get_file_stem(name.path.name)
    before, _, after = stem.rpartition(name.channel[1])
    suffix = name.path.name.removeprefix(stem)
    return f"{generalize(before)}{{channel}}{generalize(after)}{suffix}"


def _create_ambiguity_error(name: ParsedName, reason: str) -> RancaError:
    return RancaError(
        f"{name.path} may be one channel of an image, or an image by itself, since {reason}: "
        f"for channels, pass --group or --pattern '{_suggest_template(name)}'; for separate "
        f"images, pass --no-group or --pattern '{{image}}{name.path.suffix}'"
    )


def _check_unambiguous(fields: Sequence[list[ParsedName]]) -> None:
    """Raise RancaError unless `fields` have known channels, and equal or disjoint sets of them."""
    examples = {frozenset(name.channel for name in names): names[0] for names in fields}
    for channels, other_channels in product(examples, repeat=2):
        if channels & other_channels and (missing := other_channels - channels):
            reason = f"it has no file for {min(missing)[1]}, which other images have"
            raise _create_ambiguity_error(examples[channels], reason)
    for names in fields:
        counts_from_zero = any(re.fullmatch(r"[Cc]0+", name.channel[1]) for name in names)
        if not counts_from_zero and (doubtful := [name for name in names if name.doubt]):
            raise _create_ambiguity_error(doubtful[0], doubtful[0].doubt)


def _group_names(names: list[ParsedName]) -> list[list[ParsedName]]:
    groups = defaultdict(list)
    for name in names:
        groups[name.image, name.path.suffix.lower(), bool(name.channel[1])].append(name)
    return list(groups.values())


def apply_words(paths: Sequence[Path], force_grouping: bool) -> list[ManifestRow]:
    """Group files whose names differ only in a channel word or a plane word.

    Args:
        paths: The images of one directory.
        force_grouping: Whether a doubtful word, such as C1, is a channel. If False, it raises
            RancaError, and so does a field that lacks a channel.

    Returns:
        A row for each path.
    """
    names = list(map(parse_name, paths))
    names = _infer_unlisted_channels(names if force_grouping else _drop_series_members(names))
    groups = _group_names(names)
    multichannel = [group for group in groups if len({name.channel for name in group}) > 1]
    if not (
        force_grouping or any(map(_have_equal_shapes, islice(multichannel, _SAMPLED_FIELD_COUNT)))
    ):
        multichannel = []
    channels = {name.channel for group in multichannel for name in group}
    if not force_grouping:
        _check_unambiguous([group for group in groups if group[0].channel in channels])
    # The planes of a single channel keep its word out of their image's name.
    is_single_series = not multichannel and all(
        len({name.channel for name in group}) == 1 for group in groups
    )
    names = [
        name if name.channel in channels or is_single_series else _drop_channel(name)
        for name in names
    ]
    rows = {
        name.path: ManifestRow(name.path, name.path.parent, name.image, _SOURCE, *name[2:4])
        for group in _group_names(names)
        for name in group
        if len(group) > 1 or name.channel in channels
    }
    return [rows.get(path) or create_file_row(path) for path in paths]
