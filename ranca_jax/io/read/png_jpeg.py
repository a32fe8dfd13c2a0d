"""The reader for PNG and JPEG."""

from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from ranca_jax.errors import RancaError, wrap_read_errors
from ranca_jax.io.image_source import ArrayKey, ImageSource, check_size, create_file_array

_MAX_PIXELS_PER_BYTE = 10_000  # a higher compression ratio indicates a truncated file
_MAX_LOOKUP_TABLE_STEP = 16  # between adjacent palette entries, in 8-bit levels


def _decode_png(path: Path, key: ArrayKey) -> np.ndarray:
    # Pillow is not used here, because it reduces 16-bit color to 8 bits.
    with wrap_read_errors(path):
        return np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))[key]


def _decode_jpeg(path: Path, key: ArrayKey) -> np.ndarray:
    # Pillow is used here, because it raises an error for a truncated file.
    with wrap_read_errors(path), JpegImageFile(path) as image:
        return np.atleast_3d(np.asarray(image))[key]


def _decode_palette_indices(path: Path, key: ArrayKey) -> np.ndarray:
    with wrap_read_errors(path), PngImageFile(path) as image:
        return np.asarray(image)[..., None][key]


def _is_lookup_table(palette: np.ndarray) -> bool:
    """Return whether `palette` is a color map, so that its indices are intensities."""
    if len(palette) < 256 or np.abs(np.diff(palette, axis=0)).max() > _MAX_LOOKUP_TABLE_STEP:
        return False
    is_inverted_gray = (palette == np.arange(255, -1, -1)[:, None]).all()
    return bool(is_inverted_gray or palette[0].sum() < palette[len(palette) // 2].sum())


def read_png_or_jpeg(path: Path) -> list[ImageSource]:
    """Return the single source, with axes YXS, of the PNG or JPEG file at `path`."""
    is_png = path.suffix.lower() == ".png"
    with (PngImageFile if is_png else JpegImageFile)(path) as image:
        sample_count = 3 if image.mode == "P" else len(image.getbands())
        shape = (image.height, image.width, sample_count)
        palette = (
            np.frombuffer(bytes(image.palette.palette), "u1")
            if image.mode == "P" and image.palette
            else None
        )
    check_size(path, shape, 2 * sample_count * image.height * image.width)
    if image.height * image.width > _MAX_PIXELS_PER_BYTE * path.stat().st_size:
        raise RancaError(
            f"{path} is truncated: its header declares the shape {shape}, but the file has only "
            f"{path.stat().st_size} bytes; copy or export it again"
        )
    decode = _decode_png if is_png else _decode_jpeg
    colors = create_file_array(path, shape, np.uint16, partial(decode, path))
    if palette is None:
        return [ImageSource(colors, "YXS", decodes_full_planes=True)]
    read_indices = partial(_decode_palette_indices, path)
    indices = create_file_array(path, (*shape[:2], 1), np.uint8, read_indices)
    array = indices if _is_lookup_table(palette.reshape(-1, 3).astype(int)) else colors
    return [ImageSource(array, "YXS", decodes_full_planes=True, palette_indices=indices)]
