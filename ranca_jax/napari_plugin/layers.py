"""A stored result as napari layers: its channels, its regions, and its nuclei with their table."""

import logging
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

import ranca_jax
from ranca_jax.errors import RancaError
from ranca_jax.geometry import drop_z_if_2d, get_box_origin, make_box
from ranca_jax.io.image_source import Volume
from ranca_jax.io.integer_overflow import correct_overflow
from ranca_jax.measurement.regions import AtlasRegionMap, OutlineRegionMap
from ranca_jax.napari_plugin.pyramid import LayerArray, build_pyramid
from ranca_jax.napari_plugin.session import SESSION_KEY, Session
from ranca_jax.results.directory import SUMMARY_FILENAME, ResultDirectory
from ranca_jax.results.stored import StoredImage

LayerData = tuple[Any, dict[str, Any], str]  # napari's data, arguments and layer type
RESULT_KEY = "ranca_result"  # in the metadata of each layer of a result: its directory

_MARKER_COLORMAPS = ("green", "magenta", "cyan", "yellow", "red", "blue")
_PLANE_FORMAT_SUFFIXES = (".tif", ".tiff", ".btf", ".png", ".jpg", ".czi", ".lif", ".nd2", ".npy")
_CONTRAST_SAMPLE_LENGTH = 512
_CONTRAST_PERCENTILES = (0.5, 99.9)
log = logging.getLogger(__name__)


def open_image(results: str | Path, name: str | None = None) -> StoredImage:
    """Return the image `name` of the result directory `results`; by default the first."""
    images = ranca_jax.open_results(results)
    if not images:
        raise RancaError(f"{results} holds no finished results: run `ranca segment` first")
    if name is not None and name not in images:
        names = [*list(images)[:5], *["..."] * (len(images) > 5)]
        raise RancaError(f"{results} has no image {name}: give one of {', '.join(names)}")
    return images[next(iter(images)) if name is None else name]


def _build_transform(image: StoredImage, origin_zyx: Any = 0, step_zyx: Any = 1) -> dict[str, Any]:
    """Return the arguments of a layer whose first voxel and step are in the input's voxels."""
    is_2d = image.shape[0] == 1
    voxel_size = np.array(image.voxel_um or (1.0, 1.0, 1.0))
    return {
        "scale": drop_z_if_2d((voxel_size * step_zyx).tolist(), is_2d),
        "translate": drop_z_if_2d((voxel_size * origin_zyx).tolist(), is_2d),
        "units": drop_z_if_2d(["um" if image.voxel_um else "pixel"] * 3, is_2d),
        "axis_labels": drop_z_if_2d("zyx", is_2d),
    }


