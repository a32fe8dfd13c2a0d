"""The constants that trained weights depend on but the config omits. `model.json` stores them."""

from ranca_jax.calibration import diameter
from ranca_jax.inference import intensity, normalize
from ranca_jax.networks import outputs

CONVENTIONS = {
    "vector_unit": list(outputs.VECTOR_UNIT),
    "size_unit_px": outputs.SIZE_UNIT_PX,
    "cell_px": intensity.CELL_PX,
    "window_cells": intensity.WINDOW_CELLS,
    "smoothing_cells": normalize.SMOOTHING_CELLS,
    "reach_planes": normalize.WINDOW_RADIUS_PLANES,
    "noise_floor": normalize.NOISE_FLOOR,
    "clipped_to": list(normalize.CLIP_RANGE),
    "sizer_window_px": diameter.WINDOW_PX,
    "sizer_px": diameter.REFERENCE_DIAMETER_PX,
}
