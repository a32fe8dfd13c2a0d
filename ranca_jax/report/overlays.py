"""Render image planes for display, with outlines drawn in or as a separate layer."""

import base64
import io
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from ranca_jax.geometry import ceil_div
from ranca_jax.inference.intensity import fill_non_finite

HIGHLIGHT_COLOR = (255, 80, 255)
# The RGB colors of outlines. Index 0 is transparent.
_PALETTE = np.array(
    [
        *[(0, 0, 0), (255, 200, 0), HIGHLIGHT_COLOR, (70, 170, 255), (80, 255, 120)],
        *[(255, 110, 80), (0, 235, 235), (190, 140, 255), (200, 255, 60), (255, 160, 200)],
        (255, 200, 0),
    ],
    np.uint8,
)
DEFAULT_COLOR_INDEX = 1  # yellow
HIGHLIGHT_COLOR_INDEX = 2  # magenta
NEGATIVE_COLOR_INDEX = 3  # blue
FAINT_COLOR_INDEX = len(_PALETTE) - 1  # translucent yellow
_OPACITIES = bytes([0, *[255] * (FAINT_COLOR_INDEX - 1), 150])  # by palette index
_GAMMA = 0.7

DisplaySize = tuple[int, int]  # (width, height) in screen pixels, the order that OpenCV uses


class RenderedPlane(NamedTuple):
    """Grayscale or BGR uint8 pixels, and the data values at the two ends of their color scale."""

    pixels: np.ndarray
    value_range: tuple[float, float]


def fit_display_size(shape: tuple[float, ...] | np.ndarray, long_side_px: int) -> DisplaySize:
    """Return (width, height) for a (height, width) `shape` whose longer side is `long_side_px`."""
    height, width = (max(round(long_side_px * length / max(shape)), 1) for length in shape)
    return width, height


def create_scale_bar(figure_width: float, is_micrometres: bool) -> list[float | str]:
    """Return a bar's length in percent of `figure_width`, which is in µm or px, and its label."""
    decade = 10 ** np.floor(np.log10(figure_width / 4))
    length = max(step * decade for step in (1, 2, 5) if step * decade <= figure_width / 3.99)
    return [round(100 * length / figure_width, 1), f"{length:g} {'µm' if is_micrometres else 'px'}"]