def _estimate_contrast_limits(levels: list[LayerArray]) -> tuple[float, float]:
    """Return the display range from central crops, so that napari does not scan the image."""
    samples = []
    for volume in (levels[0].volume, levels[-1].volume):
        shape = np.minimum((1, _CONTRAST_SAMPLE_LENGTH, _CONTRAST_SAMPLE_LENGTH), volume.shape)
        voxels = volume[make_box((volume.shape - shape) // 2, shape)].astype(float)
        samples.append(voxels[np.isfinite(voxels) & (voxels != 0)])
    values = np.concatenate(samples)
    low, high = np.percentile(values, _CONTRAST_PERCENTILES) if len(values) else (0, 0)
    return float(low), float(high if high > low else low + 1)


def _iter_channel_layers(image: StoredImage) -> Iterator[LayerData]:
    item = image.image_item
    nuclear: Volume = image.source.volume
    files = image.input.files
    is_chunked = bool(files) and files[0].suffix.lower() not in _PLANE_FORMAT_SUFFIXES
    colormaps = cycle(_MARKER_COLORMAPS)
    for index, name in enumerate(item.channels):
        volume = item.get_channel(index)
        is_nuclear = len(item.channels) == 1 or volume.fixed_indices == nuclear.fixed_indices
        levels = build_pyramid(nuclear if is_nuclear else correct_overflow(volume), is_chunked)
        arguments = _build_transform(image) | {
            "name": name or (f"channel {index}" if len(item.channels) > 1 else image.name),
            "multiscale": len(levels) > 1,
            "rgb": False,
            "contrast_limits": _estimate_contrast_limits(levels),
            "colormap": "gray" if is_nuclear else next(colormaps),
            "blending": "additive",
            "visible": is_nuclear,
        }
        yield levels if len(levels) > 1 else levels[0], arguments, "image"


def _iter_region_layers(image: StoredImage) -> Iterator[LayerData]:
    region_map = image.read_region_map()
    if isinstance(region_map, AtlasRegionMap):
        ids = region_map.atlas.labels
        step = np.divide(image.shape, ids.shape)
        names = [region.name for region in region_map.regions.values()]
        arguments = _build_transform(image, (step - 1) / 2, step) | {
            "name": "regions",
            "features": {"index": list(region_map.regions), "name": names},
            "opacity": 0.2,
        }
        yield ids[0] if image.shape[0] == 1 else ids, arguments, "labels"
    elif isinstance(region_map, OutlineRegionMap):
        import shapely

        rings = [
            (name, shapely.get_coordinates(ring)[:, ::-1] - 0.5)
            for name, outline in region_map.outlines.items()
            for ring in shapely.get_parts(outline.boundary)
        ]
        # A layer with two axes is shown in every plane, as the outlines apply to every plane.
        arguments = {key: values[-2:] for key, values in _build_transform(image).items()} | {
            "name": "regions",
            "shape_type": "path",
            "edge_color": "yellow",
            "edge_width": max(max(image.shape[1:]) / 500, 1),
            "features": {"name": [name for name, _ in rings]},
        }
        yield [vertices for _, vertices in rings], arguments, "shapes"


def build_nuclei_layer(session: Session) -> LayerData:
    """Return the layer of a session's box, which is editable, or else of its overview."""
    arguments = session.transform | {"metadata": {SESSION_KEY: session}, "opacity": 0.45}
    if session.box is None:
        levels = build_pyramid(session.image.labels.volume, is_chunked=True)
        arguments |= {"name": "nuclei (overview)", "multiscale": len(levels) > 1}
        return levels if len(levels) > 1 else levels[0], arguments, "labels"
    assert session.saved_labels is not None
    offset = session.to_layer_axes(get_box_origin(session.box), 0) * arguments["scale"]
    arguments |= {
        "name": "nuclei",
        "translate": offset + arguments["translate"],
        "features": session.read_features(),
    }
    return session.saved_labels.copy(), arguments, "labels"


def open_session(image: StoredImage, transform: dict[str, Any]) -> Session:
    """Return the overview of a large image, or else all its labels for editing."""
    session = Session(image, transform)
    return session if session.is_large else session.load_box(session.full_box)


def build_layers(image: StoredImage) -> list[LayerData]:
    """Return the layers of `image`. Channels or regions whose files are missing are omitted."""
    layers: list[LayerData] = []
    for title, iter_layers in (("image", _iter_channel_layers), ("regions", _iter_region_layers)):
        try:
            layers.extend(iter_layers(image))
        except RancaError as error:
            log.warning("the %s of %s cannot be shown: %s", title, image.name, error)
    transform = _build_transform(image, get_box_origin(image.crop_box))
    layers.append(build_nuclei_layer(open_session(image, transform)))
    for _, arguments, _ in layers:
        arguments.setdefault("metadata", {})[RESULT_KEY] = image.directory.path
    return layers


def get_reader(path: str | list[str]) -> Callable[[Any], list[LayerData]] | None:
    """napari's reader hook, for a result directory or its summary. It opens the first image."""
    if not isinstance(path, str):
        return None
    directory = Path(path).parent if Path(path).name == SUMMARY_FILENAME else Path(path)
    try:
        ResultDirectory.open_existing(directory)
    except RancaError:
        return None
    return lambda _: build_layers(open_image(directory))