def render_grayscale(image: np.ndarray, size: DisplaySize, min_range: float = 0) -> RenderedPlane:
    """Resize a plane, and map its 1st to 99.8th intensity percentiles to black and white.

    Args:
        image: A (y, x) array.
        size: The (width, height) of the result, in pixels.
        min_range: The minimum difference between black and white, in the image's intensity units.

    Returns:
        The gamma-corrected pixels, and the intensities of black and white.
    """
    row_stride, column_stride = (
        max(length // (2 * display_length), 1)
        for length, display_length in zip(image.shape, size[::-1], strict=True)
    )
    image = fill_non_finite(image[None, ::row_stride, ::column_stride])[0].astype(np.float32)
    low, high = np.percentile(image[::3, ::3], [1, 99.8]).tolist()
    intensity_range = max(high - low, min_range, 1e-30)
    interpolation = cv2.INTER_AREA if size[0] < image.shape[1] else cv2.INTER_LINEAR
    resized = cv2.resize(image, size, interpolation=interpolation)
    normalized = np.clip((resized - low) / intensity_range, 0, 1)
    return RenderedPlane((normalized**_GAMMA * 255).astype(np.uint8), (low, low + intensity_range))


def render_heat_map(counts: np.ndarray, size: DisplaySize) -> RenderedPlane:
    """Return the 2D array `counts` in the viridis colormap, resized to `size`."""
    levels = (counts * 255 // max(counts.max(), 1)).astype(np.uint8)
    levels = cv2.resize(levels, size, interpolation=cv2.INTER_NEAREST_EXACT)
    return RenderedPlane(cv2.applyColorMap(levels, cv2.COLORMAP_VIRIDIS), (0, float(counts.max())))


def find_boundaries(labels: np.ndarray, size: DisplaySize) -> np.ndarray:
    """Resize 2D `labels` to `size`, and return each id on its inner boundary and 0 elsewhere."""
    rows, columns = (
        ((np.arange(display_length) + 0.5) * length / display_length).astype(np.intp)
        for length, display_length in zip(labels.shape, size[::-1], strict=True)
    )
    resized = labels[rows][:, columns]
    differs_in_y = resized[1:] != resized[:-1]
    differs_in_x = resized[:, 1:] != resized[:, :-1]
    is_boundary = np.zeros(resized.shape, bool)
    is_boundary[:, 1:] = differs_in_x
    is_boundary[1:] |= differs_in_y
    is_boundary[:-1] |= differs_in_y
    is_boundary[:, :-1] |= differs_in_x
    return resized * is_boundary


def assign_color_indices(label_ids: np.ndarray) -> np.ndarray:
    """Return a palette index for each of `label_ids`, cycling through the colors; 0 stays 0."""
    return (label_ids % (FAINT_COLOR_INDEX - 1) + 1) * (label_ids > 0)


def render_overlay(image: np.ndarray, labels: np.ndarray, long_side_px: int) -> np.ndarray:
    """Draw the outlines of labels on an image plane.

    Args:
        image: A (y, x) array.
        labels: A label array of the same shape.
        long_side_px: The length of the result's longer side, in pixels.

    Returns:
        A (y, x, 3) uint8 array in BGR order.
    """
    size = fit_display_size(image.shape, long_side_px)
    overlay = cv2.cvtColor(render_grayscale(image, size).pixels, cv2.COLOR_GRAY2BGR)
    overlay[find_boundaries(labels, size) != 0] = _PALETTE[DEFAULT_COLOR_INDEX, ::-1]
    return overlay


def _encode_data_url(image_format: str, content: memoryview) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def encode_jpeg_url(pixels: np.ndarray) -> str:
    """Return grayscale or BGR uint8 `pixels` as a JPEG data URL."""
    _, content = cv2.imencode(".jpeg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 80])
    return _encode_data_url("jpeg", content.data)


def encode_layer_url(color_indices: np.ndarray) -> str:
    """Return a 2D array of palette indices as a PNG data URL, in which index 0 is transparent."""
    layer = Image.fromarray(color_indices.astype(np.uint8))
    layer.putpalette(_PALETTE.tobytes())
    content = io.BytesIO()
    layer.save(content, "png", transparency=_OPACITIES, compress_level=3)
    return _encode_data_url("png", content.getbuffer())


def render_contact_sheet(thumbnails: list[np.ndarray], max_column_count: int = 4) -> np.ndarray:
    """Arrange thumbnails in a grid, and number them from 1.

    Args:
        thumbnails: (y, x, 3) uint8 arrays in BGR order.
        max_column_count: The maximum number of thumbnails in a row.

    Returns:
        A (y, x, 3) uint8 array in BGR order.
    """
    cell_px = max(max(thumbnail.shape[:2]) for thumbnail in thumbnails) + 6
    row_count = ceil_div(len(thumbnails), max_column_count)
    column_count = min(max_column_count, len(thumbnails))
    sheet = np.full((row_count * cell_px, column_count * cell_px, 3), 255, np.uint8)
    for index, thumbnail in enumerate(thumbnails):
        y, x = (3 + cell_px * grid_index for grid_index in divmod(index, column_count))
        sheet[y : y + thumbnail.shape[0], x : x + thumbnail.shape[1]] = thumbnail
        font = cv2.FONT_HERSHEY_SIMPLEX
        cv2.putText(sheet, str(index + 1), (x + 6, y + 22), font, 0.7, HIGHLIGHT_COLOR, 2)
    return sheet
